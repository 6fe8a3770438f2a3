"""What a batch does to the replicated state: keys, ticks, notices, failures and the stack."""

import sqlite3
from decimal import Decimal
from itertools import count

import msgspec
import pytest

from pbftnet.errors import LocalFailure
from pbftnet.protocol.execution.changes import Change, Consent
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Batch, Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary, VoteSet
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Endorsement
from pbftnet.protocol.wire.records import Origin
from pbftnet.protocol.wire.values import decode_value, new_encoder
from pbftnet.simulation import Simulation
from pbftnet.simulation.cluster import new_member
from pbftnet.simulation.workloads import Journal, LastingJournal
from pbftnet.simulation.world import cheap_signer
from tests.protocol.banks import Bank, TwoVersions
from tests.protocol.stories import commit


class Lone:
    """The executor of a committee of one, given batches by hand."""

    def __init__(self, app, **limits):
        self.committee = Committee(bytes(32), (new_member(0),))
        origin = Origin(self.committee, {"alice": key_of("alice")})
        self.executor = Executor(app, origin, cheap_signer("node-0"), Limits(**limits), print)
        self.app, self.now_s, self._sessions = app, 1000, count()

    def bundle(self, request, by="alice", key=None, mode=Mode.EXECUTE):
        body, endorsement = new_encoder()([request]), None
        if mode is Mode.APPROVE:
            notary, votes = Notary(self.committee, cheap_signer(by)), VoteSet()
            vote = notary.sign(Endorsement, 0, 0, endorsed_digest(key_of(by), mode, body))
            votes.add(vote)
            endorsement = votes.certify(notary, vote)
        session, after = next(self._sessions).to_bytes(16), self.executor.system.sequence
        keys = {0: key} if key else {}
        return Bundle(key_of(by), session, 0, 1, 0, after, mode, keys, endorsement, body)

    def approval(self, **change):
        consent = msgspec.to_builtins(Consent(0, Change(**change), b""), builtin_types=[bytes])
        return self.bundle(consent, "node-0", mode=Mode.APPROVE)

    def run(self, *bundles, version=1):
        """The outcome of the last: its reply, or the text of its failure."""
        batch, sequence = Batch(1000 * self.now_s, bundles, version), self.executor.system.sequence
        certificate = Certificate(Kind.COMMIT, 0, 0, sequence + 1, batch.digest, ())
        results = self.executor.execute(certificate, batch).replies[-1][1].results
        return results.failures[0].detail if results.failures else decode_value(results.body)[0]

    def submit(self, request, **options):
        return self.run(self.bundle(request, **options))


def key_of(name):
    return cheap_signer(name).public_key


# Idempotency keys


def test_a_repeat_under_a_client_s_new_key_does_not_run():
    lone = Lone(Bank())
    lone.submit(5, key="rent")
    lone.run(lone.approval(remove_client="alice", add_client=("alice", key_of("second"))))
    lone.submit(5, by="second", key="rent")
    lone.run(lone.approval(remove_client="alice"))
    lone.run(lone.approval(add_client=("alice", key_of("third"))))
    lone.submit(5, by="third", key="rent")
    assert lone.app.balance == 5


def test_a_key_that_returns_under_another_name_shares_no_idempotency_keys_with_its_first():
    lone = Lone(Bank())
    lone.submit(5, key="rent")
    lone.run(lone.approval(remove_client="alice"))
    lone.run(lone.approval(add_client=("bob", key_of("alice"))))
    lone.submit(5, key="rent")
    assert lone.app.balance == 10
    lone.run(lone.approval(add_client=("alice", key_of("second"))))
    lone.submit(5, key="rent")
    lone.submit(5, by="second", key="rent")
    assert lone.app.balance == 10


def test_young_idempotency_keys_are_kept_and_new_ones_held_back():
    lone = Lone(Bank(), idempotency_keys=2, young_keys=4)
    assert [lone.submit(1, key=key) for key in "abcd"] == [None] * 4
    lone.now_s += 299
    assert "too young to forget" in lone.submit(1, key="e")
    lone.submit(1, key="a")
    assert lone.app.balance == 4
    lone.now_s += 2
    lone.submit(1, key="e")
    lone.submit(1, key="d")
    assert lone.app.balance == 5


def test_long_idempotency_keys_count_against_a_client_s_room():
    lone = Lone(Bank(), young_key_bytes=1000)
    outcomes = [lone.submit(1, key=f"{number:0250}") for number in range(5)]
    assert outcomes[:4] == [None] * 4 and "too young to forget" in outcomes[4]


