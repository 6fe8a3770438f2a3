"""Changes of members and clients, and endorsed payloads."""

import pytest

from pbftnet import Change
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.simulation import Simulation
from pbftnet.simulation.cluster import new_member
from pbftnet.simulation.workloads import VettedJournal
from pbftnet.simulation.world import cheap_signer
from tests.protocol.stories import commit, inject, logs, notary, parts, record, views, with_commits


def change(cluster, **fields):
    calls = cluster.approve(Change(**fields))
    cluster.run_until_quiet()
    return calls


def test_a_change_takes_a_quorum_of_operators():
    cluster = Simulation()
    cluster.approve(Change(add=new_member(4)), by=[0, 1, 1])
    cluster.run_until_quiet()
    assert cluster.committee.epoch == 0
    [last] = cluster.approve(Change(add=new_member(4)), by=[3])
    cluster.run_until_quiet()
    assert last.result == [[0, 1, 3], 3, True]
    assert list(cluster.committee.by_id) == [0, 1, 2, 3, 4]
    [handover] = parts(cluster[4]).executor.system.membership.handovers
    assert (handover.epoch, list(handover.approvals)) == (1, [0, 1, 3])


def test_a_client_cannot_approve():
    cluster = Simulation()
    call = cluster.client("alice").approve(Change(remove=0), 0)
    cluster.run_until_quiet()
    assert call.failure.cause is m.Cause.NOT_ENDORSED


def test_every_founder_can_be_replaced_while_a_client_follows():
    cluster = Simulation()
    for id in range(4):
        cluster.submit(id)
        change(cluster, add=new_member(4 + id), remove=id)
        cluster.crash(id)
    commit(cluster, "last")
    cluster.run_until_quiet()
    assert logs(cluster, (4, 5, 6, 7)) == [[0, 1, 2, 3, "last"]] * 4
    assert parts(cluster[7]).consensus.ordering.primary == 4


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"add": new_member(3)}, "id 3 has been used"),
        ({"add": type(new_member(0))(9, new_member(3).public_key, "x")}, "is or was in use"),
        ({"remove": 77}, "no member 77"),
        ({"add_client": ("node-9", bytes(32))}, "cannot name a client"),
        ({"remove": 0, "remove_client": "bob"}, "either members or clients"),
    ],
)
def test_ids_and_keys_are_never_reused_and_bad_changes_are_refused(fields, reason):
    cluster = Simulation()
    change(cluster, add=new_member(4), remove=3)
    assert all(reason in call.failure.detail for call in change(cluster, **fields))


def test_a_removed_member_counts_for_nothing():
    cluster = Simulation()
    old_notary = notary(cluster, 3)
    change(cluster, add=new_member(4), remove=3)
    cluster.corrupt(3)
    cluster.crash(2), cluster.crash(4)
    proposals = record(cluster, m.PrePrepare)
    call = cluster.submit("a")
    cluster.run_until(lambda: proposals)
    prepare = proposals[0][2].prepare
    for kind in (m.Prepare, m.Commit):
        vote = old_notary.sign(kind, 0, prepare.sequence, prepare.digest)
        inject(cluster, 3, [0, 1], vote)
    cluster.run_for(5)
    assert not call.done
    assert not cluster[0].driver.admits(new_member(3).public_key)


def test_slots_after_the_end_of_an_epoch_are_void_and_it_answers_no_reads():
    cluster = with_commits(batch_bytes=1)
    cluster.client(), cluster.run_for(0.1)
    cluster.approve(Change(add=new_member(4)), by=[0, 1])
    cluster.run_until_quiet()
    cluster.network.drop(m.Checkpoint)
    no_commits = cluster.network.drop(m.Commit)
    cluster.approve(Change(add=new_member(4)), by=[2])
    cluster.run_for(0.06)
    cluster.submit("a")
    cluster.run_for(0.06)
    cluster.network.lift(no_commits)
    cluster.run_until(lambda: parts(cluster[1]).executor.epoch == 1)
    answers = record(cluster, m.Answer)
    cluster.client("bob").query()
    cluster.run_for(1)
    end = cluster[1].sequence
    assert parts(cluster[1]).backlog.certificates[end + 1].epoch == 0
    assert (cluster[1].executed, answers) == ([], [])
    cluster.network.heal()
    cluster.run_until_quiet()
    assert cluster[1].store.decision(end + 1).certificate.epoch == 1
    assert logs(cluster, range(5)) == [["a"]] * 5


