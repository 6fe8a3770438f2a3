"""Slots that every member's prepare decides, and replies and reads that the primary relays."""

from random import Random
from types import SimpleNamespace

import pytest

from pbftnet.protocol.consensus.batching import Batching
from pbftnet.protocol.consensus.view_change import plan_view
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Certificate, Kind
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.lies import LieToClients
from tests.protocol.stories import commit, hide_acceptances, logs, record, views


def test_unanimous_prepares_need_no_commits():
    cluster = Simulation()
    cluster.run_for(0.1)
    commits = record(cluster, m.Commit)
    commit(cluster, *range(10))
    assert (commits, cluster[1].status.counters["fast_slots"]) == ([], 10)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_slot_decided_at_one_replica_alone_survives_a_view_change(restarts):
    cluster = Simulation()
    cluster.run_for(0.1)
    cluster.network.drop(
        m.Prepare,
        m.Commit,
        m.Decisions,
        to={0, 1, 3},
        when=lambda each: getattr(each, "view", 0) == 0,
    )
    cluster.submit("a")
    cluster.run_until(lambda: cluster[2].executed == ["a"])
    cluster.network.isolate(2), cluster.network.isolate("alice")
    for id in (1, 3) if restarts else ():
        cluster.crash(id), cluster.restart(id)
    hide_acceptances(cluster, 0)
    cluster[0].driver.resign()
    commit(cluster, "b", client="bob")
    assert logs(cluster, (1, 3)) == [["a", "b"]] * 2


def view_change(prepared=None, accepted=None):
    certificates = (
        (Certificate(Kind.PREPARE, 0, prepared[0], 1, prepared[1], ()),) if prepared else ()
    )
    acceptances = (m.Acceptance(1, *accepted),) if accepted else ()
    return m.ViewChange(0, 9, 0, b"", 0, b"", None, certificates, acceptances)


@pytest.mark.parametrize(
    ("claims", "kept"),
    [
        ([{"accepted": (1, b"x")}, {"accepted": (1, b"x")}, {"accepted": (8, b"y")}], b"x"),
        ([{"prepared": (1, b"x")}, {"accepted": (1, b"y")}, {"accepted": (8, b"y")}], b"x"),
        ([{"prepared": (1, b"y")}, {"accepted": (2, b"x")}, {"accepted": (3, b"x")}], b"x"),
        ([{"prepared": (1, b"y")}, {"prepared": (2, b"x")}, {"accepted": (8, b"y")}], b"x"),
        ([{"accepted": (8, b"y")}, {}, {}], None),
    ],
)
def test_one_member_s_claim_never_outweighs_what_may_have_been_decided(claims, kept):
    plan = plan_view(tuple(view_change(**claim) for claim in claims), f=1)
    assert plan.digests.get(1) == kept


@pytest.mark.parametrize("trouble", ["down", "frozen", "slow"])
def test_one_backup_in_trouble_costs_no_more_than_the_commit_round(trouble):
    def duration(**limits):
        cluster = Simulation(tick_s=0.02, checkpoint_interval=16, window=64, **limits)
        commit(cluster, *range(5))
        if trouble == "down":
            cluster.crash(3)
        elif trouble == "frozen":
            cluster.pause(3, 100)
        else:
            cluster[3].sync_s = 0.012
        started = cluster.world.now
        commit(cluster, *range(200))
        return cluster.world.now - started

    assert duration() < 1.05 * duration(takes_fast_path=False)


def crowd(cluster, call):
    calls = [call(cluster.client(f"alice.{number}")) for number in range(20)]
    cluster.run_until(lambda: all(each.done for each in calls), within_s=0.5)
    return [each.result for each in calls]


def connected_crowd(nodes=4):
    cluster = Simulation(nodes, crowded_bundles=0, tick_s=0.02)
    crowd(cluster, lambda client: client.submit("first"))
    crowd(cluster, lambda client: client.query())
    cluster.run_for(0.1)
    return cluster