# The same outcome everywhere


def test_an_ordered_query_after_an_upgrade_in_its_batch_has_the_batch_s_version():
    class Telling(TwoVersions):
        def query(self, request, context):
            return context.version

    lone = Lone(Telling())
    assert lone.run(lone.approval(version=2), lone.bundle(None, mode=Mode.QUERY)) == 1
    assert lone.submit(None, mode=Mode.QUERY) == 2


def test_how_deep_an_application_can_recurse_does_not_depend_on_its_caller():
    class Deep(Bank):
        def execute(self, request, context):
            try:
                return self.execute(request + 1, context)
            except RecursionError:
                return request

    def from_depth(depth):
        return from_depth(depth - 1) if depth else Lone(Deep()).submit(0)

    assert from_depth(0) == from_depth(300) > 900


@pytest.mark.parametrize(("version", "quoted"), [(0, '"it\'s\\x07"'), (1, "'it's\x07'")])
def test_a_name_is_quoted_as_format_1_did_only_in_its_batches(version, quoted):
    lone = Lone(Bank())
    refusal = lone.run(lone.approval(remove_client="it's\x07"), version=version)
    assert refusal == f"there is no client named {quoted}"


def raising(error):
    class Raising(Bank):
        def execute(self, request, context):
            raise error

    return Lone(Raising())


@pytest.mark.parametrize(
    "error",
    [MemoryError(), OSError(28, "full"), sqlite3.OperationalError("locked"), LocalFailure("down")],
)
def test_a_local_failure_is_no_outcome_except_in_a_batch_of_format_1(error):
    with pytest.raises(LocalFailure, match="stopped instead of replying"):
        raising(error).submit(1)
    lone = raising(error)
    assert lone.run(lone.bundle(1), version=0) == type(error).__name__


@pytest.mark.parametrize("error", [KeyError("x"), PermissionError("not yours")])
def test_the_application_s_own_exceptions_are_outcomes(error):
    assert raising(error).submit(1) == type(error).__name__


def test_a_decimal_in_the_state_survives_a_snapshot_and_a_restart():
    cluster = Simulation(snapshot_after_bytes=1)
    commit(cluster, *[Decimal("1.10")] * 5)
    cluster.run_until_quiet()
    cluster.crash(1)
    cluster.restart(1)
    cluster.run_until_quiet()
    assert cluster[1].store.snapshot and list(map(str, cluster[1].executed)) == ["1.10"] * 5


# Notices and ticks


def test_an_audience_that_cannot_be_encoded_fails_its_request_and_not_the_node():
    class Careless(Bank):
        def execute(self, request, context):
            context.emit("first")
            context.emit("second", to="\ud800")

    lone = Lone(Careless())
    assert lone.submit(1) == "UnicodeEncodeError" and lone.executor.system.last_cursor == 0


def test_a_tick_s_notices_stand_whatever_it_returns():
    class Ticking(Bank):
        def next_tick(self):
            return None if self.balance else 0

        def tick(self, context):
            self.balance = 1
            context.emit("tick")
            return set()

    lone = Lone(Ticking())
    lone.submit(0)
    assert lone.executor.system.last_cursor == 1


@pytest.mark.parametrize("trouble", ["none", "primary killed", "all stopped", "all killed"])
def test_a_tick_runs_once_on_an_idle_committee(trouble):
    cluster = Simulation(app=LastingJournal)
    watching = cluster.client("bob").watch()
    commit(cluster, "later")
    due_at = cluster.world.now + 0.3
    if trouble == "primary killed":
        cluster.crash(0)
    elif trouble != "none":
        for id in cluster.nodes:
            cluster.stop(id) if trouble == "all stopped" else cluster.crash(id)
        for id in cluster.nodes:
            cluster.restart(id)
    cluster.run_until(lambda: len(watching.received) == 2)
    assert due_at - 0.05 < cluster.world.now < due_at + 0.5
    cluster.run_for(1)
    executed = cluster[1].sequence
    cluster.run_for(3)
    assert [value for _, value in watching.received] == [1, "tick"]
    assert cluster[1].sequence == executed


def test_a_watch_has_no_gap_where_nodes_resumed_from_saved_states():
    cluster = Simulation(app=Journal, snapshot_after_bytes=10**9)
    commit(cluster, "a", "b")
    for id in cluster.nodes:
        cluster.stop(id)
        cluster.restart(id)
    commit(cluster, "c", "d")
    watching = cluster.client("bob").watch(since=1)
    cluster.run_until_quiet()
    assert watching.received == [(2, 2), (4, 4)]
