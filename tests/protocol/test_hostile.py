"""What one faulty member or client can cost the others: time, memory, history or their primary."""

import pytest

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode
from pbftnet.protocol.wire.encoding import encode
from pbftnet.simulation import Simulation
from pbftnet.simulation.world import cheap_signer
from tests.protocol.stories import Scripted, commit, inject, mute, parts, record, views

BACKUPS = (1, 2, 3)
NOTHING = b"\x91\xc0"


def bundle_of(cluster, name, session, first, acknowledged=0, sent_after=10**6, body=NOTHING):
    signer, session = cheap_signer(name), session.encode().ljust(16)
    numbers = first, 1, acknowledged, sent_after
    bundle = Bundle(signer.public_key, session, *numbers, Mode.QUERY, {}, None, body)
    return bundle.signed(cluster.committee.id, signer)


def hand(cluster, ids, *bundles):
    for id in ids:
        for bundle in bundles:
            cluster[id].run(cluster[id].life, cluster[id].from_client, bundle.caller, bundle, False)


def with_bob_s_sessions_evicted():
    """A new session of bob's can then only be refused, if it claims to be old."""
    cluster = Simulation(sessions_per_client=2)
    for number in range(4):
        commit(cluster, number, client=f"bob.{number}")
    return cluster


# The primary


def test_a_large_decoy_buys_the_primary_no_time_for_the_request_behind_it():
    cluster = Simulation()
    mute(cluster, 0)
    cluster.client()
    cluster.run_for(0.5)
    hand(cluster, BACKUPS, bundle_of(cluster, "node-0", "decoy", 0, body=bytes(17 * MIB)))
    cluster.run_for(0.1)
    call = cluster.submit("x")
    cluster.run_until(lambda: call.done, within_s=3)


def test_a_bundle_that_follows_one_that_never_runs_is_not_held_against_the_primary():
    cluster = with_bob_s_sessions_evicted()
    for _ in range(300):
        refused = bundle_of(cluster, "bob", "s", 0, sent_after=0)
        hand(cluster, BACKUPS, refused, bundle_of(cluster, "bob", "s", 1))
        cluster.run_for(0.01)
    assert views(cluster, range(4)) == [0] * 4


