"""Every field of every message has a bound, and an honest message fits the transport."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import replace

from pbftnet.errors import ProtocolError
from pbftnet.protocol import limits
from pbftnet.protocol.consensus.catch_up import serve
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch, Bundle, Mode
from pbftnet.protocol.wire.certificates import Certificate, Kind
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Member, quorum_size
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.records import Decided
from pbftnet.simulation import Simulation
from tests.protocol.stories import commit, parts

LIMITS, MOST = limits.Limits(), 2**60
DIGEST, SIGNATURE = bytes(32), bytes(64)


def unbounded(kind, path):
    if isinstance(kind, inspect.Metadata):
        yield from unbounded(kind.type, path)
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from unbounded(field.type, f"{kind.cls.__name__}.{field.name}")
    elif getattr(kind, "max_length", 0) is None or getattr(kind, "le", 0) is None:
        yield path
    for name in ("types", "item_types", "item_type", "key_type", "value_type"):
        inner = getattr(kind, name, ())
        for each in inner if isinstance(inner, tuple) else [inner]:
            yield from unbounded(each, path)


def test_every_field_of_every_message_has_a_bound():
    kinds = inspect.multi_type_info([m.PeerMessage, m.FromClient, m.ToClient])
    assert [path for kind in kinds for path in unbounded(kind, "")] == []
    assert list(unbounded(inspect.type_info(list[int]), "list")) == ["list", "list"]


def certificate(signers):
    return Certificate(Kind.COMMIT, MOST, MOST, MOST, DIGEST, ((MOST, SIGNATURE),) * signers)


def padded_bundle(size):
    tags = bytes(16 * MAX_MEMBERS)
    return Bundle(
        DIGEST, bytes(16), MOST, 1, MOST, MOST, Mode.EXECUTE, {}, None, bytes(size), tags=tags
    )


def fullest_batch(small_size, last_size):
    count = min(limits.MAX_BATCH_BUNDLES - 1, LIMITS.batch_bytes // (160 + small_size))
    return Batch(MOST, (padded_bundle(small_size),) * count + (padded_bundle(last_size),), MOST)


class Log:
    snapshot = None

    def __init__(self, batches):
        self.batches = batches

    def has_decision(self, sequence):
        return True

    def decision(self, sequence):
        return Decided(certificate(MAX_MEMBERS), 0, 0, ())

    def batch(self, sequence, digest):
        return self.batches[sequence % len(self.batches)]


LARGEST = limits.MAX_BUNDLE_BYTES - 160
batches = st.builds(fullest_batch, st.sampled_from([0, 100, 10_000]), st.sampled_from([0, LARGEST]))


@settings(max_examples=15, deadline=None)
@given(st.lists(batches, min_size=1, max_size=3))
def test_proposals_and_answers_to_a_fetch_fit_the_transport(batches):
    log, prepare = Log(batches), m.Prepare(MOST, MOST, MOST, DIGEST, MOST, SIGNATURE)
    for message in (serve(m.Fetch(0, False), log, log, LIMITS), m.PrePrepare(prepare, batches[0])):
        assert len(data := encode(message)) <= limits.MAX_MESSAGE_BYTES
        assert type(m.decode_peer_message(data)) is type(message)


def test_the_largest_of_the_other_messages_fit_the_transport():
    quorum, head = quorum_size(MAX_MEMBERS), (MOST, MOST, MOST, DIGEST, MOST, SIGNATURE)
    members = (Member(MOST, DIGEST, "\U0001f600" * 256, "\U0001f600" * 256),) * MAX_MEMBERS
    stable = m.StableCheckpoint(
        certificate(quorum), m.CheckpointState(DIGEST, MOST, DIGEST, members)
    )
    prepared, accepted = (certificate(quorum),), (m.Acceptance(MOST, MOST, DIGEST),)
    view_change = m.ViewChange(*head, stable, prepared * LIMITS.window, accepted * LIMITS.window)
    failure = m.Failure(m.Cause.REFUSED, "x" * 1024)
    body = bytes(LIMITS.session_reply_bytes + limits.MAX_VALUE_BYTES)
    results = m.Results(4096, body, dict.fromkeys(range(4096), failure))
    notices = [bytes(64)] * (m.MAX_NOTICES - 1) + [bytes(limits.MAX_NOTICE_BYTES)]
    for decode, message in [
        (m.decode_peer_message, m.NewView(*head, (view_change,) * quorum)),
        (
            m.decode_peer_message,
            m.CertifiedSnapshot(stable, m.Manifest(0, 0, (DIGEST,) * limits.MAX_CHUNKS)),
        ),
        (
            m.decode_to_client,
            m.VouchedReply(m.Reply(MOST, results, True), ((MOST, bytes(16)),) * 63),
        ),
        (m.decode_to_client, m.Notices(MOST, MOST, MOST, [MOST] * len(notices), notices)),
    ]:
        assert len(data := encode(message)) <= limits.MAX_MESSAGE_BYTES
        assert decode(data) == message


def test_a_newcomer_s_anchor_cannot_be_padded():
    stable = m.StableCheckpoint(certificate(MAX_MEMBERS + 1), m.CheckpointState(DIGEST, 0, b"", ()))
    with pytest.raises(ProtocolError):
        m.decode_peer_message(encode(m.CertifiedSnapshot(stable, m.Manifest(0, 0, ()))))


def test_padded_tags_do_not_block_catch_up():
    cluster = Simulation(fetch_bytes=3000, snapshot_after_bytes=10**9, bundle_requests=1)
    cluster.crash(3)
    cluster.client("carol").mischief = "padded"
    commit(cluster, *range(40), client="carol")
    cluster.restart(3)
    cluster.run_until_quiet()
    assert cluster[3].executed == list(range(40))


def test_a_backup_refuses_a_batch_of_more_requests_than_a_primary_may_take():
    cluster = Simulation()
    bundle = replace(padded_bundle(1), count=limits.MAX_BUNDLE_REQUESTS)
    with pytest.raises(ProtocolError, match="more than a batch"):
        parts(cluster[1]).mempool.vouches_for(Batch(0, (bundle,) * 3, 1), 1)
