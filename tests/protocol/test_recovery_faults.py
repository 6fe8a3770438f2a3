"""Faults of restart, catch-up and resources that other BFT systems shipped."""

from random import Random

import pytest

from pbftnet.errors import StorageError
from pbftnet.protocol.events import Restored
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import LieInCatchUp
from pbftnet.simulation.monitors.votes import check_bounds
from pbftnet.storage.log import segment_name
from tests.protocol.stories import (
    commit,
    has_prepared,
    inject,
    leave_view,
    logs,
    mute,
    notary,
    parts,
    record,
    views,
    with_commits,
)


def restart_after_sending(cluster, id, kind):
    def restart(vote):
        if isinstance(vote, kind):
            cluster[id].after_sending = None
            cluster.crash(id)
            cluster.world.after(0, cluster.restart, id)

    cluster[id].after_sending = restart


def conflicting_proposal(cluster):
    batch = Batch(1, ())
    return m.PrePrepare(notary(cluster, 0).sign(m.Prepare, 0, 1, batch.digest), batch)


@pytest.mark.parametrize("seed", range(5))
def test_21_a_restarted_primary_proposes_nothing_else_in_the_same_slot(seed):
    cluster = Simulation(seed=seed)
    restart_after_sending(cluster, 0, m.Prepare)
    cluster.links.reconcile()
    cluster.network.drop(m.Prepare, m.Status)
    proposals = record(cluster, m.PrePrepare)
    cluster.client("alice").submit("a")
    cluster.run_until(lambda: cluster[0].life == 2)
    cluster.client("bob").submit("b")
    cluster.run_for(0.1)
    slots = {(each.prepare.sequence, each.prepare.digest) for _, _, each in proposals}
    assert len(slots) == len(dict(slots)) > 1


@pytest.mark.parametrize("kind", [m.Prepare, m.Commit])
@pytest.mark.parametrize("seed", range(5))
def test_21_a_restarted_backup_votes_for_nothing_else(kind, seed):
    cluster = with_commits(seed=seed)
    cluster.corrupt(0)
    cluster.network.drop(m.Commit)
    restart_after_sending(cluster, 2, kind)
    votes = record(cluster, m.Prepare, m.Commit)
    cluster.submit("a")
    cluster.run_until(lambda: cluster[2].life == 2)
    assert has_prepared(cluster, 2, 1) or kind is m.Prepare
    inject(cluster, 0, [2], conflicting_proposal(cluster))
    cluster.run_for(0.5)
    assert len({vote.digest for sender, _, vote in votes if sender == 2}) == 1


def test_21_a_restarted_replica_stays_out_of_the_view_that_it_left():
    cluster = with_commits()
    cluster.corrupt(0)
    restart_after_sending(cluster, 2, m.ViewChange)
    sent = record(cluster, m.Prepare, m.ViewChange)
    leave_view(cluster, 2)
    cluster.run_until(lambda: cluster[2].life == 2)
    inject(cluster, 0, [2], conflicting_proposal(cluster))
    cluster.run_for(1)
    assert {type(message) for sender, _, message in sent if sender == 2} == {m.ViewChange}
    assert cluster[2].view == 1


def test_22_a_torn_tail_is_dropped_at_any_offset():
    cluster = with_commits()
    commit(cluster, "a")
    cluster.run_for(0.1)
    name, files = segment_name(0), cluster[2].disk.files
    synced, extent = len(files[name]), bytes(files["extent"])
    cluster[2].sync_s = 100
    cluster.submit("b")
    cluster.run_until(lambda: len(files[name]) > synced)
    whole = bytes(cluster[2].disk.files[name])
    assert len(whole) > synced + 100
    for cut in range(synced, len(whole)):
        cluster.crash(2, loses_power=False)
        files.update({name: bytearray(whole[:cut]), "extent": bytearray(extent)})
        cluster.restart(2)
        assert has_prepared(cluster, 2, 1)
        assert 2 not in parts(cluster[2]).consensus.ordering.slots
    cluster[2].sync_s = 0.001
    cluster.run_until_quiet()
    assert cluster[2].executed == ["a", "b"]


