"""Faults of counting and authentication that other BFT systems shipped."""

import subprocess
import sys
from random import Random

import pytest
from msgspec.structs import astuple, replace

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary
from pbftnet.protocol.wire.committee import quorum_size, tolerated_faults
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import Equivocate, LieToClients
from tests.protocol.stories import (
    Scripted,
    commit,
    has_prepared,
    inject,
    logs,
    notary,
    record,
    refusals,
    slot,
    with_commits,
)


def test_01_any_two_quorums_share_an_honest_member():
    for n in range(1, 101):
        f, q = tolerated_faults(n), quorum_size(n)
        assert 2 * q - n >= f + 1
        assert q <= n - f


def test_01_neither_half_of_six_commits_until_the_split_heals():
    cluster = Simulation(nodes=6)
    cluster.network.split({0, 1, 2, "alice"}, {3, 4, 5, "bob"})
    cluster.client("alice").submit("a")
    cluster.client("bob").submit("b")
    cluster.run_for(20)
    assert logs(cluster, range(6)) == [[]] * 6
    cluster.network.heal()
    cluster.run_until_quiet()
    assert sorted(cluster[0].executed) == ["a", "b"]


def test_01_an_equivocating_primary_cannot_split_five():
    cluster = Simulation(nodes=5)
    cluster.corrupt(0, Equivocate(Random(0)))
    cluster.network.split({1, 3}, {2, 4})
    cluster.submit("a")
    cluster.run_for(5)
    assert logs(cluster, range(1, 5)) == [[]] * 4
    cluster.network.heal()
    cluster.run_until_quiet()
    assert logs(cluster, range(1, 5)) == [["a"]] * 4


def one_signer_counts_once():
    """Returns what it saw, since `python -O` drops assertions."""
    cluster = Simulation()
    cluster.corrupt(3, Scripted(lambda me, to, message: [message] * 3))
    rules = cluster.network.isolate(1) + cluster.network.isolate(2)
    cluster.submit("a")
    cluster.run_for(0.5)
    prepared_early = has_prepared(cluster, 0, 1)
    vote = slot(cluster, 0, 1).prepares.votes[3]
    thrice = Certificate(Kind.PREPARE, 0, 0, 1, vote.digest, ((3, vote.signature),) * 3)
    cluster.network.lift(*rules)
    cluster.run_until_quiet()
    return prepared_early, notary(cluster, 0).is_valid(thrice, Kind.PREPARE), cluster[0].executed


def test_02_one_signer_counts_once():
    assert one_signer_counts_once() == (False, False, ["a"])


def test_02_one_signer_counts_once_without_assertions(pytestconfig):
    code = f"from {__name__} import *; print(one_signer_counts_once())"
    output = subprocess.check_output([sys.executable, "-O", "-c", code], cwd=pytestconfig.rootpath)
    assert output.decode().strip() == "(False, False, ['a'])"


def test_03_votes_count_only_towards_the_batch_that_they_name():
    def shift_the_first(me, to, message):
        if isinstance(message, m.PrePrepare) and to == 3 and message.prepare.sequence == 1:
            return [m.PrePrepare(me.signed(message.prepare, sequence=2), message.batch)]
        return [message]

    cluster = Simulation()
    cluster.corrupt(0, Scripted(shift_the_first))
    commit(cluster, "a", "b")
    cluster.run_until_quiet()
    assert logs(cluster, (1, 2, 3)) == [["a", "b"]] * 3


def test_04_a_signature_is_refused_outside_its_context():
    cluster = with_commits()
    commit(cluster, "a")
    judge, held = notary(cluster, 1), slot(cluster, 1, 1)
    prepare, certificate = held.prepares.votes[2], held.prepared
    assert judge.is_authentic(prepare)
    assert not judge.is_authentic(m.Commit(*astuple(prepare)))
    for field in ("epoch", "view", "sequence", "signer"):
        assert not judge.is_authentic(replace(prepare, **{field: getattr(prepare, field) + 1}))
    elsewhere = Notary(replace(cluster.committee, id=b"x" * 32), cluster[1].signer)
    assert not elsewhere.is_authentic(prepare)

    assert judge.is_valid(certificate, Kind.PREPARE)
    assert not judge.is_valid(certificate, Kind.COMMIT)
    assert not judge.is_valid(replace(certificate, kind=Kind.COMMIT), Kind.COMMIT)
    signer = certificate.signatures[0][0]
    of_next_view = notary(cluster, signer).sign(m.Prepare, 1, 1, prepare.digest)
    mixed = ((signer, of_next_view.signature), *certificate.signatures[1:])
    assert not judge.is_valid(replace(certificate, signatures=mixed), Kind.PREPARE)


def test_04_view_changes_of_an_old_view_open_no_new_one():
    cluster = Simulation()
    new_views = record(cluster, m.NewView)
    cluster.run_for(0.1)
    cluster.crash(0)
    commit(cluster, "a")
    cluster.corrupt(2)
    reused = cluster[2].insider.signed(new_views[0][2], view=2)
    inject(cluster, 2, [3], reused)
    assert (cluster[3].view, refusals(cluster, 3)) == (1, 1)


@pytest.mark.parametrize("call", ["submit", "query"])
def test_05_one_replica_cannot_forge_a_quorum_of_replies(call):
    cluster = Simulation()
    cluster.corrupt(3, LieToClients(Random(0)))
    commit(cluster, "a")
    honest_replies = cluster.network.drop(m.Reply, m.Answer, senders={0, 1, 2})
    made = getattr(cluster.client(), call)("b")
    cluster.run_for(3)
    assert not made.done
    cluster.network.lift(honest_replies)
    cluster.run_until_quiet()
    assert made.result == ("b" if call == "submit" else 1)
