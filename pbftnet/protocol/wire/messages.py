"""Everything that crosses the wire. docs/reference/formats.md specifies it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from pbftnet.errors import ApplicationError, NotEndorsed, PbftnetError, ProtocolError, Refused
from pbftnet.protocol.limits import (
    MAX_BATCH_BUNDLES,
    MAX_BUNDLE_BYTES,
    MAX_BUNDLE_REQUESTS,
    MAX_CHUNKS,
    MAX_CLIENTS,
    MAX_FETCH_SLOTS,
    MAX_NOTICE_BYTES,
    MAX_VALUE_BYTES,
    MAX_WINDOW,
    MIB,
)
from pbftnet.protocol.wire.bundles import Batch, Bundle, Macs, Mode, RequestCount, SessionId
from pbftnet.protocol.wire.certificates import Certificate, Kind, Vote
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Member, Members
from pbftnet.protocol.wire.encoding import (
    MAC_BYTES,
    Count,
    Digest,
    Name,
    PublicKey,
    Text,
    Wire,
    digest_of,
    encode,
    mac,
)
from pbftnet.protocol.wire.values import decode_value

REPLICA_PROTOCOL = "/pbftnet/replica/2.0.0"
CLIENT_PROTOCOL = "/pbftnet/client/2.0.0"
FORMER_REPLICA_PROTOCOL = "/pbftnet/replica/1.0.0"
MAX_NOTICES = 4096
"""In one message."""

Body = Annotated[bytes, Meta(max_length=MAX_BUNDLE_BYTES)]
BatchOfMacs = Annotated[bytes, Meta(max_length=MAC_BYTES * MAX_BATCH_BUNDLES)]
Vouchers = Annotated[tuple[tuple[Count, Macs], ...], Meta(max_length=MAX_MEMBERS)]
"""Members' ids, each with its MAC under the key that it shares with the session."""


# Ordering


class Prepare(Vote, tag=1):
    kind: ClassVar[Kind] = Kind.PREPARE


class Commit(Vote, tag=2):
    kind: ClassVar[Kind] = Kind.COMMIT


class PrePrepare(Wire, tag=7):
    """The primary's own prepare, with the batch that it names."""

    prepare: Prepare
    batch: Batch


class Proposal(Wire, tag=36):
    """A small batch, sent ahead of its pre-prepare so that the backups sync while the primary does.

    It is no vote. Should a crash make the primary forget it, that view is lost and nothing else.
    """

    epoch: Count
    view: Count
    sequence: Count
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
    successor: Members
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


class Suspect(Vote, tag=18):
    """Its signer would leave this view. It binds to nothing."""

    kind: ClassVar[Kind] = Kind.SUSPICION


class Suspected(Wire, tag=19):
    """A quorum's suspicion of a view, on which every replica leaves it."""

    certificate: Certificate


class Acceptance(Wire):
    """The last batch for which a replica sent a prepare in one slot."""

    sequence: Count
    view: Count
    digest: Digest


class ViewChange(Vote, tag=4):
    """Its sequence is that of the sender's stable checkpoint."""

    kind: ClassVar[Kind] = Kind.VIEW_CHANGE
    stable: StableCheckpoint | None
    prepared: Annotated[tuple[Certificate, ...], Meta(max_length=MAX_WINDOW)]
    accepted: Annotated[tuple[Acceptance, ...], Meta(max_length=MAX_WINDOW)] = ()


class NewView(Vote, tag=5):
    """Names no slots: every replica derives them from the view-changes itself."""

    kind: ClassVar[Kind] = Kind.NEW_VIEW
    view_changes: Annotated[tuple[ViewChange, ...], Meta(max_length=MAX_MEMBERS)]


def view_change_digest(
    stable: StableCheckpoint | None,
    prepared: tuple[Certificate, ...],
    accepted: tuple[Acceptance, ...] = (),
) -> bytes:
    return digest_of("view-change", stable, prepared, *accepted)


def new_view_digest(view_changes: tuple[ViewChange, ...]) -> bytes:
    return digest_of("new-view", [(each.signer, each.digest) for each in view_changes])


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
    wall_ms: Count = 0
    suspicion: Suspect | None = None
    """Of the receiver's view, if the sender suspects that view or has left it."""
    unproven: Count = 0
    """The first epoch of whose end the sender has no proof."""
    is_able: bool = True
    """It votes, has a state, and has the code to execute on it."""
    wants_snapshot: bool = False
    """It has given up its state, and needs a snapshot later than `executed`."""
    states: Annotated[tuple[tuple[Count, Digest], ...], Meta(max_length=2)] = ()
    """Sequence numbers, each with a digest of the application's state and the replies so far."""


# Catch-up


class Fetch(Wire, tag=12):
    after: Count
    needs_snapshot: bool


class Decisions(Wire, tag=13):
    decisions: Annotated[tuple[tuple[Certificate, Batch], ...], Meta(max_length=MAX_FETCH_SLOTS)]


class Manifest(Wire):
    sequence: Count
    size: Count
    chunks: Annotated[tuple[Digest, ...], Meta(max_length=MAX_CHUNKS)]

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
    data: Annotated[bytes, Meta(max_length=MIB)]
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
    is_direct: bool = False
    """The session wants no reply relayed by the primary."""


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
    detail: Text
    """The exception's type, or the reason for a refusal."""
    data: Annotated[bytes, Meta(max_length=MAX_VALUE_BYTES)] = b"\xc0"


