"""Replicas whose replies or states differ are found out, serve nobody, and can be mended."""

import pytest

from pbftnet.protocol.wire import messages as m
from tests.protocol.banks import (
    EVERYONE,
    Bank,
    Reworded,
    balances,
    is_well,
    kill,
    problems,
    read,
    start_with,
    unchecked,
    with_fee,
)
from tests.protocol.stories import Scripted, commit, record

NO_SNAPSHOTS = {"snapshot_after_bytes": 10**9}


def settled(*amounts, **options):
    cluster = unchecked(**NO_SNAPSHOTS | options)
    commit(cluster, *amounts)
    cluster.run_for(1)
    return cluster


def two_against_two(app, request, **options):
    cluster = settled(10, 10, 10, 10, 10, **options)
    start_with(cluster, app, 2, 3)
    cluster.submit(request)
    cluster.run_until(
        lambda: all("no quorum agrees" in problems(cluster, id) for id in EVERYONE), 3
    )
    return cluster


def test_a_node_whose_state_alone_differs_stops_on_an_idle_committee_and_says_where():
    cluster = settled(50, 50)
    start_with(cluster, with_fee(-899), 3)
    commit(cluster, 0)
    cluster.run_until(lambda: not cluster[3].is_up, within_s=1)
    assert "went wrong after sequence number 2, by 3" in str(cluster[3].failure)
    assert is_well(cluster, (0, 1, 2)) and read(cluster) == 100


def test_a_node_whose_state_differs_stops_under_a_load_that_never_pauses():
    cluster = settled(1)
    start_with(cluster, with_fee(), 3)
    cluster.network.latency_s, deadline = 0.01, cluster.world.now + 3
    while cluster[3].is_up and cluster.world.now < deadline:
        commit(cluster, 1)
    assert "differs from the committee's" in str(cluster[3].failure)


def test_a_node_whose_replies_alone_differ_stops_before_any_checkpoint():
    cluster = settled(1)
    start_with(cluster, Reworded, 3)
    commit(cluster, "nonsense")
    cluster.run_until(lambda: not cluster[3].is_up, within_s=1)
    assert "after sequence number 1, by 2" in str(cluster[3].failure)


def test_a_mended_node_rejoins_by_replaying_its_log():
    cluster = settled(10, 10)
    start_with(cluster, with_fee(), 3)
    commit(cluster, 10, 10, 10)
    cluster.run_until(lambda: not cluster[3].is_up)
    start_with(cluster, Bank, 3)
    cluster.run_until(lambda: is_well(cluster), within_s=3)
    kill(cluster, 3)
    start_with(cluster, Bank, 3)
    cluster.run_for(2)
    assert is_well(cluster) and balances(cluster) == [50] * 4


def test_a_node_that_is_not_mended_takes_the_others_state_and_keeps_it_through_a_restart():
    cluster = settled(10)
    start_with(cluster, with_fee(), 3)
    commit(cluster, 10)
    cluster.run_until(lambda: not cluster[3].is_up)
    replies = record(cluster, m.Reply, m.Answer)
    start_with(cluster, with_fee(), 3)
    cluster.client().query()
    cluster.run_until(lambda: "has no state" in problems(cluster, 3))
    assert 3 not in {sender for sender, _, _ in replies}

    cluster.run_until(lambda: is_well(cluster), within_s=5)
    kill(cluster, 3)
    start_with(cluster, with_fee(), 3)
    cluster.run_for(2)
    assert is_well(cluster) and balances(cluster) == [20] * 4

    commit(cluster, 10)
    cluster.run_until(lambda: not cluster[3].is_up, within_s=2)


def test_a_node_that_gave_up_does_not_settle_for_a_snapshot_from_before_a_change_of_code():
    cluster = settled(10, 10, snapshot_after_bytes=2000)
    kill(cluster, 3)
    while cluster[0].store.snapshot is None:
        commit(cluster, 10)
    commit(cluster, 10)
    start_with(cluster, with_fee(), *EVERYONE)
    assert "does not reproduce the log" in str(cluster[3].failure)
    start_with(cluster, with_fee(), 3)
    cluster.run_for(5)
    assert is_well(cluster) and len(set(balances(cluster))) == 1


