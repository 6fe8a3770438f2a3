"""Watchers, observers, and members that have been away."""

from random import Random

import pytest

from pbftnet import KeyValue
from pbftnet.protocol.execution.changes import Change
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Vote
from pbftnet.simulation import Simulation
from pbftnet.simulation.cluster import new_member
from pbftnet.simulation.faults.lies import LieToWatchers
from tests.protocol.stories import commit, mute, record

KEEP_THE_LOG = {"snapshot_after_bytes": 10**9}


def values(watching):
    return [value for _, value in watching.received]


def change(cluster, by=None, **what):
    cluster.approve(Change(**what), by)
    cluster.run_for(1)
    cluster.run_until_quiet()


@pytest.mark.parametrize("seed", range(5))
def test_a_lying_member_can_neither_forge_hide_nor_reorder_a_notice(seed):
    cluster = Simulation(**KEEP_THE_LOG)
    cluster.corrupt(seed % 4, LieToWatchers(Random(seed)))
    alice, bob = cluster.client("alice").watch(), cluster.client("bob").watch()
    commit(cluster, *range(30))
    cluster.run_until_quiet()
    assert values(alice) == list(range(1, 31))
    assert values(bob) == [number for number in range(1, 31) if number % 3]


def test_a_watch_goes_on_through_restarts_and_changes_of_view_and_members():
    cluster = Simulation(**KEEP_THE_LOG)
    watching = cluster.client().watch()
    commit(cluster, "a")
    for id in range(4):
        cluster.crash(id), cluster.restart(id)
    commit(cluster, "b")
    change(cluster, add=new_member(4), remove=0)
    commit(cluster, "c")
    cluster.run_until_quiet()
    assert values(watching) == [1, 2, 3]


def test_a_watch_resumes_from_a_cursor_or_starts_from_now():
    cluster = Simulation(**KEEP_THE_LOG)
    commit(cluster, *range(5))
    cluster.run_for(0.1)
    resumed, fresh = cluster.client().watch(3), cluster.client().watch(None)
    cluster.run_for(0.1)
    commit(cluster, "later")
    cluster.run_until_quiet()
    assert (values(resumed), values(fresh)) == ([4, 5, 6], [6])


def test_a_watcher_that_does_not_read_is_sent_little_and_at_last_is_told_of_compaction():
    cluster = Simulation(app=KeyValue, watch_bytes=500)
    sent = record(cluster, m.Notices)
    commit(cluster, ["put", 0, 0])
    unread = cluster.client("bob").core.watch(0)
    cluster.client("bob").query(["get", 0])
    commit(cluster, *[["put", 0, "x" * 50]] * 200)
    assert sum(each.size for sender, _, each in sent if sender == 1) < 3000
    while not unread.is_compacted and cluster.world.now < 30:
        unread.take()
        cluster.run_for(0.1)
    assert unread.is_compacted


def test_an_observer_follows_without_a_vote_until_it_is_promoted():
    cluster = Simulation()
    commit(cluster, *range(20))
    votes = record(cluster, Vote)
    change(cluster, add_observer=new_member(4))
    commit(cluster, "seen")
    cluster.run_until_quiet()
    assert (cluster[4].status.role, cluster[4].executed) == ("observer", [*range(20), "seen"])
    assert cluster.committee.epoch == 0 and 4 not in {sender for sender, _, _ in votes}

    change(cluster, add=new_member(4))
    cluster.crash(3)
    commit(cluster, "needs its vote")
    assert cluster[4].status.role == "backup"


def test_a_faulty_observer_counts_for_nothing():
    cluster = Simulation()
    change(cluster, add_observer=new_member(4))
    cluster.crash(2), cluster.crash(3)
    call = cluster.submit("a")
    cluster.run_for(5)
    assert not call.done


def test_a_member_that_slept_through_two_handovers_needs_no_help_from_a_faulty_one():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.crash(0)
    change(cluster, [1, 2, 3], add=new_member(4), remove=1)
    change(cluster, [2, 3, 4], add=new_member(5), remove=2)
    cluster.crash(1), cluster.crash(2), mute(cluster, 3)
    cluster.restart(0)
    commit(cluster, "b")
    assert (cluster[0].status.committee.epoch, cluster[4].executed) == (2, ["a", "b"])


@pytest.mark.parametrize("seed", range(4))
def test_a_crash_straight_after_a_handover_loses_no_proof(seed):
    cluster = Simulation(nodes=1, seed=seed)
    cluster.approve(Change(add=new_member(1)))
    cluster.run_until(lambda: cluster.committee.epoch == 1)
    cluster.crash(0)
    cluster[0].origin = type(cluster[0].origin)(cluster.committee, cluster[0].origin.clients)
    cluster.restart(0)
    commit(cluster, *range(40))
    assert cluster[1].status.has_state


def test_a_client_asks_again_for_a_position_that_was_lost():
    cluster = Simulation()
    lost = cluster.network.drop(m.Position)
    call = cluster.submit("a")
    cluster.run_for(0.5)
    cluster.network.lift(lost)
    cluster.run_until(lambda: call.done, within_s=3)


@pytest.mark.parametrize("seed", range(6))
def test_a_power_cut_never_keeps_a_record_without_what_it_names(seed):
    """A snapshot's record needs its file, and a decision needs its batch."""
    cluster = Simulation(seed=seed, snapshot_after_bytes=1, segment_bytes=600)
    for request in range(24):
        commit(cluster, request)
        cluster.run_for(0.001 * (request % 4))
        cluster.crash(1), cluster.restart(1)
        store = cluster[1].store
        decisions = [d.certificate for s in range(30) if (d := store.decision(s))]
        assert all(store.has_batch(each.sequence, each.digest) for each in decisions)
    cluster.run_until_quiet()
    assert cluster[1].executed == list(range(24))
