"""Whatever a primary does, a request runs or the primary is replaced, within three timeouts."""

from random import Random

import pytest
from msgspec.structs import replace

from pbftnet import KeyValue
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import Stingy
from tests.protocol.stories import (
    bob_s_bundle,
    commit,
    inject,
    mute,
    notary,
    proposal,
    record,
    views,
)

BACKUPS = (1, 2, 3)


@pytest.fixture
def puppet():
    cluster = Simulation(checkpoint_interval=16, window=64, tick_s=0.02, bundle_requests=1)
    mute(cluster, 0)
    cluster.client()
    cluster.run_for(0.5)
    return cluster


def waits(cluster, calls, step, every_s):
    """How long the calls take while the primary does `step` at intervals."""
    started = cluster.world.now
    for turn in range(1, 1000):
        step(turn)
        cluster.run_for(every_s)
        if all(call.done for call in calls):
            break
    return cluster.world.now - started


def test_a_primary_that_fills_one_hole_at_a_time_is_replaced(puppet):
    def step(turn):
        inject(puppet, 0, BACKUPS, proposal(puppet, turn + 1), proposal(puppet, turn))

    assert waits(puppet, [puppet.submit("x")], step, 0.09) < 2


def test_decoys_hide_no_bundle(puppet):
    decoys = [bob_s_bundle(puppet, f"{n}", 0, 0) for n in range(40)]
    for id in BACKUPS:
        for decoy in decoys:
            puppet[id].from_client(decoy.caller, decoy, False)

    def step(turn):
        inject(puppet, 0, BACKUPS, proposal(puppet, turn, decoys[turn % 40]))

    assert waits(puppet, [puppet.submit("x")], step, 0.05) < 2


def test_a_session_s_queue_cannot_be_trickled(puppet):
    sent = record(puppet, Bundle)
    calls = [puppet.submit(number) for number in range(32)]
    puppet.run_for(0.01)
    bundles = [bundle for _, to, bundle in sent if to == 0]

    def step(turn):
        if turn <= 32:
            inject(puppet, 0, BACKUPS, proposal(puppet, turn, bundles[turn - 1]))

    assert waits(puppet, calls, step, 0.13) < 3


@pytest.mark.parametrize("margin_s", [0, 0.02, 0.1, 0.5])
def test_the_stingy_primary_holds_no_request_for_long(margin_s):
    cluster = Simulation(tick_s=0.02)
    cluster.corrupt(0, Stingy(Random(0), margin_s))
    for request in range(60):
        call = cluster.submit(request)
        cluster.run_until(lambda call=call: call.done, within_s=3)
    assert margin_s < 0.1 or views(cluster, BACKUPS) == [1] * 3


def test_honest_primaries_on_slow_disks_are_not_replaced():
    cluster = Simulation(tick_s=0.02)
    for node in cluster.nodes.values():
        node.sync_s = 0.2
    commit(cluster, *range(150))
    assert views(cluster, range(4)) == [0] * 4


def keep_calling(cluster, seconds, label="alice", pause_s=0.0):
    until, calls = cluster.world.now + seconds, 0
    while cluster.world.now < until:
        commit(cluster, ["put", 0, 0], client=label)
        cluster.run_for(pause_s)
        calls += 1
    return calls


def test_a_primary_that_serves_only_what_is_forwarded_is_replaced():
    cluster = Simulation(app=KeyValue, tick_s=0.02)
    before = keep_calling(cluster, 3, pause_s=0.02)
    cluster.corrupt(0, Stingy(Random(0), margin_s=0))
    keep_calling(cluster, 5, pause_s=0.02)
    assert views(cluster, BACKUPS) == [1] * 3
    assert keep_calling(cluster, 3, pause_s=0.02) > 0.9 * before