@pytest.mark.parametrize(("app", "request_"), [(with_fee(), 10), (Reworded, "nonsense")])
def test_two_against_two_answer_nobody_until_the_wrong_ones_are_mended(app, request_):
    cluster = two_against_two(app, request_)
    calls = [cluster.client("bob").query(), cluster.client("carol").submit(0)]
    cluster.run_for(3)
    assert not any(call.done for call in calls)
    start_with(cluster, Bank, 2, 3)
    cluster.run_until(lambda: is_well(cluster) and all(call.done for call in calls), within_s=10)
    assert read(cluster) == 50 + 10 * (request_ == 10)


def test_a_dispute_lasts_through_later_checkpoints_and_a_restart_of_one_side():
    cluster = two_against_two(Reworded, "nonsense")
    replies = record(cluster, m.Reply, m.VouchedReply, m.Answer)
    for session in range(8):
        cluster.client(f"bob.{session}").submit(1)
        cluster.run_for(0.1)
    kill(cluster, 0, 1)
    start_with(cluster, Bank, 0, 1)
    cluster.run_for(3)
    assert replies == [] and all("no quorum agrees" in problems(cluster, id) for id in EVERYONE)


def test_a_dispute_just_after_a_restart_does_not_open_the_whole_history_to_other_code():
    cluster = settled(10, 10, 10)
    for id in EVERYONE:
        cluster.stop(id)
    cluster.network.drop(m.Status)
    start_with(cluster, Bank, 0, 1)
    start_with(cluster, with_fee(), 2, 3)
    commit(cluster, 10)
    cluster.run_for(0.2)
    cluster.network.heal()
    cluster.run_until(lambda: all("no quorum agrees" in problems(cluster, id) for id in EVERYONE))

    start_with(cluster, with_fee(), *EVERYONE)
    assert read(cluster) == 39


def test_where_all_four_differ_none_claims_a_majority_and_they_can_be_mended_in_turn():
    cluster = settled(10)
    for id in EVERYONE:
        start_with(cluster, with_fee(id + 1), id)
    commit(cluster, 10)
    cluster.run_for(2)
    assert all(cluster[id].is_up and "no quorum" in problems(cluster, id) for id in EVERYONE)
    for id in EVERYONE:
        start_with(cluster, Bank, id)
        cluster.run_for(1)
    cluster.run_until(lambda: is_well(cluster), within_s=5)
    assert read(cluster) == 20


@pytest.mark.parametrize(("nodes", "wrong"), [(3, [2]), (6, [4, 5])])
def test_a_quorum_that_agrees_goes_on_though_more_than_f_differ(nodes, wrong):
    cluster = settled(10, nodes=nodes)
    start_with(cluster, with_fee(), *wrong)
    unaware = cluster.network.drop(m.Status, to=wrong)
    commit(cluster, 10)
    cluster.run_for(1)
    cluster.network.lift(unaware)
    cluster.run_for(1)
    assert not any(cluster[id].is_up for id in wrong)
    assert is_well(cluster, range(wrong[0])) and read(cluster) == 20


def test_one_member_s_lies_about_its_state_trouble_nobody():
    def lie(me, to, message):
        if isinstance(message, m.Status):
            states = tuple((sequence, bytes(32)) for sequence, _ in message.states)
            message = message.__replace__(states=states)
        return [message]

    cluster = unchecked()
    cluster.corrupt(3, Scripted(lie))
    for _ in range(6):
        commit(cluster, 10)
        cluster.run_for(0.6)
        assert is_well(cluster)


def test_a_large_state_is_compared_once_the_committee_rests_and_a_mended_node_is_cleared():
    cluster = settled(bytes(3000), compared_state_bytes=1000)
    start_with(cluster, with_fee(), 3)
    commit(cluster, 10)
    cluster.run_until(lambda: not cluster[3].is_up, within_s=2)
    commit(cluster, 10)
    cluster.run_for(1)
    start_with(cluster, Bank, 3)
    cluster.network.latency_s, deadline = 0.01, cluster.world.now + 1
    while cluster.world.now < deadline:
        commit(cluster, 0)
    assert problems(cluster, 3) == "" and cluster[3].app.balance == 20


def test_a_member_that_keeps_asking_for_snapshots_cannot_cut_the_log_short():
    cluster = settled(10, segment_bytes=512, snapshot_after_bytes=100_000)
    for _ in range(6):
        executed = cluster[0].sequence
        asking = m.Status(0, 0, True, False, 0, executed, 0, 0, 0, wants_snapshot=True)
        cluster[0].run(cluster[0].life, cluster[0].from_peer, 3, asking)
        cluster.run_for(1.1)
    assert cluster[1].status.counters["snapshots"] == 6 and cluster[1].store.has_decision(1)
