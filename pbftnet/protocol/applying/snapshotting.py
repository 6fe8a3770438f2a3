"""Which snapshots a replica takes: those that all take at the same slots, and its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import replace

from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.snapshots import SnapshotWriter, Unsavable
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.messages import CertifiedSnapshot, Manifest, StableCheckpoint
from pbftnet.protocol.wire.records import Archive, OwnCheckpoint, SavedState

_SPACING = 4
"""The log grows to this many times the last snapshot first, so its cost per request is constant."""
_CHUNKS_AT_ONCE = 4


class Snapshotting:
    """A large snapshot is named by checkpoints only a slot for each chunk later.

    That is the same slot at every replica, and leaves time to write a frozen state meanwhile. The
    generators yield after each chunk, and nothing may be executed until they have ended.
    """

    def __init__(
        self,
        executor: Executor,
        archive: Archive,
        limits: Limits,
        outbox: Outbox,
        on_written: Callable[[SnapshotWriter], None],
    ) -> None:
        self._executor = executor
        self._archive = archive
        self._limits = limits
        self._outbox = outbox
        self._on_written = on_written
        self.writer: SnapshotWriter | None = None
        self._saving: SavedState | None = None
        """Where the writer's snapshot is this replica's own: the rest of its record."""
        self.latest: Manifest | None = None
        self._uncertified: dict[int, Manifest] = {}
        self._log_bytes = 0

    @property
    def named(self) -> Manifest | None:
        """The snapshot that a checkpoint at the present slot names."""
        latest, system = self.latest, self._executor.system
        if latest is None or self._is_writing_shared:
            return None
        is_prompt = system.is_of_format_one or latest.sequence == system.urgent_sequence
        return (
            latest if is_prompt or len(latest.chunks) <= self._due_chunks(latest.sequence) else None
        )

    def after_batch(self, work: int, is_checkpoint: bool) -> Iterator[None]:
        self._log_bytes += work
        yield from self._keep_pace()
        if is_checkpoint and not self._is_writing_shared and self.named is self.latest:
            spacing = _SPACING * self.latest.size if self.latest else 0
            if self._log_bytes >= max(spacing, self._limits.snapshot_after_bytes):
                self._begin()
                yield from self._keep_pace()

    def take_urgently(self, is_asked: bool) -> Iterator[None]:
        """For a new epoch or version; or for a member, unless one has asked too recently."""
        system = self._executor.system
        yield from self._finish_shared()
        size = self.latest.size if self.latest else 0
        pause_ms = 1000 * size // self._limits.asked_snapshot_bytes_per_s
        if not is_asked or system.timestamp_ms >= system.urgent_ms + pause_ms:
            if not system.is_of_format_one:
                system.urgent_sequence, system.urgent_ms = system.sequence, system.timestamp_ms
            self._begin()
            yield from self.finish()

    def save(self, checkpoints: tuple[OwnCheckpoint, ...]) -> Iterator[None]:
        """Keep the present state, so that the next start replays nothing before it.

        A frozen one may not be whole until `finish`. Raises Unsavable only before the first batch.
        """
        yield from self._finish_shared()
        self.abandon()
        former, sequence = self._archive.saved_state.manifest, self._executor.system.sequence
        if former is not None and former.sequence == sequence:
            return  # To write it again would be to have none for a while.
        saved = SavedState(self.latest, self.latest, self._log_bytes, checkpoints)
        if self.latest is not None and self.latest.sequence == sequence:
            self._archive.append(saved)
            return
        self._saving = saved
        with self._unless_unsavable():
            self.writer = SnapshotWriter(self._executor, self._archive, self._limits.chunk_bytes)
        yield from self._keep_pace()

    def finish(self) -> Iterator[None]:
        while self.writer is not None:
            self.write_chunk()
            yield

    def abandon(self) -> None:
        self.writer = self._saving = None

    def resume(self, latest: Manifest | None, log_bytes: int) -> None:
        self.latest, self._log_bytes = latest, log_bytes
        certified = self._archive.snapshot
        is_new = latest and (not certified or certified.manifest.sequence < latest.sequence)
        self._uncertified = {latest.sequence: latest} if latest and is_new else {}

    def certify(self, stable: StableCheckpoint) -> None:
        """A stable checkpoint vouches for the snapshot that it names."""
        sequence = stable.state.snapshot_sequence
        manifest = self._uncertified.get(sequence)
        if manifest is not None and manifest.digest == stable.state.snapshot_digest:
            self._archive.append(CertifiedSnapshot(stable, manifest))
            self._uncertified = {s: m for s, m in self._uncertified.items() if s > sequence}

    def write_chunk(self) -> None:
        writer, saving, manifest = self.writer, self._saving, None
        with self._unless_unsavable():
            manifest = writer.step() if writer else None
        if writer is None or manifest is None:
            return
        self.abandon()
        if saving is not None:
            self._archive.append(replace(saving, manifest=manifest))
        else:
            self.latest = self._uncertified[manifest.sequence] = manifest
            self._outbox.counters["snapshots"] += 1
        self._on_written(writer)

    @property
    def _is_writing_shared(self) -> bool:
        return self.writer is not None and self._saving is None

    @contextmanager
    def _unless_unsavable(self) -> Iterator[None]:
        """When a replica saves for itself is its own affair, and so must not stop it."""
        try:
            yield
        except Unsavable:
            if self._saving is None or not self._executor.system.sequence:
                raise
            self.abandon()

    def _due_chunks(self, since: int) -> int:
        return _CHUNKS_AT_ONCE + self._executor.system.sequence - since

    def _begin(self) -> None:
        self.abandon()
        self.writer = SnapshotWriter(self._executor, self._archive, self._limits.chunk_bytes)
        self._log_bytes = 0

    def _keep_pace(self) -> Iterator[None]:
        may_lag = not self._executor.system.is_of_format_one
        while (writer := self.writer) is not None and not (
            may_lag
            and writer.state.is_frozen
            and len(writer.digests) > self._due_chunks(writer.sequence)
        ):
            self.write_chunk()
            yield

    def _finish_shared(self) -> Iterator[None]:
        if self._is_writing_shared:
            yield from self.finish()
