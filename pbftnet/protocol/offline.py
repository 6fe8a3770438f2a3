"""Reading a node's archive, replaying it and founding a committee on it, with no network."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from pbftnet.errors import ConfigError, StorageError
from pbftnet.protocol.consensus.divergence import replay_missed
from pbftnet.protocol.execution import idempotency
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.sessions import ClientRecord
from pbftnet.protocol.execution.snapshots import (
    StateReader,
    cut,
    read_state,
    restore,
    restore_application,
    state_chunks,
    stored_chunks,
)
from pbftnet.protocol.execution.state import Header, SystemState, encode_header
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch
from pbftnet.protocol.wire.certificates import Certificate, Kind, Signer
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.encoding import digest_of, hash_bytes
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    CheckpointState,
    Manifest,
    StableCheckpoint,
)
from pbftnet.protocol.wire.records import (
    Accepted,
    Archive,
    Decided,
    Doubt,
    Origin,
    Prepared,
    SavedState,
    StateDigest,
)

__all__ = ["Past", "Replay", "read_state", "refound"]


@dataclass(frozen=True)
class Past:
    """What a stopped node's archive holds."""

    archive: Archive
    origin: Origin | None
    """None for a node that has never run."""
    proofs: list[StableCheckpoint]
    """The checkpoints that ended each epoch, and then the latest one."""
    certified: CertifiedSnapshot | None
    saved: Manifest | None
    """A later state that the node saved for itself."""
    state_digests: dict[int, bytes]
    is_in_doubt: bool
    """The node was found to differ, so its saved state and its outcomes may be wrong."""
    votes: dict[tuple[int, int], tuple[int, bool, bytes]]
    """By epoch and sequence: the last view that it voted in, whether it prepared, and for what."""

    @classmethod
    def of(cls, archive: Archive) -> Self:
        origins: dict[int, Origin] = {}
        proofs: dict[int, StableCheckpoint] = {}
        digests: dict[int, bytes] = {}
        votes: dict[tuple[int, int], tuple[int, bool, bytes]] = {}
        saved, doubt = None, Doubt(is_open=False)
        for record in archive.recover():
            match record:
                case Origin():
                    origins[record.committee.epoch] = record
                case StableCheckpoint():
                    proofs[record.certificate.epoch] = record
                case StateDigest():
                    digests[record.sequence] = record.digest
                case SavedState() if record.manifest is None or record.manifest.sequence:
                    saved = record.manifest
                case Doubt():
                    doubt = record
                case Accepted() | Prepared():
                    vote = record if isinstance(record, Accepted) else record.certificate
                    claim, slot = (
                        (vote.view, vote is not record, vote.digest),
                        (vote.epoch, vote.sequence),
                    )
                    votes[slot] = max(claim, votes.get(slot, claim))
        certified, void_after = archive.snapshot, doubt.void_after
        floor = certified.manifest.sequence if certified else 0
        is_sound = (
            saved
            and saved.sequence > floor
            and (void_after is None or saved.sequence <= void_after)
        )
        return cls(
            archive,
            next(iter(origins.values()), None),
            [proofs[epoch] for epoch in sorted(proofs)],
            certified,
            saved if is_sound else None,
            {s: d for s, d in digests.items() if d and (void_after is None or s <= void_after)},
            void_after is not None,
            votes,
        )

    def chunks(self, manifest: Manifest) -> Iterator[bytes]:
        return stored_chunks(self.archive, manifest, Limits().chunk_bytes)

    def batches(self, after: int) -> Iterator[tuple[Decided, Batch]]:
        while decided := self.archive.decision(after := after + 1):
            if (batch := self._batch(after, decided.certificate.digest)) is None:
                raise StorageError(f"the log has lost the batch of sequence number {after}")
            yield decided, batch

    def undecided(self, epoch: int, after: int) -> Iterator[tuple[Certificate, Batch]]:
        """The next batches that it voted for, unsigned. Some may have been acknowledged."""
        while vote := self.votes.get((epoch, after := after + 1)):
            if (batch := self._batch(after, vote[2])) is None:
                return
            yield Certificate(Kind.PREPARE, epoch, vote[0], after, vote[2], ()), batch

    def _batch(self, sequence: int, digest: bytes) -> Batch | None:
        return NULL_BATCH if digest == NULL_BATCH.digest else self.archive.batch(sequence, digest)


