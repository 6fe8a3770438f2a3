"""The replicated state machine: execution in slot order, paused for snapshots."""

from collections.abc import Callable

from pbftnet.errors import StorageError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.snapshots import SnapshotWriter, restore
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    CheckpointState,
    Manifest,
    StableCheckpoint,
)
from pbftnet.protocol.wire.records import Archive

_SNAPSHOT_SPACING = 4
"""The log grows to this many times the last snapshot first, so its cost per request is constant."""


class Applier:
    def __init__(
        self,
        executor: Executor,
        backlog: Backlog,
        mempool: Mempool,
        archive: Archive,
        limits: Limits,
        on_checkpoint: Callable[[int, int, CheckpointState], None],
    ) -> None:
        """`on_checkpoint` takes the epoch that the slot was in, its sequence and the state."""
        self._executor = executor
        self._backlog = backlog
        self._mempool = mempool
        self._archive = archive
        self._limits = limits
        self._on_checkpoint = on_checkpoint
        self._writer: SnapshotWriter | None = None
        self._slot_epoch = 0
        self._latest: Manifest | None = None
        self._uncertified: dict[int, Manifest] = {}
        self._log_bytes = 0

    @property
    def is_busy(self) -> bool:
        return self._writer is not None or self._next_certificate() is not None

    def step(self) -> int:
        """Execute one batch or write one chunk. Returns a measure of the work, 0 for none."""
        if self._writer is not None:
            if manifest := self._writer.step():
                self._writer, self._latest, self._log_bytes = None, manifest, 0
                self._uncertified[manifest.sequence] = manifest
                self._checkpoint()
            return self._limits.chunk_bytes
        certificate = self._next_certificate()
        if certificate is None:
            return 0
        sequence, limits = certificate.sequence, self._limits
        batch = self._backlog.batch(sequence, certificate.digest)
        if batch is None:
            raise StorageError(f"the log has lost the batch of sequence number {sequence}")
        decided, taken = self._executor.execute(certificate, batch)
        if not self._archive.has_decision(sequence):
            self._archive.append(decided)
        self._backlog.advance(sequence)
        self._mempool.on_executed(sequence, taken)

        work = batch.size + limits.slot_weight_bytes
        self._log_bytes += work
        self._slot_epoch = certificate.epoch
        ends_epoch = self._executor.epoch != certificate.epoch
        if ends_epoch or sequence % limits.checkpoint_interval == 0:
            spacing = _SNAPSHOT_SPACING * self._latest.size if self._latest else 0
            if ends_epoch or self._log_bytes >= max(spacing, limits.snapshot_after_bytes):
                self._writer = SnapshotWriter(self._executor, self._archive, limits)
            else:
                self._checkpoint()
        return work

    def replay(self) -> bool:
        """Take a step through the log of an earlier run. False once that has ended."""
        if not self.is_busy and (decided := self._archive.decision(self._backlog.executed + 1)):
            self._backlog.decide(decided.certificate)
        return self.step() > 0

    def certify(self, stable: StableCheckpoint) -> None:
        """A stable checkpoint vouches for the latest snapshot before it."""
        sequence = stable.state.snapshot_sequence
        manifest = self._uncertified.get(sequence)
        if manifest is not None and manifest.digest == stable.state.snapshot_digest:
            self._archive.append(CertifiedSnapshot(stable, manifest))
            self._uncertified = {s: m for s, m in self._uncertified.items() if s > sequence}

    def restore(self, manifest: Manifest) -> None:
        restore(self._executor, self._archive, manifest, self._limits)
        self._writer, self._latest, self._log_bytes = None, manifest, 0
        self._uncertified.clear()
        self._backlog.advance(manifest.sequence)
        self._mempool.forget_proposals()

    def _next_certificate(self) -> Certificate | None:
        backlog = self._backlog
        return backlog.next_certificate(self._executor.epoch) if backlog.certificates else None

    def _checkpoint(self) -> None:
        system, latest = self._executor.system, self._latest
        ends_epoch = self._executor.epoch != self._slot_epoch
        state = CheckpointState(
            system.history,
            latest.sequence if latest else 0,
            latest.digest if latest else b"",
            system.membership.committee.members if ends_epoch else (),
        )
        self._on_checkpoint(self._slot_epoch, system.sequence, state)
