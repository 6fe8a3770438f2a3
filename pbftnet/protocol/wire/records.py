"""What a replica keeps on disk, and what it asks of whoever keeps it."""

from typing import Protocol

from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Count, Digest, PublicKey, Wire, digest_of
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    EquivocationProof,
    NewView,
    StableCheckpoint,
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


class Decided(Wire, tag=44):
    """This replica executed a batch."""

    certificate: Certificate
    timestamp_ms: Count
    last_index: Count
    ran: tuple[tuple[str, Count | tuple[Count, ...]], ...]
    """For each bundle, its client and the positions that reached `execute`; n means the first n."""


LogRecord = (
    Origin
    | StoredBatch
    | Accepted
    | Prepared
    | Decided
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

    def recover(self) -> list[LogRecord]:
        """What was kept before this start, less batches and decisions, in order."""

    def append(self, record: LogRecord) -> None: ...

    def has_batch(self, sequence: int, digest: bytes) -> bool: ...

    def batch(self, sequence: int, digest: bytes) -> Batch | None: ...

    def has_decision(self, sequence: int) -> bool: ...

    def decision(self, sequence: int) -> Decided | None: ...

    def begin_snapshot(self, sequence: int) -> None: ...

    def extend_snapshot(self, sequence: int, chunk: bytes) -> None: ...

    def read_snapshot(self, sequence: int, offset: int, size: int) -> bytes:
        """Empty if that snapshot is not held."""