def error_of(failure: Failure) -> PbftnetError:
    if failure.cause is Cause.RAISED:
        return ApplicationError(failure.detail, decode_value(failure.data))
    lacks_endorsement = failure.cause in (Cause.NOT_ENDORSED, Cause.STALE_ENDORSEMENT)
    return (NotEndorsed if lacks_endorsement else Refused)(failure.detail)


class Results(Wire):
    count: Annotated[int, Meta(ge=0, le=MAX_BUNDLE_REQUESTS)]
    body: Annotated[bytes, Meta(max_length=2 * MAX_BUNDLE_BYTES)]
    """A list of `count` values, with None where `failures` has an entry."""
    failures: Annotated[dict[Count, Failure], Meta(max_length=MAX_BUNDLE_REQUESTS)]


def all_failed(count: int, failure: Failure) -> Results:
    return Results(count, encode([None] * count), dict.fromkeys(range(count), failure))


class Reply(Wire, tag=23):
    first: Count
    results: Results
    full: bool
    """The session runs nothing more until this is acknowledged. The results may be short."""


class VouchedReply(Wire, tag=31):
    """The primary's reply, with backups' MACs of it."""

    reply: Reply
    vouchers: Vouchers


class ReplyMacs(Wire, tag=30):
    """From a backup to the primary: a MAC for each reply of a batch, or zeros."""

    sequence: Count
    macs: BatchOfMacs


def reply_voucher(key: bytes, reply: Reply) -> bytes:
    return mac(key, encode(("reply", reply)))


class Query(Wire, tag=24):
    id: Count
    """Nobody else can foresee it, so no voucher for it is older than the call."""
    count: RequestCount
    body: Body
    is_relayed: bool = False
    """Only the receiver has been asked, and is to collect the others' vouchers."""


class Answer(Wire, tag=25):
    id: Count
    epoch: Count
    results: Results
    is_crowded: bool = False
    """So many queries come that relaying them would be cheaper."""
    vouchers: Vouchers = ()


class RelayedQueries(Wire, tag=34):
    number: Count
    queries: Annotated[
        tuple[tuple[PublicKey, SessionId, Query], ...], Meta(max_length=MAX_BATCH_BUNDLES)
    ]


class AnswerMacs(Wire, tag=35):
    """A MAC for the answer to each of the relayed queries, or zeros."""

    number: Count
    macs: BatchOfMacs


def answer_voucher(key: bytes, query: Query, epoch: int, results: Results) -> bytes:
    return mac(key, encode(("answer", query, epoch, results)))


class Watch(Wire, tag=32):
    """Asks for the notices past a cursor, or from now on. Without credit, it ends the watch."""

    id: Count
    after: Count | None
    credit_bytes: Count


class Notices(Wire, tag=33):
    """Every notice for this client with a cursor past `after`, up to `upto`."""

    id: Count
    after: Count
    upto: Count
    cursors: Annotated[list[Count], Meta(max_length=MAX_NOTICES)]
    values: Annotated[
        list[Annotated[bytes, Meta(max_length=MAX_NOTICE_BYTES)]], Meta(max_length=MAX_NOTICES)
    ]
    is_compacted: bool = False
    """The sender's log does not reach back to `after`."""

    @property
    def size(self) -> int:
        """What it takes of the credit."""
        return sum(map(len, self.values)) + 64 * len(self.values)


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


_A_FEW = Meta(max_length=1024)


class Report(Wire, tag=29):
    """One node's own account of itself."""

    id: Count
    epoch: Count
    view: Count
    primary: Count
    role: Name
    """primary, backup, changing view, follower (it lost its data folder), observer or retired."""
    executed: Count
    requests: Count
    stable: Count
    history: Digest
    connected: Annotated[tuple[Count, ...], Meta(max_length=2 * MAX_MEMBERS)]
    clients: Annotated[dict[Name, PublicKey], Meta(max_length=MAX_CLIENTS)]
    evidence: Annotated[tuple[EquivocationProof, ...], _A_FEW]
    counters: Annotated[dict[Name, Count], _A_FEW]
    problems: Annotated[tuple[Text, ...], _A_FEW] = ()
    """Why this node, or the committee as it sees it, cannot do its work."""
    library: Name = ""
    application: Name = ""
    version: Count = 0
    """The application's version that the committee has agreed on; 0 before its first batch."""
    code_versions: tuple[Count, Count] = (1, 1)
    """The oldest and the newest that this node's code has."""
    has_state: bool = True
    observers: Annotated[tuple[tuple[Member, Count | None], ...], _A_FEW] = ()
    """Each with the last sequence number that it executed, if it is connected."""
    gauges: Annotated[dict[Name, Count], _A_FEW] = msgspec.field(default_factory=dict)
    view_changes: Annotated[tuple[tuple[Count, Count, Text], ...], _A_FEW] = ()
    """The last few since this node started: epoch, view and reason."""
    is_serving: bool = True
    """Whether it executes requests and answers them. If not, `problems` says why."""


PeerMessage = (
    Prepare
    | Commit
    | PrePrepare
    | Proposal
    | Forward
    | EquivocationProof
    | Checkpoint
    | StableCheckpoint
    | Suspected
    | ViewChange
    | NewView
    | Status
    | ReplyMacs
    | RelayedQueries
    | AnswerMacs
    | Fetch
    | Decisions
    | CertifiedSnapshot
    | FetchChunk
    | Chunk
    | Hello
)
Call = Bundle | Query | Endorse | Watch | Fetch | FetchChunk
FromClient = Open | AskReport | Call
ToClient = (
    Position
    | StableCheckpoint
    | Reply
    | VouchedReply
    | Answer
    | Notices
    | Endorsement
    | Declined
    | Report
    | Decisions
    | CertifiedSnapshot
    | Chunk
)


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