def test_a_member_that_slept_through_two_changes_rejoins():
    cluster = Simulation(nodes=5)
    cluster.crash(2)
    for id in (5, 6):
        cluster.approve(Change(add=new_member(id)), by=sorted(set(cluster.nodes) - {2}))
        commit(cluster, id)
        cluster.run_until_quiet()
    cluster.restart(2)
    cluster.run_until_quiet()
    assert (parts(cluster[2]).epochs.current.epoch, cluster[2].executed) == (2, [5, 6])


def test_client_keys_change_without_an_epoch_and_a_removed_one_cannot_be_replayed():
    cluster = Simulation()
    bundles = record(cluster, Bundle)
    dave = ("dave", cheap_signer("dave").public_key)
    change(cluster, add_client=dave)
    commit(cluster, "a", client="dave")
    old = next(bundle for sender, _, bundle in bundles if sender == "dave")
    change(cluster, remove_client="dave")
    assert not cluster[0].driver.admits(dave[1])
    change(cluster, add_client=dave)
    inject(cluster, 1, [0], m.Forward(old))
    cluster.run_for(1)
    assert (cluster.committee.epoch, cluster[0].executed) == (0, ["a"])


def test_slow_validation_holds_up_no_slot_and_trips_no_timer():
    cluster = Simulation(app=VettedJournal)
    cluster.scene.validation_s = 120
    slow = cluster.submit({"valid": True}, endorse=True)
    commit(cluster, "a")
    cluster.run_until(lambda: slow.done, within_s=121)
    assert (cluster[0].executed, views(cluster, range(4))) == (["a", {"valid": True}], [0] * 4)


def test_a_payload_runs_only_with_a_quorum_s_endorsement():
    cluster = Simulation(app=VettedJournal)
    calls = [cluster.submit({"valid": False}, endorse=True), cluster.submit({"valid": True})]
    cluster.run_until_quiet()
    assert [call.failure.cause for call in calls] == [m.Cause.NOT_ENDORSED] * 2
    assert cluster[0].executed == []


def test_an_endorsement_is_bound_to_its_client_and_its_request():
    cluster = Simulation(app=VettedJournal)
    bundles = record(cluster, Bundle)
    cluster.submit({"valid": True}, endorse=True)
    cluster.run_until_quiet()
    endorsed = bundles[0][2]
    replies = record(cluster, m.Reply)
    for label, request in [("bob", endorsed.body[1:]), ("alice.2", b"\x92\xa1t\x81\xa1v\xc2")]:
        thief = cluster.client(label)
        thief.mischief = "backups-only"
        thief.core.submit(thief.query(), request, endorsement=endorsed.endorsement)
    cluster.run_for(2)
    causes = {
        (to, reply.results.failures[0].cause) for _, to, reply in replies if reply.results.failures
    }
    assert causes == {("bob", m.Cause.NOT_ENDORSED), ("alice.2", m.Cause.NOT_ENDORSED)}
    assert len(cluster[0].executed) == 1


def test_a_stale_endorsement_is_refused_and_collected_again():
    cluster = Simulation(app=VettedJournal)
    held_back = cluster.network.drop(Bundle, senders={"alice"})
    replies = record(cluster, m.Reply)
    call = cluster.submit({"valid": True}, endorse=True)
    cluster.run_for(0.2)
    cluster.approve(Change(add=new_member(4)))
    cluster.run_until(lambda: 4 in cluster.nodes)
    cluster.network.lift(held_back)
    cluster.run_until_quiet()
    first = next(reply for _, to, reply in replies if to == "alice")
    assert first.results.failures[0].cause is m.Cause.STALE_ENDORSEMENT
    assert call.result == {"valid": True}
