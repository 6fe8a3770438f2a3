"""One scenario for each rule of docs/explanation/protocol.md that no known fault already covers."""

from itertools import pairwise
from random import Random

import pytest

import pbftnet
from pbftnet.protocol.events import Equivocated
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Vote
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import BadSignatures, Equivocate
from tests.protocol.stories import (
    commit,
    commit_only_at,
    has_prepared,
    hide_acceptances,
    logs,
    parts,
    record,
    slot,
    views,
    with_commits,
)

# Core


@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 13])
def test_any_number_of_members_orders_requests(nodes):
    cluster = Simulation(nodes)
    commit(cluster, *range(6))
    cluster.run_until_quiet()
    assert logs(cluster, range(nodes)) == [list(range(6))] * nodes


def test_no_vote_leaves_before_its_record_is_synced():
    cluster = with_commits()
    cluster[2].sync_s = 1
    sent = record(cluster, Vote)
    commit(cluster, "a")
    assert not [vote for sender, _, vote in sent if sender == 2]
    cluster.run_for(4)
    assert {type(vote) for sender, _, vote in sent if sender == 2} == {m.Prepare, m.Commit}


def test_one_sync_covers_all_that_is_ready():
    cluster = Simulation(bundle_requests=1, batch_bytes=1)
    cluster.run_for(0.1)
    syncs, sync = [], cluster[0].disk.sync
    cluster[0].disk.sync = lambda name: (syncs.append(name), sync(name))
    cluster[0].sync_s = 0.02
    proposals = record(cluster, m.PrePrepare)
    for request in range(6):
        cluster.submit(request)
    cluster.run_until(lambda: len(proposals) == 6 * 3)
    assert sum(name.startswith("log-") for name in syncs) == 2


def test_a_replica_without_its_mark_follows_but_neither_votes_nor_answers_reads():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.crash(0), cluster[0].wipe(), cluster.restart(0)
    sent = record(cluster, Vote, m.PrePrepare, m.Answer)
    commit(cluster, "b")
    cluster.client().query()
    cluster.run_until_quiet()
    assert cluster[0].executed == ["a", "b"]
    assert 0 not in {sender for sender, _, _ in sent}


def test_an_idle_cluster_orders_nothing():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.run_for(1)
    sent = record(cluster, object)
    cluster.run_for(30)
    assert {type(message) for _, _, message in sent} == {m.Status}


def test_replies_past_the_bound_of_a_bundle_continue_in_order():
    cluster = Simulation(session_reply_bytes=500, bundle_requests=8)
    replies = record(cluster, m.Reply)
    calls = [cluster.submit(f"{number:02}" * 100) for number in range(20)]
    cluster.run_until_quiet(within_s=0.2)
    assert cluster[0].executed == [call.result for call in calls] == [c.request for c in calls]
    assert max(len(reply.results.body) for _, _, reply in replies) < 500 + 250


def test_a_fresh_proposal_from_the_future_gets_no_prepare():
    cluster = Simulation()
    cluster[0].clock_error_s = 3600
    cluster.run_for(0.1)
    prepares = record(cluster, m.Prepare)
    commit(cluster, "a")
    assert {vote.view for _, _, vote in prepares} == {1}


def test_certificates_hold_only_verified_votes():
    cluster = with_commits()
    cluster.corrupt(0, BadSignatures(Random(0)))
    commit(cluster, "a")
    assert dict(slot(cluster, 1, 1).prepared.signatures).keys() == {1, 2, 3}


@pytest.mark.parametrize(("spoils_tags", "checks"), [(False, [0]), (True, [0, 1, 2, 3])])
def test_a_backup_checks_a_bundle_s_signature_only_where_its_tag_is_wrong(spoils_tags, checks):
    cluster = Simulation()
    commit(cluster, "a")
    checked = []
    for id, node in cluster.nodes.items():
        mempool = parts(node).mempool
        verify = node.signer.verify
        mempool._signer = node.signer._replace(
            verify=lambda *signed, id=id, verify=verify: checked.append(id) or verify(*signed)
        )
        if spoils_tags:
            mempool.tag_keys[cluster.client().caller] = bytes(32)
    commit(cluster, "b")
    assert (checked, views(cluster, range(4))) == (checks, [0] * 4)