def test_a_client_that_feigns_a_stingy_primary_causes_few_view_changes():
    cluster = Simulation(app=KeyValue, tick_s=0.02)
    for _ in range(5):
        cluster.client("carol").mischief = None
        keep_calling(cluster, 2, "carol", pause_s=0.02)
        cluster.client("carol").mischief = "backups-only"
        keep_calling(cluster, 10, "carol", pause_s=0.2)
    assert max(views(cluster, range(4))) <= 3


def test_a_client_cannot_have_backups_wait_for_a_bundle_that_it_has_made_early():
    cluster = Simulation(sessions_per_client=2, tick_s=0.02)
    for number in range(4):
        commit(cluster, number, client=f"bob.{number}")
    expired = bob_s_bundle(cluster, "s", 7, 0)
    no_forwards = cluster.network.drop(m.Forward)
    for id in BACKUPS:
        cluster[id].from_client(expired.caller, expired, False)
    cluster.run_for(0.03)
    for first in range(6):
        opening = bob_s_bundle(cluster, "s", first, 0, first_sent_after=10**6)
        cluster[0].run(cluster[0].life, cluster[0].from_client, opening.caller, opening, False)
        cluster.run_for(0.004)
    cluster.network.lift(no_forwards)
    cluster.run_for(5)
    assert views(cluster, range(4)) == [0] * 4


def test_fresh_decoys_do_not_let_a_primary_hold_the_agreed_time_still(puppet):
    for sequence in range(1, 13):
        decoy, misled = proposal(puppet, sequence), 1 + sequence % 3
        inject(
            puppet, 0, [misled], replace(decoy, prepare=replace(decoy.prepare, signature=bytes(64)))
        )
        stale = proposal(puppet, sequence, timestamp_ms=1)
        vote = notary(puppet, 0).sign(m.Commit, 0, sequence, stale.batch.digest)
        inject(puppet, 0, set(BACKUPS) - {misled}, stale, vote)
        puppet.run_for(0.05)
    assert views(puppet, BACKUPS) == [1] * 3
    assert all(not (d := puppet[1].store.decision(s)) or d.timestamp_ms != 1 for s in range(1, 13))


def test_a_primary_cannot_blank_a_signature_or_order_a_stranger_s_bundle(puppet):
    sent, prepares = record(puppet, Bundle), record(puppet, m.Prepare)
    puppet.submit("x"), puppet.client("mallory").submit("y")
    puppet.run_for(0.01)
    own, foreign = (next(b for who, _, b in sent if who == name) for name in ("alice", "mallory"))
    inject(puppet, 0, BACKUPS, proposal(puppet, 1, replace(own, signature=bytes(64))))
    inject(puppet, 0, BACKUPS, proposal(puppet, 2, replace(foreign, tags=b"")))
    puppet.run_for(0.01)
    assert (prepares, puppet[1].refusals) == ([], 1)


def test_false_evidence_is_its_sender_s_fault():
    cluster = Simulation()
    mute(cluster, 3)
    votes = tuple(m.Prepare(0, 0, 1, bytes([n]) * 32, 0, bytes(64)) for n in range(2))
    inject(cluster, 3, [1], m.EquivocationProof(votes), m.EquivocationProof(votes[:1]))
    assert cluster[1].refusals == 2


def test_views_do_not_spin_when_every_folder_is_lost():
    cluster = Simulation()
    for id in range(4):
        cluster.crash(id), cluster[id].wipe(), cluster.restart(id)
    cluster.submit("x")
    cluster.run_for(6)
    assert views(cluster, range(4)) == [0] * 4
    assert all("no mark" in cluster[id].status.problems[0] for id in range(4))


def test_a_node_whose_clock_is_far_off_says_so():
    cluster = Simulation()
    cluster[2].clock_error_s = -30
    cluster.run_for(2)
    problems = [node.status.problems for node in cluster.nodes.values()]
    assert problems[0] == problems[1] == problems[3] == ()
    assert "clock is 30 s behind" in problems[2][0]