class Replay:
    """Runs batches through an application. The caller answers for their certificates."""

    def __init__(self, app: Application, origin: Origin, signer: Signer) -> None:
        """`signer` only checks endorsements, so any key will do."""
        self._limits = Limits()
        self._executor = Executor(app, origin, signer, self._limits, lambda _: None)
        self._agreed = 0

    @property
    def sequence(self) -> int:
        return self._executor.system.sequence

    @property
    def epoch(self) -> int:
        return self._executor.epoch

    @property
    def history(self) -> bytes:
        return self._executor.system.history

    def restore(self, chunks: Iterable[bytes]) -> None:
        restore(self._executor, chunks)
        self._agreed = self.sequence
        self._require(self._executor.system.version)

    def restore_initial(self, chunks: Iterable[bytes]) -> None:
        """From `archive.initial_state`, of which only the application's part counts."""
        header, pieces = read_state(chunks)
        restore_application(self._executor.app, header.yielded, pieces)

    def execute(
        self,
        certificate: Certificate,
        batch: Batch,
        logged: Decided | None = None,
        state_digest: bytes | None = None,
    ) -> Decided:
        """Raises Diverged if the outcomes or the state are not as they were logged."""
        self._require(self._executor.version_of(batch))
        decided = self._executor.execute(certificate, batch).decided
        if logged is not None and logged.history not in (b"", decided.history):
            raise replay_missed(self.sequence - 1, self.sequence, "replies")
        if state_digest is not None:
            state = StateReader(self._executor.app)
            for _ in state:
                pass
            if state.digest != state_digest:
                raise replay_missed(self._agreed, self.sequence, "states")
            self._agreed = self.sequence
        return decided

    def chunks(self) -> Iterator[bytes]:
        """The present state, as a snapshot."""
        state = StateReader(self._executor.app)
        return state_chunks(self._executor, state, self._limits.chunk_bytes)

    def _require(self, version: int) -> None:
        versions = self._executor.versions
        if version and version not in versions:
            raise ConfigError(
                f"that history needs version {version} of the application, and this code has "
                f"{versions[0]} to {versions[-1]}."
            )


def refound(
    chunks: Iterable[bytes],
    committee_id: bytes,
    members: tuple[Member, ...],
    clients: dict[str, bytes],
    write_chunk: Callable[[int, bytes], None],
) -> tuple[Committee, CertifiedSnapshot]:
    """The first snapshot of a new committee that takes over a state.

    That committee starts in epoch 1, so each founder trusts the snapshot as a newcomer would: by
    the anchor in its file. `write_chunk` takes the snapshot's sequence number and each chunk.
    """
    header, pieces = read_state(chunks)
    old, sequence = header.system, header.system.sequence + 1
    keys = old.membership.last_keys | {name: key for key, name in old.membership.clients.items()}
    membership = Membership(
        Committee(committee_id, members, epoch=1),
        {key: name for name, key in sorted(clients.items())},
        version=old.version or 1,
    )
    records: dict[bytes, ClientRecord] = {}
    for name, key in sorted(keys.items()):
        if key in header.clients and header.clients[key].remembered:
            heir = clients.get(name) or digest_of("no key yet", name)
            idempotency.pass_on(header.clients[key], records.setdefault(heir, ClientRecord()))
            if name not in clients:
                membership.last_keys[name] = heir
    system = SystemState(
        membership, sequence, old.timestamp_ms, old.index, old.history, old.last_cursor, sequence
    )
    digests, size = [], 0
    first = encode_header(Header(system, records, header.yielded))
    for chunk in cut(first, pieces, Limits().chunk_bytes):
        write_chunk(sequence, chunk)
        digests.append(hash_bytes(chunk))
        size += len(chunk)
    manifest = Manifest(sequence, size, tuple(digests))
    state = CheckpointState(old.history, sequence, manifest.digest, members)
    stable = StableCheckpoint(Certificate(Kind.CHECKPOINT, 0, 0, sequence, state.digest, ()), state)
    return Committee(committee_id, members, 1, sequence, state.digest), CertifiedSnapshot(
        stable, manifest
    )
