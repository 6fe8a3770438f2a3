"""What a replica keeps on disk, and what it asks of whoever keeps it."""

from typing import Protocol

from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Count, Digest, PublicKey, Wire, digest_of
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    CheckpointState,
    EquivocationProof,
    Manifest,
    NewView,
    Results,
    StableCheckpoint,
    Suspected,
    ViewChange,
)


class Origin(Wire, tag=40):
    """The committee file as this node first saw it, or a later export that it took on trust."""

    committee: Committee
    clients: dict[str, PublicKey]

    @property
    def digest(self) -> bytes:
        """What nodes that start in the same epoch must agree on. Later clients come by transfer."""
        committee = self.committee
        members = [(member.id, member.public_key) for member in committee.members]
        clients = sorted(self.clients.items()) if committee.epoch == 0 else []
        return digest_of("origin", committee.id, members, clients)


class StoredBatch(Wire, tag=41):
    sequence: Count
    digest: Digest
    batch: Batch


class Accepted(Wire, tag=42):
    """This replica sent a prepare, or as primary a pre-prepare."""

    epoch: Count
    view: Count
    sequence: Count
    digest: Digest


class Prepared(Wire, tag=43):
    """This replica sent a commit."""

    certificate: Certificate


class Emitted(Wire):
    """The notices of one batch, each an encoded value."""

    values: list[bytes]
    audiences: dict[Count, list[str]]
    """By position, for those that not every client may see."""


class Decided(Wire, tag=44):
    """This replica executed a batch."""

    certificate: Certificate
    timestamp_ms: Count
    last_index: Count
    ran: tuple[tuple[str, Count | tuple[Count, ...]], ...]
    """For each bundle, its client and the positions that reached `execute`; n means the first n."""
    history: bytes = b""
    """The running digest after it. Format 1 has neither this nor what follows."""
    results: tuple[Results | None, ...] = ()
    """For each bundle of which something ran."""
    last_cursor: Count = 0
    """The number of notices so far."""
    emitted: Emitted | None = None


class StateDigest(Wire, tag=45):
    """Of the application's state after a batch. An empty one withdraws an earlier one."""

    sequence: Count
    index: Count
    digest: bytes


class OwnCheckpoint(Wire):
    epoch: Count
    sequence: Count
    state: CheckpointState


class SavedState(Wire, tag=46):
    """A snapshot of this replica's own, which nobody certifies, and what replay would have built.

    One without a manifest withdraws the one before.
    """

    manifest: Manifest | None
    latest: Manifest | None = None
    """The last snapshot that all replicas took."""
    log_bytes: Count = 0
    checkpoints: tuple[OwnCheckpoint, ...] = ()


NO_INITIAL_STATE = SavedState(Manifest(0, 0, ()))
"""Withdraws the state that was saved before the first batch."""


class Doubt(Wire, tag=47):
    """Whether this replica has been found to differ, and has not agreed with the others since."""

    is_open: bool
    void_after: Count | None = None
    """Where a quorum last agreed. If open, what it saved and logged of later states is void."""


LogRecord = (
    Origin
    | StoredBatch
    | Accepted
    | Prepared
    | Decided
    | StateDigest
    | SavedState
    | Doubt
    | Suspected
    | ViewChange
    | NewView
    | StableCheckpoint
    | CertifiedSnapshot
    | EquivocationProof
)


class Archive(Protocol):
    """Records count as kept only once `synced` has reached the `appended` that followed them."""

    appended: int
    synced: int
    snapshot: CertifiedSnapshot | None
    initial_state: Manifest | None
    """What the application held before the first request."""
    saved_state: SavedState
    """The last one after that."""

    def recover(self) -> list[LogRecord]:
        """What was kept before this start, less batches and decisions, in order."""

    def append(self, record: LogRecord) -> None: ...

    def write_through(self) -> bool:
        """Let what was appended outlive this process. False if only the next sync can."""

    def has_batch(self, sequence: int, digest: bytes) -> bool: ...

    def batch(self, sequence: int, digest: bytes) -> Batch | None: ...

    def has_decision(self, sequence: int) -> bool: ...

    def decision(self, sequence: int) -> Decided | None: ...

    def unbroken_since(self, sequence: int) -> int:
        """The first of the decisions that lead up to this one without a gap."""

    def begin_snapshot(self, sequence: int) -> None: ...

    def extend_snapshot(self, sequence: int, chunk: bytes) -> None: ...

    def read_snapshot(self, sequence: int, offset: int, size: int) -> bytes:
        """Empty if that snapshot is not held."""
