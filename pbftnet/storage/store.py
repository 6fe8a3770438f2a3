"""The protocol's archive on a disk: records in the log, indexed, and snapshots in files."""

import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pbftnet.errors import StorageError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    EquivocationProof,
    Manifest,
    StableCheckpoint,
)
from pbftnet.protocol.wire.records import (
    NO_INITIAL_STATE,
    Accepted,
    Decided,
    LogRecord,
    Origin,
    Prepared,
    SavedState,
    StateDigest,
    StoredBatch,
)
from pbftnet.storage.disk import Disk
from pbftnet.storage.extent import EXTENT, damage
from pbftnet.storage.log import Log, Place, numbered, segment_name

SNAPSHOT = "snapshot-"
_decode: Callable[[Any], LogRecord] = msgspec.msgpack.Decoder(LogRecord).decode


def _snapshot_name(sequence: int) -> str:
    return f"{SNAPSHOT}{sequence:020d}"


@dataclass
class Sync:
    """The slow part of a flush. `run` may be called in another thread."""

    disk: Disk
    position: int
    size: int
    files: list[str]
    has_new_names: bool
    obsolete: list[str]
    extent: bytes
    end: int
    seconds: float = 0.0

    def run(self) -> None:
        started = time.monotonic()
        for name in self.files:
            self.disk.sync(name)
        if self.has_new_names:
            self.disk.sync_names()
        self.disk.overwrite(EXTENT, 0, self.extent)
        # An extent that lags is still true, but it must know of every segment that comes or goes.
        if self.has_new_names or self.obsolete:
            self.disk.sync(EXTENT)
        self.seconds = time.monotonic() - started
        for name in self.obsolete:
            self.disk.delete(name)
            # One at a time, so that a crash leaves no gap between segments.
            self.disk.sync_names()


@dataclass
class _Segment:
    last_sequence: int = 0
    batches: list[tuple[int, bytes]] = field(default_factory=list)
    decisions: list[int] = field(default_factory=list)


