"""Everything that crosses the wire. docs/formats.md specifies it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import MAX_BUNDLE_BYTES, MAX_BUNDLE_REQUESTS
from pbftnet.protocol.wire.bundles import Batch, Bundle, Mode, RequestCount, SessionId
from pbftnet.protocol.wire.certificates import Certificate, Kind, Vote
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Member
from pbftnet.protocol.wire.encoding import Count, Digest, Name, PublicKey, Wire, digest_of, encode

REPLICA_PROTOCOL = "/pbftnet/replica/1.0.0"
CLIENT_PROTOCOL = "/pbftnet/client/1.0.0"

Body = Annotated[bytes, Meta(max_length=MAX_BUNDLE_BYTES)]


# Ordering


class Prepare(Vote, tag=1):
    kind: ClassVar[Kind] = Kind.PREPARE


class Commit(Vote, tag=2):
    kind: ClassVar[Kind] = Kind.COMMIT


class PrePrepare(Wire, tag=7):
    """The primary's own prepare, with the batch that it names."""

    prepare: Prepare
    batch: Batch


class Forward(Wire, tag=8):
    bundle: Bundle


class EquivocationProof(Wire, tag=9):
    """Two conflicting votes of one signer; or one, shown to a peer that may hold the other."""

    votes: Annotated[tuple[Prepare | Commit, ...], Meta(min_length=1, max_length=2)]


# Checkpoints


class CheckpointState(Wire):
    history: Digest
    """A running digest of every batch and reply."""
    snapshot_sequence: Count
    snapshot_digest: Annotated[bytes, Meta(max_length=32)]
    successor: Annotated[tuple[Member, ...], Meta(max_length=MAX_MEMBERS)]
    """The next epoch's members, where this checkpoint ends an epoch."""

    @property
    def digest(self) -> bytes:
        return digest_of("checkpoint", self)


class Checkpoint(Vote, tag=3):
    kind: ClassVar[Kind] = Kind.CHECKPOINT
    state: CheckpointState


class StableCheckpoint(Wire, tag=10):
    certificate: Certificate
    state: CheckpointState

    @property
    def sequence(self) -> int:
        return self.certificate.sequence


# View change


class ViewChange(Vote, tag=4):
    """Its sequence is that of the sender's stable checkpoint."""

    kind: ClassVar[Kind] = Kind.VIEW_CHANGE
    stable: StableCheckpoint | None
    prepared: tuple[Certificate, ...]


class NewView(Vote, tag=5):
    """Names no slots: every replica derives them from the view-changes itself."""

    kind: ClassVar[Kind] = Kind.NEW_VIEW
    view_changes: tuple[ViewChange, ...]


class Status(Wire, tag=11):
    """A heartbeat that binds its sender to nothing. Peers resend what it shows to be missing."""

    epoch: Count
    view: Count
    active: bool
    suspects: bool
    decided: Count
    executed: Count
    stable: Count
    sent_us: Count
    echo_us: Count
    """The receiver's last `sent_us`, plus the time for which it was held here; or 0."""


# Catch-up


class Fetch(Wire, tag=12):
    after: Count
    needs_snapshot: bool


class Decisions(Wire, tag=13):
    decisions: tuple[tuple[Certificate, Batch], ...]


class Manifest(Wire):
    sequence: Count
    size: Count
    chunks: tuple[Digest, ...]

    @property
    def digest(self) -> bytes:
        return digest_of("snapshot", self)


class CertifiedSnapshot(Wire, tag=14):
    stable: StableCheckpoint
    manifest: Manifest


class FetchChunk(Wire, tag=15):
    sequence: Count
    index: Count


class Chunk(Wire, tag=16):
    sequence: Count
    index: Count
    data: bytes
    """Empty if the sender does not hold that snapshot."""


class Hello(Wire, tag=17):
    """The first message on a stream between nodes, by which they tell a mistaken set-up."""

    committee: Digest
    origin_epoch: Count
    origin_digest: Digest
    application: Name


# Between clients and replicas


class Open(Wire, tag=21):
    """A client's first message on a stream. It repeats it to be told of the present again."""

    committee: Digest
    epoch: Count
    session: SessionId
    tag_key: Digest
    """Known to this session and this member alone."""


class Position(Wire, tag=22):
    epoch: Count
    view: Count
    executed: Count


class Cause(IntEnum):
    RAISED = 0
    REFUSED = 1
    NOT_ENDORSED = 2
    STALE_ENDORSEMENT = 3
    SESSION_EXPIRED = 4


class Failure(Wire):
    cause: Cause
    detail: str
    """The exception's type, or the reason for a refusal."""
    data: bytes = b"\xc0"


class Results(Wire):
    count: Annotated[int, Meta(ge=0, le=MAX_BUNDLE_REQUESTS)]
    body: bytes
    """A list of `count` values, with None where `failures` has an entry."""
    failures: dict[Count, Failure]


def all_failed(count: int, failure: Failure) -> Results:
    return Results(count, encode([None] * count), dict.fromkeys(range(count), failure))


class Reply(Wire, tag=23):
    first: Count
    results: Results
    full: bool
    """The session runs nothing more until this is acknowledged. The results may be short."""


class Query(Wire, tag=24):
    id: Count
    count: RequestCount
    body: Body


class Answer(Wire, tag=25):
    id: Count
    epoch: Count
    results: Results


class Endorse(Wire, tag=26):
    mode: Mode
    body: Body


class Endorsement(Vote, tag=6):
    kind: ClassVar[Kind] = Kind.ENDORSEMENT


class Declined(Wire, tag=27):
    epoch: Count
    digest: Digest


class AskReport(Wire, tag=28):
    pass


class Report(Wire, tag=29):
    """One node's own account of itself."""

    id: Count
    epoch: Count
    view: Count
    primary: Count
    role: Name
    """primary, backup, changing view, follower (it lost its data folder) or retired."""
    executed: Count
    requests: Count
    stable: Count
    history: Digest
    connected: tuple[Count, ...]
    clients: dict[Name, PublicKey]
    evidence: tuple[EquivocationProof, ...]
    counters: dict[str, Count]
    problems: tuple[str, ...] = ()


PeerMessage = (
    Prepare
    | Commit
    | PrePrepare
    | Forward
    | EquivocationProof
    | Checkpoint
    | StableCheckpoint
    | ViewChange
    | NewView
    | Status
    | Fetch
    | Decisions
    | CertifiedSnapshot
    | FetchChunk
    | Chunk
    | Hello
)
FromClient = Open | Bundle | Query | Endorse | AskReport
ToClient = Position | StableCheckpoint | Reply | Answer | Endorsement | Declined | Report


def decoder(kind: Any) -> Callable[[bytes], Any]:
    decode = msgspec.msgpack.Decoder(kind).decode

    def checked(data: bytes) -> Any:
        try:
            return decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ProtocolError(f"malformed message: {error}") from None

    return checked


decode_peer_message: Callable[[bytes], PeerMessage] = decoder(PeerMessage)
decode_from_client: Callable[[bytes], FromClient] = decoder(FromClient)
decode_to_client: Callable[[bytes], ToClient] = decoder(ToClient)
