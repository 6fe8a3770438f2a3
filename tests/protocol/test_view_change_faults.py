"""Faults of view change that other BFT systems shipped."""

from itertools import permutations
from random import Random

import pytest

from pbftnet.protocol.events import Restored
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import NULL_BATCH
from pbftnet.protocol.wire.certificates import Kind
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import LieInViewChange
from tests.protocol.stories import (
    Scripted,
    commit,
    commit_only_at,
    has_prepared,
    hide_acceptances,
    inject,
    leave_view,
    logs,
    mute,
    parts,
    record,
    refusals,
    views,
    with_commits,
)


def test_a_request_committed_at_one_replica_survives_a_view_change():
    cluster = with_commits()
    commit_only_at(cluster, 2, "a")
    cluster.crash(0)
    cluster.network.heal()
    cluster.run_until_quiet()
    assert logs(cluster, (1, 2, 3)) == [["a"]] * 3


def test_06_a_new_view_that_drops_a_prepared_batch_is_refused():
    cluster = with_commits()
    commit_only_at(cluster, 2, "a")
    cluster.corrupt(1, LieInViewChange(Random(0)))
    cluster[0].driver.resign()
    cluster.run_until_quiet()
    assert views(cluster, (0, 2, 3)) == [2] * 3
    assert refusals(cluster, 3) > 0
    assert [cluster[id].store.decision(1).ran for id in (0, 3)] == [(("alice", 1),)] * 2


def test_06_a_new_primary_cannot_propose_into_a_carried_slot():
    def propose_null(me, to, message):
        if isinstance(message, m.Prepare) and message.view == 1:
            return [me.proposing(message, NULL_BATCH)]
        return [message]

    cluster = with_commits()
    commit_only_at(cluster, 2, "a")
    cluster.corrupt(1, Scripted(propose_null))
    cluster[0].driver.resign()
    cluster.run_until_quiet()
    assert [cluster[id].store.decision(1).ran for id in (0, 3)] == [(("alice", 1),)] * 2


@pytest.mark.parametrize("order", list(permutations([0, 1, 3])))
def test_07_a_forged_certificate_hides_no_true_one(order):
    cluster = with_commits()
    cluster.network.drop(m.Commit, when=lambda message: message.view == 0)
    cluster.submit("a")
    cluster.run_until(lambda: all(has_prepared(cluster, id, 1) for id in range(4)))
    mute(cluster, 3)
    held_back = cluster.network.drop(m.ViewChange, m.Status)
    for id in (0, 1, 2) * 2:
        leave_view(cluster, id)
    cluster.run_for(0.01)
    liar = cluster[3].insider
    forged = (liar.forged_certificate(Kind.PREPARE, 1, 1),)
    view_changes = {id: parts(cluster[id]).consensus.view_changes.latest[id] for id in (0, 1)}
    view_changes[3] = parts(cluster[3]).consensus.view_changes.sign(2, None, forged)
    for id in order:
        inject(cluster, id, [2], view_changes[id])
    cluster.network.lift(held_back)
    cluster.run_until_quiet()
    assert views(cluster, (0, 1, 2)) == [2] * 3
    assert cluster[0].store.decision(1).ran == (("alice", 1),)


def test_08_replicas_prepared_on_different_batches_take_the_higher_view():
    cluster = with_commits()
    network = cluster.network
    hide_acceptances(cluster, 0)
    network.drop(m.PrePrepare, to={1})
    network.drop(m.Prepare, to={0, 1, 3})
    cluster.client("alice").submit("a")
    cluster.run_until(lambda: has_prepared(cluster, 2, 1))
    network.heal()
    network.isolate(2), network.isolate("alice")
    network.drop(m.Prepare, to={0, 1})
    network.drop(m.Prepare, to={3}, when=lambda message: message.view == 0)
    network.drop(m.Forward)
    cluster[0].driver.resign()
    cluster.run_until(lambda: parts(cluster[1]).consensus.entered_view == 1)
    cluster.client("bob").submit("b")
    cluster.run_until(lambda: has_prepared(cluster, 3, 1))
    assert not has_prepared(cluster, 1, 1)
    cluster.crash(0)
    network.heal()
    network.drop(m.Prepare, m.Commit, when=lambda message: message.view < 2)
    cluster.run_until_quiet()
    assert logs(cluster, (1, 2, 3)) == [["b", "a"]] * 3


def test_09_one_replica_cannot_drag_the_view_upwards():
    cluster = with_commits()
    cluster.corrupt(3)
    for view in (1, 1000, 2**60):
        view_change = parts(cluster[3]).consensus.view_changes.sign(view, None, ())
        inject(cluster, 3, [0, 1, 2], view_change)
        commit(cluster, view)
        cluster.run_for(3)
    assert views(cluster, (0, 1, 2)) == [0] * 3