@pytest.mark.parametrize("nodes", [4, 7])
def test_each_client_of_a_crowd_gets_one_message(nodes):
    cluster = connected_crowd(nodes)
    sent = record(cluster, m.Reply, m.VouchedReply, m.Answer)
    assert crowd(cluster, lambda client: client.submit("x")) == ["x"] * 20
    assert crowd(cluster, lambda client: client.query()) == [40] * 20
    cluster.run_for(0.1)
    assert [sender for sender, _, _ in sent] == [0] * 40


@pytest.mark.parametrize("liar", [0, 1])
def test_a_lie_in_a_relayed_reply_or_a_voucher_only_makes_clients_ask_everyone(liar):
    cluster = connected_crowd()
    cluster.corrupt(liar, LieToClients(Random(0)))
    for round in range(3):
        assert crowd(cluster, lambda client: client.submit("x")) == ["x"] * 20
        assert crowd(cluster, lambda client: client.query()) == [40 + 20 * round] * 20
    assert views(cluster, range(4)) == [0] * 4


def test_a_primary_that_relays_nothing_soon_delays_nobody():
    cluster = connected_crowd()
    cluster.network.drop(m.VouchedReply, m.Answer, senders={0})
    for call in (lambda client: client.submit("x"), lambda client: client.query()):
        crowd(cluster, call), crowd(cluster, call)
        cluster.run_for(0.01)
        started = cluster.world.now
        crowd(cluster, call)
        assert cluster.world.now - started < 0.02


def test_backups_sync_while_the_primary_does():
    def latency(**limits):
        cluster = Simulation(**limits)
        for node in cluster.nodes.values():
            node.sync_s = 0.01
        commit(cluster, *range(20))
        started = cluster.world.now
        commit(cluster, *range(40))
        return cluster.world.now - started

    assert latency(early_batch_bytes=2000) < 0.8 * latency()


def test_a_primary_that_forgets_what_it_sent_ahead_contradicts_no_vote():
    cluster = Simulation(early_batch_bytes=2000)
    commit(cluster, *range(20))
    cluster[0].sync_s = 10
    sent = record(cluster, m.Proposal)
    cluster.network.drop(m.Proposal, to={3})
    cluster.submit("a")
    cluster.run_until(lambda: sent)
    cluster[0].disk.crash(Random(2)), cluster[0].crash(loses_power=False)
    cluster[0].sync_s = 0.0005
    cluster[0].start()
    commit(cluster, "b", client="bob")
    cluster.run_until_quiet()
    assert sorted(cluster[3].executed[20:]) == ["a", "b"]
    assert not any(node.status.evidence for node in cluster.nodes.values())


def test_a_forgotten_batch_strands_no_backup_of_an_idle_committee():
    cluster = Simulation(early_batch_bytes=2000)
    commit(cluster, *range(20))
    cluster[0].sync_s = 10
    prepares = record(cluster, m.Prepare)
    cluster.network.drop(m.Proposal, to={2, 3})
    cluster.submit("a")
    cluster.run_until(lambda: prepares)
    cluster.network.isolate("alice")
    cluster[0].disk.crash(Random(2))
    for node in cluster.nodes.values():
        node.crash(loses_power=False)
    cluster[0].sync_s = 0.0005
    for node in cluster.nodes.values():
        node.start()
    cluster.run_for(10)
    assert [node.status.problems for node in cluster.nodes.values()] == [()] * 4


def test_a_lone_caller_never_waits_for_a_batch_to_fill():
    mempool = SimpleNamespace(due_keys={b"alice"}, due_bytes=100)
    batching = Batching(mempool, Limits())
    batching.on_executed({b"alice"})
    assert batching.wait_s(1.0, in_flight=0, round_trip_s=0.001) == 0
    batching.on_executed({b"alice", b"bob"})
    assert batching.wait_s(1.0, in_flight=0, round_trip_s=0.001) == pytest.approx(0.002)


def test_a_primary_cannot_keep_a_refusal_from_its_client():
    cluster = Simulation(crowded_bundles=0, sessions_per_client=1)
    commit(cluster, "a")
    commit(cluster, "b", client="alice.2")
    cluster.network.drop(m.VouchedReply, m.Position, to={"alice"})
    call = cluster.submit("c")
    cluster.run_until(lambda: call.done, within_s=3)
    assert call.failure.cause is m.Cause.SESSION_EXPIRED
