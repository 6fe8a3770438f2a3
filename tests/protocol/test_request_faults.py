"""Faults around requests and clients that other BFT systems shipped."""

from random import Random

import pytest

from pbftnet.protocol.events import Restored, ViewEntered
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.simulation import Simulation
from pbftnet.simulation.client import MISCHIEF
from pbftnet.simulation.faults.behaviours import Censor, Replay, Slow
from tests.protocol.stories import Scripted, commit, logs, parts, record, views


def keep_busy(cluster, seconds, client="bob"):
    deadline = cluster.world.now + seconds
    while cluster.world.now < deadline:
        commit(cluster, "load", client=client)


def reasons(cluster):
    entered = [each for node in cluster.nodes.values() for each in node.milestones]
    return " ".join(each.reason for each in entered if isinstance(each, ViewEntered))


def test_15_a_replayed_request_runs_once_even_after_restarts_and_transfer():
    cluster = Simulation(snapshot_after_bytes=1)
    cluster.corrupt(0, Replay(Random(0)))
    proposals = record(cluster, m.PrePrepare)
    cluster.crash(3)
    commit(cluster, *range(20))
    cluster.restart(3)
    cluster.run_until_quiet()
    assert any(isinstance(each, Restored) for each in cluster[3].milestones)
    for id in (1, 2):
        cluster.crash(id), cluster.restart(id)
    commit(cluster, 20)
    cluster.run_until_quiet()
    assert proposals[-1][2].batch.bundles[0].first == 0
    assert logs(cluster, (1, 2, 3)) == [list(range(21))] * 3


def test_16_a_primary_that_censors_one_request_is_replaced():
    cluster = Simulation()
    cluster.corrupt(0, Censor(Random(0), victim=cluster.client("alice").caller))
    censored = cluster.submit("x")
    keep_busy(cluster, 2)
    assert censored.result == "x"
    assert "kept work waiting" in reasons(cluster)


def test_16_a_later_request_cannot_displace_an_earlier_one():
    def only_the_second(me, to, message):
        if isinstance(message, m.PrePrepare):
            kept = tuple(bundle for bundle in message.batch.bundles if bundle.first == 1)
            batch = Batch(message.batch.timestamp_ms, kept, 1)
            return [me.proposing(message.prepare, batch)]
        return [message]

    cluster = Simulation(bundle_requests=1)
    cluster.corrupt(0, Scripted(only_the_second))
    cluster.submit(5), cluster.submit(6)
    cluster.run_until_quiet()
    assert logs(cluster, (1, 2, 3)) == [[5, 6]] * 3


@pytest.mark.parametrize("mischief", MISCHIEF)
def test_17_a_faulty_client_cannot_unseat_an_honest_primary(mischief):
    cluster = Simulation()
    cluster.client("carol").mischief = mischief
    for request in range(40):
        cluster.client("carol").submit(request)
        cluster.run_for(0.25)
    commit(cluster, "a")
    assert views(cluster, range(4)) == [0] * 4


def test_17_a_client_that_fills_its_quota_at_the_primary_cannot_get_it_blamed():
    cluster = Simulation(pool_bundles=2, bundle_requests=1)
    cluster.network.drop(senders={"carol"}, when=lambda each: getattr(each, "first", 1) == 0)
    for request in range(4):
        cluster.client("carol").submit(request)
    cluster.run_for(0.1)
    cluster.client("carol.2").mischief = "backups-only"
    cluster.network.drop(senders={"carol"}, to={1, 2, 3})
    cluster.client("carol.2").submit("a")
    cluster.run_for(5)
    assert (cluster[0].executed, views(cluster, range(4))) == (["a"], [0] * 4)


@pytest.mark.parametrize("delay_s", [0.15, 0.2, 0.9])
def test_18_a_slow_primary_is_replaced(delay_s):
    cluster = Simulation(tick_s=0.02)
    cluster.corrupt(0, Slow(Random(0), delay_s))
    keep_busy(cluster, 5)
    assert views(cluster, (1, 2, 3)) == [1] * 3
    assert "kept work waiting" in reasons(cluster)


def test_18_a_timeout_that_delays_inflated_shrinks_again():
    cluster = Simulation(tick_s=0.02)
    cluster.network.latency_s = 0.4
    keep_busy(cluster, 10)
    assert parts(cluster[1]).consensus.suspicion.timeout_s > 5
    cluster.network.latency_s = 0.001
    cluster.corrupt(parts(cluster[1]).consensus.ordering.primary, Slow(Random(0), 0.9))
    view = cluster[1].view
    keep_busy(cluster, 8)
    assert parts(cluster[2]).consensus.suspicion.timeout_s == 1
    assert cluster[2].view == view + 1


def test_19_a_primary_cannot_block_reads_by_starving_one_backup():
    def starve(me, to, message):
        is_kept = isinstance(message, m.PrePrepare | m.Decisions) and to == 3
        return [] if is_kept or isinstance(message, m.Reply | m.Answer) else [message]

    cluster = Simulation()
    cluster.corrupt(0, Scripted(starve))
    commit(cluster, "a")
    read = cluster.client().query()
    cluster.run_until_quiet(within_s=5)
    assert (read.result, cluster[3].executed) == (1, ["a"])


def test_20_a_proposal_at_the_edge_of_the_window_needs_no_view_change():
    cluster = Simulation(checkpoint_interval=2, window=4)
    cluster.crash(3)
    late = cluster.network.drop(m.Checkpoint, m.StableCheckpoint, to={1, 2})
    commit(cluster, 1, 2, 3, 4)
    fifth = cluster.submit(5)
    cluster.run_for(0.05)
    assert [parts(cluster[id]).consensus.checkpoints.sequence for id in (0, 1, 2)] == [4, 0, 0]
    cluster.network.lift(late)
    cluster.run_until(lambda: fifth.done)
    assert views(cluster, (0, 1, 2)) == [0] * 3