def test_10_lost_view_changes_are_sent_again():
    cluster = with_commits()
    cluster.run_for(0.1)
    cluster.network.drop(senders={1, 2, 3}, to={1, 2, 3})
    cluster.submit("a")
    for id in range(4):
        leave_view(cluster, id)
    cluster.run_for(0.5)
    held = [len(parts(cluster[id]).consensus.view_changes.latest) for id in range(4)]
    assert held == [4, 2, 2, 2]
    cluster.network.heal()
    cluster.run_until_quiet()
    assert views(cluster, range(4)) == [1] * 4
    assert logs(cluster, range(4)) == [["a"]] * 4


def test_11_recovery_does_not_depend_on_the_length_of_the_outage():
    # A timeout of 30 s makes the simulated day 2,880 timeouts long.
    cluster = with_commits(timeout_s=30, tick_s=10)
    commit(cluster, "first")
    cluster.crash(2), cluster.crash(3)
    for hour in range(24):
        cluster.submit(hour)
        cluster.run_for(3600)
    assert max(views(cluster, (0, 1))) <= 1
    cluster.restart(2), cluster.restart(3)
    cluster.run_until_quiet(within_s=3 * 30)
    assert cluster[3].executed == ["first", *range(24)]


def test_11_seventy_failed_views_cause_no_storm_and_still_end():
    cluster = with_commits(tick_s=0.25)
    new_views = cluster.network.drop(m.NewView, m.PrePrepare)
    cluster.submit("a")
    cluster.run_until(lambda: cluster[0].view >= 70, within_s=3000)
    sent = record(cluster, object)
    cluster.run_for(10)
    assert len(sent) < 10 * 4 * 12 * 3  # per second: four statuses a pair, each with two resends
    cluster.network.lift(new_views)
    cluster.run_until_quiet(within_s=40)
    assert logs(cluster, range(4)) == [["a"]] * 4


@pytest.mark.parametrize("others_restart", [False, True])
def test_12_a_replica_that_left_a_view_alone_takes_the_others_along(others_restart):
    cluster = Simulation()
    commit(cluster, "a")
    cluster.network.isolate(3)
    leave_view(cluster, 3)
    cluster.run_for(1)
    for id in range(4) if others_restart else ():
        cluster.crash(id), cluster.restart(id)
    cluster.network.heal()
    cluster.run_for(2)
    assert [cluster[id].status.entered_view for id in range(4)] == [1] * 4
    cluster.crash(2)
    commit(cluster, "b")
    assert views(cluster, (0, 1, 3)) == [1] * 3


def test_13_a_view_change_executes_nothing_twice():
    cluster = with_commits(checkpoint_interval=10, window=40)
    cluster.network.drop(m.Checkpoint, m.StableCheckpoint, to={2})
    commit(cluster, *range(13))
    cluster.run_for(0.01)
    assert (cluster[2].sequence, parts(cluster[2]).consensus.checkpoints.sequence) == (13, 0)
    sent = record(cluster, m.Prepare, m.Fetch)
    cluster.crash(0)
    commit(cluster, 13)
    cluster.run_for(0.01)
    assert parts(cluster[2]).consensus.checkpoints.sequence == 10
    assert {vote.sequence for sender, _, vote in sent if sender == 2} == {11, 12, 13, 14}
    assert cluster[2].executed == list(range(14))
    assert not any(isinstance(each, Restored) for each in cluster[2].milestones)


def test_13_a_commit_that_arrives_with_the_new_view_runs_once():
    cluster = with_commits()
    commits = record(cluster, m.Commit)
    commit_only_at(cluster, 2, "a")
    cluster[0].driver.resign()
    cluster.run_until(lambda: cluster[3].view == 1)
    for sender, to, message in list(commits):
        inject(cluster, sender, [to], message)
    cluster.network.heal()
    commit(cluster, "b")
    cluster.run_until_quiet()
    assert logs(cluster, range(4)) == [["a", "b"]] * 4


def test_14_a_carried_batch_is_not_judged_by_the_clock():
    cluster = with_commits(tick_s=0.25)
    cluster.network.drop(m.Commit, when=lambda message: message.view == 0)
    cluster.submit("a")
    cluster.run_until(lambda: all(has_prepared(cluster, id, 1) for id in range(4)))
    proposed = parts(cluster[1]).consensus.ordering.slots[1].prepared.digest
    cluster.pause(2, 1800), cluster.pause(3, 1800)
    # Their clocks also go back, so that the batch is both long past and far ahead.
    cluster[2].clock_error_s = -7200
    cluster.run_for(1800)
    cluster.run_until_quiet(within_s=30)
    assert cluster[2].store.decision(1).certificate.digest == proposed
    assert cluster[2].store.decision(1).certificate.view > 0
