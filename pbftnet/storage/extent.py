"""Where the synced log starts and ends. Kept apart from the log, so that a loss there shows."""

import struct
from typing import NamedTuple

from blake3 import blake3

from pbftnet.errors import StorageError
from pbftnet.storage.disk import Disk

EXTENT = "extent"
_OFFSETS = struct.Struct(">QQ")


class Extent(NamedTuple):
    """The log holds at least this much. After a power cut it may hold more."""

    start: int
    end: int


def damage(what: str) -> StorageError:
    return StorageError(
        f"{what}, so this node cannot know what it promised. "
        "Replace it with `pbftnet member replace`."
    )


def read_extent(disk: Disk, secret: bytes) -> Extent | None:
    if EXTENT not in disk.names():
        return None
    data = disk.read(EXTENT, 0, 512)
    extent = Extent(*_OFFSETS.unpack_from(data.ljust(_OFFSETS.size)))
    if data != encode_extent(extent, secret):
        raise damage(f"the data folder's file `{EXTENT}` is damaged or another node's")
    return extent


def encode_extent(extent: Extent, secret: bytes) -> bytes:
    offsets = _OFFSETS.pack(*extent)
    return offsets + blake3(b"extent" + offsets, key=secret).digest(16)
