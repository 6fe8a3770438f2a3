"""An append-only log of byte strings that tells a torn tail from damage.

Entries are written in frames. After each sync the extent is updated, and each
frame says how much of the log was on disk when it was written. So a bad frame is damage if the
extent or a later frame vouches for it, and otherwise a write that a crash cut short.
"""

import logging
import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3

from pbftnet.protocol.limits import KIB
from pbftnet.storage.disk import Disk
from pbftnet.storage.extent import EXTENT, Extent, damage, encode_extent, read_extent

log = logging.getLogger("pbftnet.storage")

SEGMENT = "log-"
_MAGIC = b"\xb7pbf"
_HEADER = struct.Struct(">4s16sQQ")  # magic, checksum, bytes known to be synced, payload size
_CONTEXT = struct.Struct(">QQ")
_LENGTH_BYTES = 4
# A run of small frames syncs sooner into room that the file has already. Large ones gain nothing.
_SMALL_FRAME_BYTES, _SMALL_FRAMES, _ROOM_BYTES = 8 * KIB, 8, 128 * KIB


class Place(NamedTuple):
    """Offsets run on through all segments, each of which is named for its first."""

    offset: int
    size: int


def segment_name(start: int) -> str:
    return f"{SEGMENT}{start:020d}"


def numbered(disk: Disk, prefix: str = SEGMENT) -> list[int]:
    matches = (re.fullmatch(prefix + "([0-9]{20})", name) for name in disk.names())
    return sorted(int(match[1]) for match in matches if match)


class Log:
    def __init__(self, disk: Disk, secret: bytes) -> None:
        """`secret` keys the checksums, so that no request can pass for a frame."""
        self._disk = disk
        self._secret = secret
        self.starts = numbered(disk)
        self._end = 0
        self.synced = 0
        """Its owner raises this to what is known to be on disk."""
        self._small_frames = 0
        self._unwritten: dict[int, bytes] = {}
        self.unwritten_bytes = 0

    def recover(self) -> Iterator[tuple[Place, memoryview]]:
        """Yields every entry, and drops a torn tail. Call it before anything else."""
        extent = read_extent(self._disk, self._secret)
        if not self.starts or (extent and self.starts[0] > extent.start):
            raise damage(f"{segment_name(extent.start if extent else 0)} is missing")
        synced = extent.end if extent else 0
        for start, following in zip(self.starts, [*self.starts[1:], None], strict=True):
            name = segment_name(start)
            data = self._disk.read(name, 0, self._disk.size(name))
            at = 0
            while frame := self._frame_at(data, start, at):
                yield from _entries(frame[1], start + at + _HEADER.size)
                at += _HEADER.size + len(frame[1])
                synced = max(synced, frame[0])
            torn_bytes = len(data[at:].rstrip(b"\0"))
            if following is not None:
                # Format 1 ended a segment with an empty frame, which it never synced.
                is_damaged = following - start - at not in (0, _HEADER.size)
            elif extent is None and start + at == 0 and torn_bytes:
                raise damage(f"{name} does not fit the secret in mark.json, and one is damaged")
            else:
                is_damaged = start + at < synced or self._is_vouched_for(data, start, at)
            if is_damaged:
                raise damage(
                    f"{name} is damaged at byte {at}"
                    if torn_bytes
                    else f"the log is missing from byte {at} of {name} on"
                )
        if torn_bytes:
            log.warning(
                "dropped the last %d bytes of %s, which a crash cut short before they were synced",
                *(torn_bytes, name),
            )
        self._disk.truncate(name, at)
        # What came after the last good sync may be in the page cache alone. If its own sync
        # failed, Linux counts those pages as clean, and writes them only if they are written anew.
        unsure = max(0, synced - start)
        self._disk.overwrite(name, unsure, data[unsure:at])
        self._disk.sync(name)
        self._disk.sync_names()
        self._end = self.synced = start + at
        self._disk.overwrite(EXTENT, 0, self.extent())
        self._disk.sync(EXTENT)
        self._disk.sync_names()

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
        """Write what has been appended. Returns the file to sync."""
        parts = [b""]
        for entry in self._unwritten.values():
            parts += (len(entry).to_bytes(_LENGTH_BYTES), entry)
        checksum = self._checksum(self._end, self.synced, parts)
        parts[0] = _HEADER.pack(_MAGIC, checksum, self.synced, self.unwritten_bytes)
        name = segment_name(self.starts[-1])
        self._disk.append(name, b"".join(parts))
        is_small = self.unwritten_bytes < _SMALL_FRAME_BYTES
        self._small_frames = self._small_frames + 1 if is_small else 0
        if self._small_frames >= _SMALL_FRAMES:
            self._disk.reserve(name, _ROOM_BYTES)
        self._end += _HEADER.size + self.unwritten_bytes
        self._unwritten, self.unwritten_bytes = {}, 0
        return name

    def extent(self) -> bytes:
        """What the extent's file is to hold, once all that has been written is synced."""
        return encode_extent(Extent(self.starts[0], self._end), self._secret)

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
