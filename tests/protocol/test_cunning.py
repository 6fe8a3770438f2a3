"""Faulty members and clients whose plans are too exact for a random schedule to hit upon."""

import pytest
from msgspec.structs import replace

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.catch_up import serve
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.protocol.wire.encoding import encode
from pbftnet.simulation import Simulation
from tests.protocol.stories import (
    bob_s_bundle,
    commit,
    inject,
    mute,
    notary,
    parts,
    proposal,
    record,
    views,
)

BACKUPS = (1, 2, 3)


@pytest.fixture
def puppet():
    """A cluster whose primary says only what the test injects."""
    cluster = Simulation(checkpoint_interval=16, window=64)
    mute(cluster, 0)
    cluster.client()
    cluster.run_for(0.5)
    return cluster


def commit_for(cluster, pre_prepare):
    prepare = pre_prepare.prepare
    return notary(cluster, 0).sign(m.Commit, 0, prepare.sequence, prepare.digest)


def submit_and_see(cluster):
    sent = record(cluster, Bundle)
    call = cluster.submit("x")
    cluster.run_until(lambda: sent)
    return call, sent[0][2]


def test_a_primary_cannot_censor_by_keeping_every_backup_a_little_behind(puppet):
    call, sequence = puppet.submit("x"), 0
    while not call.done and puppet.world.now < 15:
        if sequence < min(puppet[id].status.low_watermark for id in BACKUPS) + 60:
            sequence += 1
            empty, starved = proposal(puppet, sequence), 1 + sequence % 3
            inject(puppet, 0, set(BACKUPS) - {starved}, empty)
            inject(puppet, 0, BACKUPS, empty.prepare, commit_for(puppet, empty))
        puppet.run_for(0.03)
    assert call.result == "x"


def test_a_proposal_for_an_executed_slot_hides_no_bundle(puppet):
    for starved in BACKUPS:
        empty = proposal(puppet, starved)
        inject(puppet, 0, set(BACKUPS) - {starved}, empty, commit_for(puppet, empty))
        puppet.run_for(1)
    call, bundle = submit_and_see(puppet)
    for id in BACKUPS:
        late = proposal(puppet, id, bundle)
        inject(puppet, 0, [id], replace(late, prepare=replace(late.prepare, signature=bytes(64))))
    puppet.run_until(lambda: call.done, within_s=3)


def test_a_primary_cannot_park_a_request_behind_slots_that_it_fills_slowly(puppet):
    call, bundle = submit_and_see(puppet)
    inject(puppet, 0, BACKUPS, proposal(puppet, 64, bundle))
    for sequence in range(1, 10):
        puppet.run_for(0.9)
        inject(puppet, 0, BACKUPS, proposal(puppet, sequence))
    assert call.result == "x"


def test_a_primary_that_holds_the_agreed_time_still_is_replaced(puppet):
    for sequence in range(1, 12):
        inject(puppet, 0, BACKUPS, proposal(puppet, sequence, timestamp_ms=0))
        puppet.run_for(0.1)
    assert views(puppet, BACKUPS) == [1] * 3


def test_offers_of_a_snapshot_that_nobody_has_block_no_transfer():
    cluster, oldest = Simulation(), None
    cluster.crash(2)
    for request in range(150):
        commit(cluster, request)
        oldest = oldest or cluster[3].store.snapshot
    mute(cluster, 3)
    cluster.restart(2)
    while cluster[2].sequence < 150 and cluster.world.now < 20:
        inject(cluster, 3, [2], m.Status(0, 0, True, False, 0, 10**6, 0, 0, 0), oldest)
        cluster.run_for(0.001)
    assert cluster[2].executed == list(range(150))


def test_true_chunks_that_nobody_asked_for_block_no_transfer():
    cluster = Simulation()
    cluster.crash(2)
    commit(cluster, *["x" * 100] * 150)
    mute(cluster, 3)
    liar = parts(cluster[3])

    def answer_first(sender, to, message):
        if isinstance(message, m.FetchChunk):
            chunk = serve(message, liar.archive, liar.backlog, liar.limits)
            cluster.world.after(0.0005, inject, cluster, 3, [2], chunk)

    cluster.network.watchers.append(answer_first)
    cluster.restart(2)
    cluster.run_until_quiet(within_s=3)


def test_a_client_cannot_have_a_forwarded_bundle_ignored_in_favour_of_one_that_cannot_run():
    cluster = Simulation(sessions_per_client=2)
    for number in range(4):
        commit(cluster, number, client=f"bob.{number}")
    early, expired = (
        bob_s_bundle(cluster, "s", 7, 1, first_sent_after=10**6),
        bob_s_bundle(cluster, "s", 7, 0),
    )
    for id, bundle in enumerate([early, expired, expired, expired]):
        cluster[id].from_client(bundle.caller, bundle, False)
    cluster.run_for(3)
    assert (views(cluster, range(4)), cluster[0].sequence) == ([0] * 4, 5)


def test_replacing_bundles_gets_no_client_past_its_quota():
    cluster = Simulation(pool_bytes=10_000)
    driver = cluster[1].driver
    for acknowledged, body in [(0, b""), (1, bytes(10_000))]:
        bundles = [bob_s_bundle(cluster, f"{n}", 9, acknowledged, body=body) for n in range(20)]
        taken = sum(driver.from_client(bundle.caller, bundle) == 0 for bundle in bundles)
    assert taken == 1


def test_a_checkpoint_cannot_carry_ballast():
    state = m.CheckpointState(bytes(32), 0, bytes(33), ())
    with pytest.raises(ProtocolError):
        m.decode_peer_message(encode(m.Checkpoint(0, 0, 1, state.digest, 3, bytes(64), state)))


def test_a_burst_of_small_fetches_and_queries_asks_for_one_turn_s_work():
    cluster = Simulation(batch_bytes=1000)
    commit(cluster, "a")
    cluster.run_for(0.1)
    driver = cluster[1].driver
    for number in range(100):
        driver.from_peer(3, m.Fetch(0, False), cluster[1].now)
        driver.from_client(cluster.client().caller, m.Query(number, 1, b"\x91\xc0"))
    output = driver.take_output(cluster[1].now)
    kinds = [type(message) for _, message in output.messages]
    assert (kinds.count(m.Decisions), kinds.count(m.Answer), output.is_busy) == (1, 4, True)