def test_22_damage_to_any_synced_byte_stops_the_start():
    cluster = with_commits()
    commit(cluster, "a")
    cluster.crash(2, loses_power=False)
    cluster[2].store.close()
    name = segment_name(0)
    data = cluster[2].disk.files[name]
    for offset in range(len(data)):
        data[offset] ^= 0x40
        with pytest.raises(StorageError, match=f"{name} is damaged"):
            cluster.restart(2)
        data[offset] ^= 0x40
    cluster.restart(2)
    assert has_prepared(cluster, 2, 1)


@pytest.mark.parametrize("stalls", [0.0, 1.0])
@pytest.mark.parametrize("snapshot_after_bytes", [1, 10**9])
def test_23_a_liar_cannot_steer_catch_up(stalls, snapshot_after_bytes):
    cluster = Simulation(snapshot_after_bytes=snapshot_after_bytes)
    cluster.crash(2)
    commit(cluster, *(f"{number}" * 100 for number in range(30)))
    cluster.corrupt(3, LieInCatchUp(Random(0), stalls))
    asked = record(cluster, m.Fetch, m.FetchChunk)
    only_the_liar = cluster.network.drop(m.Status, senders={0, 1}, to={2})
    cluster.restart(2)
    inject(cluster, 3, [2], m.Status(0, 77, True, False, 10**9, 10**9, 10**9, 0, 0))
    cluster.run_until(lambda: asked)
    cluster.network.lift(only_the_liar)
    cluster.run_until_quiet(within_s=5)
    assert asked[0][1] == 3
    assert (cluster[2].executed, cluster[2].view) == (cluster[0].executed, 0)


def test_24_a_waiting_request_commits_when_two_replicas_return():
    cluster = Simulation()
    cluster.crash(2), cluster.crash(3)
    call = cluster.submit("a")
    cluster.run_for(30)
    cluster.network.isolate("alice")
    cluster.restart(2), cluster.restart(3)
    cluster.run_until(lambda: logs(cluster, range(4)) == [["a"]] * 4, within_s=5)
    assert not call.done


def test_24_a_replica_that_missed_many_checkpoints_catches_up_in_an_idle_cluster():
    cluster = Simulation()
    cluster.network.isolate(3)
    commit(cluster, *range(50))
    cluster.run_for(10)
    cluster.network.heal()
    cluster.run_until_quiet(within_s=5)
    assert any(isinstance(each, Restored) for each in cluster[3].milestones)
    assert cluster[3].sequence == 50
    cluster.crash(2)
    commit(cluster, "needs its vote")
    assert views(cluster, (0, 1, 3)) == [0] * 3


def test_24_two_replicas_with_empty_disks_follow_but_make_no_quorum():
    cluster = Simulation()
    commit(cluster, "a")
    for id in (2, 3):
        cluster.crash(id), cluster[id].wipe(), cluster.restart(id)
    cluster.run_until_quiet()
    call = cluster.submit("b")
    cluster.run_for(30)
    assert logs(cluster, range(4)) == [["a"]] * 4
    assert not call.done
    assert [parts(cluster[id]).consensus.may_vote for id in range(4)] == [True, True, False, False]


def test_25_votes_for_future_views_and_slots_take_bounded_memory():
    cluster = Simulation()
    mute(cluster, 3)
    sign, driver = notary(cluster, 3).sign, cluster[1].driver
    state = m.CheckpointState(bytes(32), 0, b"", ())
    for number in range(1, 100_001, 4):
        driver.from_peer(3, sign(m.Prepare, number, 1, bytes(32)), 0)
        driver.from_peer(3, sign(m.Commit, 0, number, bytes(32)), 0)
        driver.from_peer(3, sign(m.Checkpoint, 0, number, state.digest, state), 0)
        driver.from_peer(3, parts(cluster[3]).consensus.view_changes.sign(number, None, ()), 0)
    check_bounds(driver.status(), cluster.limits)
    assert len(parts(cluster[1]).consensus.ordering.slots[1].prepares.votes) == 1
    commit(cluster, "a")
    assert views(cluster, (0, 1, 2)) == [0] * 3