@pytest.mark.parametrize("skips_ahead", [False, True])
def test_a_client_cannot_hide_its_bundle_from_the_primary_behind_ones_that_never_run(skips_ahead):
    cluster = with_bob_s_sessions_evicted()
    cluster.network.latency_s = 0.015
    ballast = bytes(MIB // 16)
    for first in range(1, 150):
        acknowledged = first if skips_ahead or first == 1 else 0
        hand(cluster, [0], bundle_of(cluster, "bob", "s", first, acknowledged, 0, ballast))
        if first == 1:
            hand(cluster, BACKUPS, bundle_of(cluster, "bob", "s", 0))
        cluster.run_for(0.02)
    assert views(cluster, range(4)) == [0] * 4


def test_a_backup_cannot_fill_the_primary_s_memory_by_replacing_what_it_forwarded():
    cluster = Simulation(forwarded_weight=50_000)
    mute(cluster, 3)
    for acknowledged, body in [(0, b""), (1, bytes(100_000))]:
        for n in range(50):
            bundle = bundle_of(cluster, "node-3", f"{n}", 9, acknowledged, body=body)
            inject(cluster, 3, [0], m.Forward(bundle))
    assert cluster[0].status.gauges["waiting_bytes"] < 300_000


def test_a_backup_cannot_give_the_primary_a_session_that_is_slow_to_search():
    cluster = Simulation()
    mute(cluster, 3)
    for first in reversed(range(1, 400)):
        inject(cluster, 3, [0], m.Forward(bundle_of(cluster, "node-3", "s", first)))
    assert cluster[0].status.gauges["waiting_bundles"] <= 4 * cluster.limits.session_bundles


# Replies and reads


def test_false_vouchers_make_a_client_send_its_bundle_again_only_once():
    cluster = Simulation()
    mute(cluster, 0)
    client = cluster.client()
    cluster.run_for(0.5)
    sent = record(cluster, Bundle)
    client.submit("x")
    cluster.run_until(lambda: sent)
    for _ in range(50):
        client.receive(0, m.VouchedReply(m.Reply(0, m.Results(1, NOTHING, {}), False), ()))
    assert len(sent) == 1 + len(cluster.nodes)


def test_a_member_may_relay_only_small_queries():
    cluster = Simulation()
    query = m.Query(1, 1, bytes(2000), is_relayed=True)
    with pytest.raises(ProtocolError):
        cluster[1].driver.from_peer(3, m.RelayedQueries(1, ((bytes(32), bytes(16), query),)), 0.0)


def test_large_failures_of_relayed_queries_are_not_held():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.network.drop(m.AnswerMacs)
    answers = record(cluster, m.Answer)
    hand_query = cluster[0].from_client, cluster.client().caller, m.Query(1, 4096, b"", True), False
    cluster[0].run(cluster[0].life, *hand_query)
    assert [len(answer.results.failures) for _, _, answer in answers] == [4096]


@pytest.mark.parametrize(("size", "most_s"), [(1, 5.5), (100_000, 1.0)])
def test_slow_queries_of_one_key_leave_a_node_time_for_others(size, most_s):
    cluster = Simulation()
    commit(cluster, "a")
    reads, caller, clock = parts(cluster[1]).callers.reads, cluster.client().caller, [0.0, 0.0]

    def slow_query(request, context):
        clock[:] = clock[0] + 0.1, clock[1] + 0.1

    reads._stopwatch, parts(cluster[1]).executor.app.query = lambda: clock[0], slow_query
    for id in range(100):
        reads.add(caller, m.Query(id, 1, encode([bytes(size)])), 0)
    while clock[0] < 10:
        reads.answer(0)
        clock[0] += 0.005
    assert 0.3 < clock[1] < most_s


# Watches


def open_watches(cluster, name, sessions, each):
    for session in range(sessions):
        caller = cheap_signer(name).public_key, session.to_bytes(16)
        for id in range(each):
            cluster[1].driver.from_client(caller, m.Watch(id, 0, 1))


def test_one_key_cannot_open_watches_without_end():
    cluster = Simulation()
    open_watches(cluster, "bob", sessions=40, each=1000)
    assert cluster[1].status.gauges["watches"] <= 16_384


def test_a_crowd_of_one_key_s_watches_takes_one_share_of_a_turn():
    cluster = Simulation()
    commit(cluster, "a")
    cluster.run_for(0.1)
    open_watches(cluster, "bob", sessions=16, each=1000)
    open_watches(cluster, "carol", sessions=1, each=1)
    output = cluster[1].driver.take_output(cluster[1].now)
    served = [to[0] for to, message in output.messages if isinstance(message, m.Notices)]
    assert cheap_signer("carol").public_key in served
    assert len(served) < 2000
    while output.is_busy:
        output = cluster[1].driver.take_output(cluster[1].now)
        served += [message for _, message in output.messages if isinstance(message, m.Notices)]
    assert len(served) == 16_001


def test_a_member_cannot_wipe_out_notices_by_asking_for_snapshots():
    cluster = Simulation(snapshot_after_bytes=100_000)
    commit(cluster, *range(20))
    for number in range(4):
        signer = cheap_signer("node-3")
        asking = Bundle(
            signer.public_key, bytes(16), number, 1, 0, 0, Mode.SNAPSHOT, {}, None, NOTHING
        )
        hand(cluster, [0], asking.signed(cluster.committee.id, signer))
        cluster.run_for(0.2)
    assert cluster[1].status.gauges["snapshot_sequence"] == 24
    watching = cluster.client().watch(since=0)
    cluster.run_until_quiet()
    assert len(watching.received) == 20


def test_a_liar_and_a_laggard_cannot_make_a_watch_from_now_on_begin_in_the_past():
    def claim_no_notices(me, to, message):
        return [m.Notices(message.id, 0, 0, [], []) if isinstance(message, m.Notices) else message]

    cluster = Simulation()
    cluster.network.drop(senders={0, 1, 3}, to={2})
    commit(cluster, *range(10))
    cluster.corrupt(3, Scripted(claim_no_notices))
    cluster.network.drop(m.Notices, senders={1})
    watching = cluster.client().watch(since=None)
    cluster.run_for(0.2)
    cluster.network.heal()
    cluster.run_until(lambda: watching.since is not None, within_s=3)
    assert watching.since == 10
