"""An append-only log of byte strings that tells a torn tail from damage.

Entries are written in frames, one to each sync. A frame says how much of the log was on disk when
it was written, and an empty frame, the seal, follows each sync. So a bad frame is damage if a later
one vouches for it, and otherwise a write that a crash cut short.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3

from pbftnet.errors import StorageError
from pbftnet.protocol.limits import KIB
from pbftnet.storage.disk import Disk

_MAGIC = b"\xb7pbf"
_HEADER = struct.Struct(">4s16sQQ")  # magic, checksum, bytes known to be synced, payload size
_CONTEXT = struct.Struct(">QQ")
_LENGTH_BYTES = 4
_PREFIX = "log-"
# A run of small frames syncs sooner into room that the file has already. Large ones gain nothing.
_SMALL_FRAME_BYTES, _SMALL_FRAMES, _ROOM_BYTES = 8 * KIB, 8, 128 * KIB


class Place(NamedTuple):
    """Offsets run on through all segments, each of which is named for its first."""

    offset: int
    size: int


def segment_name(start: int) -> str:
    return f"{_PREFIX}{start:020d}"


def numbered(disk: Disk, prefix: str = _PREFIX) -> list[int]:
    names = (name.removeprefix(prefix) for name in disk.names() if name.startswith(prefix))
    return sorted(int(name) for name in names if name.isdecimal())


class Log:
    def __init__(self, disk: Disk, secret: bytes) -> None:
        """`secret` keys the checksums, so that no request can pass for a frame."""
        self._disk = disk
        self._secret = secret
        self.starts = numbered(disk)
        self._end = 0
        self._synced = 0
        self._written_to = ""
        self._written_end = 0
        self._small_frames = 0
        self._unwritten: dict[int, bytes] = {}
        self.unwritten_bytes = 0

    def recover(self) -> Iterator[tuple[Place, memoryview]]:
        """Yields every entry, and drops a torn tail. Call it before anything else."""
        for start, following in zip(self.starts, [*self.starts[1:], None], strict=True):
            name = segment_name(start)
            data = self._disk.read(name, 0, self._disk.size(name))
            at = 0
            while frame := self._frame_at(data, start, at):
                yield from _entries(frame[1], start + at + _HEADER.size)
                at += _HEADER.size + len(frame[1])
            if following is None:
                is_damaged = self._is_vouched_for(data, start, at)
            else:
                # Nothing ever syncs a segment's last seal.
                is_damaged = following - start - at not in (0, _HEADER.size)
            if is_damaged:
                raise StorageError(
                    f"{name} is damaged or incomplete at byte {at}, so this node cannot know what "
                    "it promised. Replace it with `pbftnet member replace`."
                )
        self._disk.truncate(name, at)
        # What a killed process wrote may be in the page cache alone.
        self._disk.sync(name)
        self._disk.sync_names()
        self._written_to, self._written_end = name, start + at
        self._end = self._written_end + _HEADER.size
        self.seal()

    @property
    def segment_bytes(self) -> int:
        return self._end - self.starts[-1]

    def append(self, entry: bytes) -> Place:
        offset = self._end + _HEADER.size + self.unwritten_bytes + _LENGTH_BYTES
        self._unwritten[offset] = entry
        self.unwritten_bytes += _LENGTH_BYTES + len(entry)
        return Place(offset, len(entry))

    def read(self, place: Place) -> bytes:
        if place.offset in self._unwritten:
            return self._unwritten[place.offset]
        start = self.starts[bisect_right(self.starts, place.offset) - 1]
        return self._disk.read(segment_name(start), place.offset - start, place.size)

    def write(self) -> str:
        """Write what has been appended. Sync the file named, then `seal`, before writing again."""
        parts = [b""]
        for entry in self._unwritten.values():
            parts += (len(entry).to_bytes(_LENGTH_BYTES), entry)
        checksum = self._checksum(self._end, self._synced, parts)
        parts[0] = _HEADER.pack(_MAGIC, checksum, self._synced, self.unwritten_bytes)
        self._written_to = segment_name(self.starts[-1])
        self._disk.append(self._written_to, b"".join(parts))
        is_small = self.unwritten_bytes < _SMALL_FRAME_BYTES
        self._small_frames = self._small_frames + 1 if is_small else 0
        if self._small_frames >= _SMALL_FRAMES:
            self._disk.reserve(self._written_to, _ROOM_BYTES)
        self._written_end = self._end + _HEADER.size + self.unwritten_bytes
        self._end = self._written_end + _HEADER.size
        self._unwritten, self.unwritten_bytes = {}, 0
        return self._written_to

    def seal(self) -> None:
        end = self._synced = self._written_end
        checksum = self._checksum(end, end, [])
        self._disk.append(self._written_to, _HEADER.pack(_MAGIC, checksum, end, 0))

    def begin_segment(self) -> None:
        """Only straight after `write`."""
        self.starts.append(self._end)

    def _checksum(self, offset: int, synced: int, parts: list[bytes] | list[memoryview]) -> bytes:
        hasher = blake3(_CONTEXT.pack(offset, synced), key=self._secret)
        for part in parts:
            hasher.update(part)
        return hasher.digest(16)

    def _frame_at(self, data: bytes, start: int, at: int) -> tuple[int, memoryview] | None:
        if at + _HEADER.size > len(data):
            return None
        magic, checksum, synced, size = _HEADER.unpack_from(data, at)
        payload = memoryview(data)[at + _HEADER.size :][:size]
        is_whole = magic == _MAGIC and len(payload) == size
        if is_whole and checksum == self._checksum(start + at, synced, [payload]):
            return synced, payload
        return None

    def _is_vouched_for(self, data: bytes, start: int, bad: int) -> bool:
        at = bad
        while (at := data.find(_MAGIC, at + 1)) > 0:
            frame = self._frame_at(data, start, at)
            if frame is not None and frame[0] > start + bad:
                return True
        return False


def _entries(payload: memoryview, offset: int) -> Iterator[tuple[Place, memoryview]]:
    at = 0
    while at < len(payload):
        size = int.from_bytes(payload[at : at + _LENGTH_BYTES])
        at += _LENGTH_BYTES
        yield Place(offset + at, size), payload[at : at + size]
        at += size