def test_equivocation_leaves_signed_evidence_that_survives_a_restart():
    cluster = Simulation()
    cluster.corrupt(0, Equivocate(Random(0)))
    commit(cluster, "a")
    cluster.run_for(1)
    assert Equivocated(0, 0, 1) in cluster[2].milestones
    cluster.crash(2), cluster.restart(2)
    one, other = parts(cluster[2]).equivocations.against[0].votes
    assert one.digest != other.digest
    assert all(map(parts(cluster[1]).epochs.notary.is_authentic, (one, other)))
    assert views(cluster, (1, 2, 3)) == [1] * 3


# Suspicion


def test_a_lone_suspicion_binds_nobody_and_expires():
    cluster = Simulation(nodes=7)
    cluster.network.split({6}, {0})
    cluster.network.drop(m.Decisions, m.Reply)
    statuses = record(cluster, m.Status)
    cluster.submit("a")
    cluster.network.drop(m.Commit, to={6})
    cluster.run_for(3)
    assert {sender for sender, _, status in statuses if status.suspects} == {6}
    cluster.network.heal()
    cluster.run_until_quiet()
    cluster.run_for(1)
    assert views(cluster, range(7)) == [0] * 7
    assert not any(status.suspects for _, _, status in statuses[-42:])


def test_a_suspicion_is_echoed_at_f_plus_one():
    cluster = Simulation()
    cluster.run_for(0.1)
    for id in (2, 3):
        cluster[id].run(1, cluster[id].on_link, 0, False)
    cluster.run_for(0.05)
    assert views(cluster, range(4)) == [1] * 4


def test_a_lost_connection_to_the_primary_needs_no_timeout():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.crash(0)
    cluster.submit("b")
    cluster.run_until_quiet(within_s=0.1)
    assert views(cluster, (1, 2, 3)) == [1] * 3


def test_a_silent_primary_is_replaced_after_about_the_floor():
    cluster = Simulation(tick_s=0.02)
    commit(cluster, "a")
    cluster.pause(0, 100)
    call = cluster.submit("b")
    cluster.run_for(1)
    assert not call.done
    cluster.run_until(lambda: call.done, within_s=0.5)


def test_the_timeout_adapts_to_a_long_round_trip():
    cluster = Simulation()
    cluster.network.latency_s = 0.7
    cluster.run_for(5)
    commit(cluster, *range(5))
    assert views(cluster, range(4)) == [0] * 4


def test_a_replica_discounts_its_own_stalls():
    cluster = Simulation()
    cluster.network.drop(m.Commit)
    cluster.submit("a")
    cluster.run_for(0.3)
    for id in range(4):
        cluster.pause(id, 60)
    cluster.run_for(60)
    cluster.network.heal()
    cluster.run_until_quiet()
    assert views(cluster, range(4)) == [0] * 4


# Clients


def test_calls_of_one_turn_travel_as_one_bundle_with_no_delay():
    cluster = Simulation()
    cluster.client(), cluster.run_for(0.1)
    proposals = record(cluster, m.PrePrepare)
    calls = [cluster.submit(number) for number in range(100)]
    cluster.run_for(0.01)
    assert [bundle.count for bundle in proposals[0][2].batch.bundles] == [100]
    assert all(call.done for call in calls)


def test_a_greedy_key_gets_one_bundle_a_batch_only_while_another_is_active():
    cluster = Simulation(bundle_requests=1, batch_bytes=800, checkpoint_interval=16, window=64)
    proposals = record(cluster, m.PrePrepare)

    def most_in_a_batch():
        proposals.clear()
        for request in range(30):
            cluster.client("bob").submit(request)
        cluster.run_until_quiet()
        return max(len(each.batch.bundles) for _, _, each in proposals[:30])

    commit(cluster, "a")
    assert most_in_a_batch() == 1
    commit(cluster, *range(16), client="bob")
    assert most_in_a_batch() == 5


def test_the_bundle_of_an_evicted_session_is_refused_and_never_run_again():
    cluster = Simulation(sessions_per_client=1)
    no_replies = cluster.network.drop(m.Reply, to={"alice"})
    unlucky = cluster.submit("a")
    cluster.run_until(lambda: cluster[0].executed == ["a"])
    commit(cluster, "b", client="alice.2")
    cluster.network.lift(no_replies)
    cluster.run_until_quiet()
    assert unlucky.failure.cause is m.Cause.SESSION_EXPIRED
    assert cluster[0].executed == ["a", "b"]


