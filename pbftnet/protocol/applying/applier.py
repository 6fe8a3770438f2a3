"""The replicated state machine: execution in slot order, paused where the state is read."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from pbftnet.errors import StorageError
from pbftnet.protocol.applying.snapshotting import Snapshotting
from pbftnet.protocol.applying.state_checks import StateChecks
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.execution.executor import Effects, Executor
from pbftnet.protocol.execution.snapshots import (
    SnapshotWriter,
    read_state,
    restore,
    restore_application,
    stored_chunks,
)
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.messages import CheckpointState, Manifest
from pbftnet.protocol.wire.records import (
    NO_INITIAL_STATE,
    Archive,
    LogRecord,
    OwnCheckpoint,
    SavedState,
    StateDigest,
)

_BUNDLE_WEIGHT_BYTES = 256
_SAVING_SHARE = 0.05


class Applier:
    def __init__(
        self,
        executor: Executor,
        backlog: Backlog,
        archive: Archive,
        limits: Limits,
        outbox: Outbox,
        divergence: Divergence,
        stopwatch: Callable[[], float],
        on_executed: Callable[[Batch, Effects], None],
        on_checkpoint: Callable[[OwnCheckpoint], None],
    ) -> None:
        self._executor = executor
        self._backlog = backlog
        self._archive = archive
        self._limits = limits
        self._outbox = outbox
        self._divergence = divergence
        self._stopwatch = stopwatch
        self._on_executed = on_executed
        self._on_checkpoint = on_checkpoint
        self.checks = StateChecks(executor, archive, limits, divergence, stopwatch)
        self.snapshots = Snapshotting(executor, archive, limits, outbox, self._on_written)
        self._pause: Iterator[None] | None = None
        """What must be done before the next batch."""
        self._checkpoints: deque[OwnCheckpoint] = deque(maxlen=limits.window)
        self._first_version = 0
        self._restored_sequence = 0
        self._replay_s = self._saving_s = 0.0
        """How long a restart would take to get here, and how long the last saving took."""
        self._saving_since: float | None = None
        self.busy_s = 0.0

    @property
    def missing_version(self) -> int | None:
        """The version that the next batch needs, if this code lacks it."""
        version = self._executor.system.version or self._first_version
        return None if version == 0 or version in self._executor.versions else version

    @property
    def can_execute(self) -> bool:
        return (
            self._executor.has_state
            and not self._divergence.has_given_up
            and self.missing_version is None
        )

    @property
    def is_behind(self) -> bool:
        """Whether something decided here waits for it."""
        return self._pause is not None or (
            bool(self._backlog.certificates) and self._next_certificate() is not None
        )

    @property
    def is_busy(self) -> bool:
        return self.is_behind or self.snapshots.writer is not None or self.checks.is_checking

    def step(self) -> int:
        """Execute one batch or read one chunk. Returns a measure of the work, 0 for none."""
        try:
            work = self._step()
        except BaseException:
            # Half a batch may have run. Even after Ctrl-C, that must not be saved or served.
            self._executor.is_restored = False
            raise
        if not self._archive.write_through() and work:
            # No reply may leave before a restart could compare it.
            self._outbox.hold_everything()
        return work

    def use_spare_time(self) -> None:
        try:
            if self.snapshots.writer is not None:
                self.snapshots.write_chunk()
            else:
                self.checks.step()
        except BaseException:
            self._executor.is_restored = False
            raise
        self._archive.write_through()

    def replay(self) -> bool:
        """Take a step through the log of an earlier run. False once that has ended."""
        if not self.is_behind and (decided := self._archive.decision(self._backlog.executed + 1)):
            self._backlog.decide(decided.certificate)
        return self.step() > 0

    def save(self) -> None:
        """For a clean stop. A state that is in doubt, or that cannot be saved, is replayed."""
        while self._pause is not None and self._executor.is_restored:
            self.step()
        self.checks.interrupt()
        sequence = self._executor.system.sequence
        if not (self._executor.has_state and self._divergence.is_trusted):
            return
        if sequence > self._restored_sequence:
            self._save_now()
        elif sequence == 0 and not self._archive.has_decision(1):
            # With no history to keep, the next start may bring another first state.
            self._archive.append(NO_INITIAL_STATE)

    def restore(self, manifest: Manifest, saved: SavedState | None = None) -> None:
        self.checks.interrupt()
        self.snapshots.abandon()
        self._pause, self._replay_s, self._restored_sequence = None, 0.0, manifest.sequence
        restored = restore(self._executor, self._chunks(manifest))
        self._checkpoints.clear()
        self._backlog.advance(manifest.sequence)
        self.snapshots.resume(*((saved.latest, saved.log_bytes) if saved else (manifest, 0)))
        self.checks.resume(restored)

    def recover(self, records: list[LogRecord]) -> tuple[OwnCheckpoint, ...]:
        """Restore the latest state on disk. Returns checkpoints that may yet need this vote."""
        for record in records:
            if isinstance(record, StateDigest):
                self.checks.logged.pop(record.sequence, None)
                if record.digest:
                    self.checks.logged[record.sequence] = record
        certified, saved = self._archive.snapshot, self._archive.saved_state
        floor = certified.manifest.sequence if certified else 0
        self._divergence.agreed = max(self._divergence.agreed, floor)
        if saved.manifest and saved.manifest.sequence >= floor:
            if not self._divergence.is_void(saved.manifest.sequence):
                self.restore(saved.manifest, saved)
                self._checkpoints.extend(saved.checkpoints)
                return saved.checkpoints
            self._archive.append(SavedState(None))
        if certified:
            self.restore(certified.manifest)
        else:
            self._restore_initial()
        return ()

    def _restore_initial(self) -> None:
        """A state that lives outside the process is then right for the replay too."""
        if self._archive.initial_state is None:
            self._save_now()
        if (manifest := self._archive.initial_state) is not None:
            header, pieces = read_state(self._chunks(manifest))
            # Code that has dropped the first version may not know that state's shape.
            if self._first_logged_version() in (0, *self._executor.versions):
                restore_application(self._executor.app, header.yielded, pieces)
                self._executor.plan_tick()

    def _first_logged_version(self) -> int:
        sequence = 1
        while decided := self._archive.decision(sequence):
            batch = self._backlog.batch(sequence, decided.certificate.digest)
            if batch and (version := self._executor.version_of(batch)):
                return version
            sequence += 1
        return 0

    def _chunks(self, manifest: Manifest) -> Iterator[bytes]:
        return stored_chunks(self._archive, manifest, self._limits.chunk_bytes)

    def _save_now(self) -> None:
        saving = self.snapshots.save(tuple(self._checkpoints))
        deque(chain(saving, self.snapshots.finish()), maxlen=0)

    def _step(self) -> int:
        if self._pause is None and (certificate := self._next_certificate()):
            started = self._stopwatch()
            work = self._execute(certificate)
            self._replay_s += self._stopwatch() - started
        elif self._pause is not None:
            started, work = self._stopwatch(), 1
        else:
            return 0
        if self._pause is not None:
            if next(self._pause, True):
                self._pause = None
            else:
                work = self._limits.batch_bytes
        self.busy_s += self._stopwatch() - started
        return work

    def _next_certificate(self) -> Certificate | None:
        certificate = self._backlog.next_certificate(self._executor.epoch)
        return certificate if certificate and self.can_execute else None

    def _execute(self, certificate: Certificate) -> int:
        executor, sequence = self._executor, certificate.sequence
        batch = self._backlog.batch(sequence, certificate.digest)
        if batch is None:
            raise StorageError(f"the log has lost the batch of sequence number {sequence}")
        version = self._first_version = executor.version_of(batch)
        if self.missing_version is not None:
            return 1
        self.checks.interrupt()
        previous_ms, logged = executor.system.timestamp_ms, self._archive.decision(sequence)
        effects = executor.execute(certificate, batch)
        self._backlog.advance(sequence)
        if logged is None or self._divergence.is_void(sequence):
            self._archive.append(effects.decided)
        elif logged.history not in (b"", effects.decided.history):
            self._divergence.on_log_missed(sequence - 1, sequence, "replies")
            return 1
        if self.snapshots.writer is None:
            self.checks.before_replies(is_last=not self._backlog.waiting_bytes)
        self._on_executed(batch, effects)

        work = batch.size + self._limits.slot_weight_bytes
        if not executor.system.is_of_format_one:
            work += effects.output_bytes + _BUNDLE_WEIGHT_BYTES * len(batch.bundles)
        is_switch = executor.epoch != certificate.epoch or executor.system.version != version
        self._pause = self._after_batch(
            certificate.epoch, work, previous_ms, is_switch, effects.asks_for_snapshot
        )
        return work

    def _after_batch(
        self, epoch: int, work: int, previous_ms: int, is_switch: bool, is_asked: bool
    ) -> Iterator[None]:
        snapshots, system = self.snapshots, self._executor.system
        is_urgent = is_switch or is_asked
        is_interval = system.sequence % self._limits.checkpoint_interval == 0
        yield from snapshots.after_batch(work, is_interval and not is_urgent)
        if is_urgent:
            yield from snapshots.take_urgently(is_asked and not is_switch)
        if is_interval or is_urgent:
            self._checkpoint(epoch)
        if system.sequence in self.checks.logged:
            yield from snapshots.finish()
        if snapshots.writer is None and self.can_execute:
            yield from self.checks.after_batch(previous_ms)
            is_long = self._replay_s > max(self._limits.replay_s, self._saving_s / _SAVING_SHARE)
            # A replay may yet miss the log, and the right code must not resume from its state.
            if is_long and self._divergence.is_trusted and not self._divergence.is_replaying:
                self._replay_s, self._saving_since = 0.0, self._stopwatch()
                yield from snapshots.save(tuple(self._checkpoints))

    def _on_written(self, writer: SnapshotWriter) -> None:
        if self._saving_since is not None:
            self._saving_s, self._saving_since = self._stopwatch() - self._saving_since, None
        self._replay_s = 0.0
        self.checks.on_snapshot(writer)

    def _checkpoint(self, epoch: int) -> None:
        system, named = self._executor.system, self.snapshots.named
        state = CheckpointState(
            system.history,
            named.sequence if named else 0,
            named.digest if named else b"",
            system.membership.committee.members if self._executor.epoch != epoch else (),
        )
        self._checkpoints.append(OwnCheckpoint(epoch, system.sequence, state))
        self._on_checkpoint(self._checkpoints[-1])