class Store:
    """Keeps the last two certified snapshots, and the log since the older one.

    The older one lets a transfer finish, and spares a replica that is just behind from needing one.
    """

    def __init__(self, disk: Disk, secret: bytes, limits: Limits) -> None:
        self._disk = disk
        self._log = Log(disk, secret)
        self._limits = limits
        self.appended = self.synced = 0
        self.snapshot: CertifiedSnapshot | None = None
        self.earlier_snapshot: Manifest | None = None
        self.initial_state: Manifest | None = None
        self.saved_state = SavedState(None)
        self._superseded: set[int] = set()
        """States that this node saved for itself, and has saved a later one since."""
        self.observe_sync: Callable[[float], None] = lambda seconds: None
        self._batches: dict[tuple[int, bytes], Place] = {}
        self._decisions: dict[int, Place] = {}
        self._segments = {start: _Segment() for start in self._log.starts}
        self._lasting: dict[object, bytes] = {}
        """The records that no snapshot replaces. Each segment starts with a copy."""
        self._snapshots = set(numbered(disk, SNAPSHOT))
        self._unsynced_snapshots: set[int] = set()
        self._unsynced_snapshot_bytes = 0
        self._has_new_names = False
        self._unsynced_log_bytes = 0

    def recover(self) -> list[LogRecord]:
        records: list[LogRecord] = []
        starts = self._log.starts
        for place, entry in self._log.recover():
            segment = self._segments[starts[bisect_left(starts, place.offset) - 1]]
            record = _decode(entry)
            self._index(record, entry, place, segment)
            if not isinstance(record, StoredBatch | Decided):
                records.append(record)
        if self._log.starts[0] > 0 and self.snapshot is None:
            raise damage("the start of the log is missing")
        # A crash may have left the last segment without its copy of these.
        for lasting in self._lasting.values():
            self._log.append(lasting)
        return records

    def append(self, record: LogRecord) -> None:
        if isinstance(record, CertifiedSnapshot | SavedState):
            # Its file must be whole before this can reach the disk. Earlier syncs did most of it.
            latest = record.latest if isinstance(record, SavedState) else None
            for manifest in filter(None, (record.manifest, latest)):
                self._disk.sync(_snapshot_name(manifest.sequence))
            self._disk.sync_names()
        entry = encode(record)
        self._index(record, entry, self._log.append(entry), self._segments[self._log.starts[-1]])
        self.appended += 1

    def write_through(self) -> bool:
        log = self._log
        # A segment must not exist before the whole of the one before it is on disk.
        if log.unwritten_bytes and log.synced >= log.starts[-1]:
            self._has_new_names = self._has_new_names or log.segment_bytes == 0
            self._unsynced_log_bytes += log.unwritten_bytes
            log.write()
        return not log.unwritten_bytes

    def has_batch(self, sequence: int, digest: bytes) -> bool:
        return (sequence, digest) in self._batches

    def batch(self, sequence: int, digest: bytes) -> Batch | None:
        record = self._read(self._batches.get((sequence, digest)))
        if not isinstance(record, StoredBatch):
            return None
        if record.batch.digest != digest:
            raise StorageError(f"the log's copy of batch {sequence} is damaged")
        return record.batch

    def has_decision(self, sequence: int) -> bool:
        return sequence in self._decisions

    def decision(self, sequence: int) -> Decided | None:
        record = self._read(self._decisions.get(sequence))
        return record if isinstance(record, Decided) else None

    @property
    def last_decision(self) -> int:
        return max(self._decisions, default=0)

    def unbroken_since(self, sequence: int) -> int:
        while sequence in self._decisions:
            sequence -= 1
        return sequence + 1

    def begin_snapshot(self, sequence: int) -> None:
        self._disk.truncate(_snapshot_name(sequence), 0)
        self._snapshots.add(sequence)
        self._superseded.discard(sequence)
        self._has_new_names = True

    def extend_snapshot(self, sequence: int, chunk: bytes) -> None:
        self._disk.append(_snapshot_name(sequence), chunk)
        self._unsynced_snapshots.add(sequence)
        self._unsynced_snapshot_bytes += len(chunk)

    def read_snapshot(self, sequence: int, offset: int, size: int) -> bytes:
        name = _snapshot_name(sequence)
        if sequence not in self._snapshots or offset >= self._disk.size(name):
            return b""
        return self._disk.read(name, offset, size)

    @property
    def unsynced_bytes(self) -> int:
        return self._log.unwritten_bytes + self._unsynced_log_bytes + self._unsynced_snapshot_bytes

    def flush(self) -> Sync:
        """Write all that was appended. Run the result, then call `on_synced`, one at a time."""
        log, size = self._log, self.unsynced_bytes
        files = [_snapshot_name(sequence) for sequence in sorted(self._unsynced_snapshots)]
        has_new_names = self._has_new_names or log.segment_bytes == 0
        self._unsynced_snapshots, self._unsynced_snapshot_bytes = set(), 0
        self._has_new_names, self._unsynced_log_bytes = False, 0
        files.append(log.write())
        obsolete, end = self._take_obsolete(), log.starts[-1] + log.segment_bytes
        sync = Sync(
            self._disk, self.appended, size, files, has_new_names, obsolete, log.extent(), end
        )
        if log.segment_bytes >= self._limits.segment_bytes:
            log.begin_segment()
            self._segments[log.starts[-1]] = _Segment()
            for lasting in self._lasting.values():
                log.append(lasting)
        return sync

    def on_synced(self, sync: Sync) -> None:
        self.synced, self._log.synced = sync.position, sync.end
        self.observe_sync(sync.seconds)

    def close(self) -> None:
        """Sync what is left, at a clean stop. From then on, the loss of any byte shows."""
        self.flush().run()
        self._disk.sync(EXTENT)

    def _read(self, place: Place | None) -> LogRecord | None:
        try:
            return None if place is None else _decode(self._log.read(place))
        except msgspec.DecodeError:
            raise StorageError(f"the log is damaged at {place}") from None

    def _index(
        self, record: LogRecord, entry: bytes | memoryview, place: Place, segment: _Segment
    ) -> None:
        if isinstance(record, Accepted | StateDigest):
            sequence = record.sequence
        elif isinstance(record, Prepared):
            sequence = record.certificate.sequence
        elif isinstance(record, StoredBatch):
            sequence = record.sequence
            self._batches[sequence, record.digest] = place
            segment.batches.append((sequence, record.digest))
        elif isinstance(record, Decided):
            sequence = record.certificate.sequence
            digest = record.certificate.digest
            # Its batch may have gone with an earlier segment.
            if digest == NULL_BATCH.digest or self.has_batch(sequence, digest):
                self._decisions[sequence] = place
                segment.decisions.append(sequence)
        else:
            self._lasting[_subject(record)] = bytes(entry)
            if isinstance(record, CertifiedSnapshot) and record != self.snapshot:
                self.earlier_snapshot = self.snapshot.manifest if self.snapshot else None
                self.snapshot = record
            elif isinstance(record, SavedState):
                self._note_saved(record)
            return
        segment.last_sequence = max(segment.last_sequence, sequence)

    def _note_saved(self, saved: SavedState) -> None:
        if _is_initial(saved):
            self.initial_state = None if saved == NO_INITIAL_STATE else saved.manifest
            return
        former, self.saved_state = self.saved_state, saved
        if former.manifest is not None and former.manifest != former.latest:
            self._superseded.add(former.manifest.sequence)

    def _take_obsolete(self) -> list[str]:
        certified = self.snapshot.manifest.sequence if self.snapshot else 0
        own = self.saved_state
        saved = (each.sequence for each in (own.manifest, own.latest) if each)
        earlier = self.earlier_snapshot.sequence if self.earlier_snapshot else 0
        kept = {earlier, certified, *(each for each in saved if each >= certified)}
        if self.has_decision(1):
            kept.add(0)  # `pbftnet replay` starts from it.
        stale = sorted(s for s in self._snapshots - kept if s < certified or s in self._superseded)
        self._snapshots.difference_update(stale)
        self._superseded.clear()
        names, starts = [_snapshot_name(sequence) for sequence in stale], self._log.starts
        if self.snapshot is None:
            return names
        while len(starts) > 1 and self._is_first_segment_spare(earlier):
            segment = self._segments.pop(starts[0])
            for key in segment.batches:
                self._batches.pop(key, None)
            for sequence in (*segment.decisions, *(key[0] for key in segment.batches)):
                self._decisions.pop(sequence, None)
            names.append(segment_name(starts.pop(0)))
        return names

    def _is_first_segment_spare(self, earlier_snapshot: int) -> bool:
        """Snapshots that were asked for come early, and must not cost watchers their notices."""
        first, *later = self._log.starts
        if self._segments[first].last_sequence > earlier_snapshot:
            return False
        slots = sum(len(self._segments[start].decisions) for start in later)
        size = later[-1] - later[0] + self._log.segment_bytes
        return size + slots * self._limits.slot_weight_bytes >= self._limits.snapshot_after_bytes


def _subject(record: LogRecord) -> object:
    """A lasting record replaces the one before it on the same subject."""
    if isinstance(record, Origin):
        return "origin", record.committee.epoch
    if isinstance(record, StableCheckpoint) and record.state.successor:
        return "epoch", record.certificate.epoch
    if isinstance(record, EquivocationProof):
        return "evidence", record.votes[0].signer
    if isinstance(record, SavedState):
        return "saved", _is_initial(record)
    return type(record)


def _is_initial(saved: SavedState) -> bool:
    return saved.manifest is not None and saved.manifest.sequence == 0