def test_an_idle_client_whose_session_was_evicted_carries_on():
    cluster = Simulation(sessions_per_client=2)
    commit(cluster, "before")
    for number in range(3):
        commit(cluster, number, client=f"alice.{number}")
    cluster.run_for(1.5)
    commit(cluster, "after")
    assert cluster[0].executed == ["before", 0, 1, 2, "after"]


def test_a_repeat_under_an_idempotency_key_runs_once_from_any_session():
    cluster = Simulation()
    calls = [cluster.client(label).submit("a", key="k") for label in ("alice", "alice.2")]
    cluster.run_until_quiet()
    assert ([call.result for call in calls], cluster[0].executed) == (["a", "a"], ["a"])


def test_only_the_committee_s_clients_are_served():
    cluster = Simulation()
    cluster.client("mallory").submit("a")
    cluster.run_for(5)
    assert cluster[0].sequence == 0
    assert not cluster[0].driver.admits(cluster.client("mallory").caller[0])


# Reads


def test_a_read_takes_no_slot():
    cluster = Simulation()
    commit(cluster, "a")
    read = cluster.client().query()
    cluster.run_until_quiet()
    assert (read.result, cluster[0].sequence) == (1, 1)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_read_waits_for_the_highest_slot_that_the_replica_sent_a_commit_for(restarts):
    cluster = with_commits()
    commit_only_at(cluster, 2, "a")
    if restarts:
        cluster.crash(3), cluster.restart(3)
    cluster.run_for(0.01)
    answers = record(cluster, m.Answer)
    read = cluster.client().query()
    cluster.run_for(0.1)
    assert [sender for sender, _, _ in answers] == [2]
    cluster.network.heal()
    cluster.run_until_quiet()
    assert read.result == 1


def test_a_new_view_lowers_the_mark_to_its_last_slot():
    cluster = with_commits()
    hide_acceptances(cluster, 0)
    cluster.network.drop(m.PrePrepare, to={1})
    cluster.network.drop(m.Prepare, to={0, 1, 2})
    cluster.submit("a")
    cluster.run_until(lambda: has_prepared(cluster, 3, 1))
    cluster.network.isolate("alice")
    cluster.network.drop(m.ViewChange, senders={3})
    cluster.network.drop(m.PrePrepare)
    assert parts(cluster[3]).consensus.ordering.vote_mark == 1
    cluster[0].driver.resign()
    cluster.run_until(lambda: parts(cluster[3]).consensus.entered_view == 1)
    assert parts(cluster[3]).consensus.ordering.vote_mark == 0


def test_a_read_without_a_quorum_of_answers_is_ordered():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.network.drop(m.Answer, senders={2, 3})
    read = cluster.client().query()
    cluster.run_until_quiet()
    assert (read.result, cluster[0].sequence, cluster[0].executed) == (1, 2, ["a"])


# Checkpoints


def test_snapshots_grow_rarer_with_the_state_and_fall_on_the_same_slots():
    cluster, taken = Simulation(), [set(), set(), set(), set()]
    for _ in range(160):
        commit(cluster, "x" * 50)
        cluster.run_for(0.01)
        for id, node in cluster.nodes.items():
            taken[id].add(node.status.gauges["snapshot_sequence"])
    gaps = [later - earlier for earlier, later in pairwise(sorted(taken[0]))]
    assert taken == [taken[0]] * 4
    assert gaps == sorted(gaps) and gaps[-1] > 2 * gaps[0]


def test_voting_goes_on_while_a_snapshot_is_written():
    cluster = with_commits(snapshot_after_bytes=1, chunk_bytes=8, batch_bytes=8)
    commit(cluster, *["x" * 1000] * 4)
    cluster.submit("next")
    cluster.run_until(lambda: has_prepared(cluster, 1, 5))
    assert parts(cluster[1]).applier.is_busy and cluster[1].sequence == 4
    cluster.run_until_quiet()
    assert views(cluster, range(4)) == [0] * 4


def test_the_disk_holds_a_bounded_log_for_a_bounded_state():
    cluster = Simulation(app=pbftnet.KeyValue)
    sizes = []
    for _ in range(8):
        commit(cluster, *[["put", "key", "value"]] * 30)
        sizes.append(sum(map(len, cluster[1].disk.files.values())))
    assert max(sizes[4:]) < 1.5 * max(sizes[:4])
