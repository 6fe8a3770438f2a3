"""A backup: a first line, then records, then the BLAKE3 digest of all that.

A record is a byte for its kind, four for its length, and its content.
docs/how-to/backups.md lists them.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from pbftnet.errors import ConfigError, StorageError
from pbftnet.files import atomic_file
from pbftnet.history.past import Outline, Past, Step, Undecided
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.messages import Manifest

_NAME, _FIRST_LINE = b"pbftnet/backup/", b"pbftnet/backup/1\n"
_HEADER = struct.Struct(">BI")
_DIGEST_BYTES = 32


class Kind(IntEnum):
    OUTLINE = 1
    CHUNK = 2
    STEP = 3
    UNDECIDED = 4


@contextmanager
def backup_writer(path: Path, outline: Outline) -> Iterator[Callable[[Kind, bytes], None]]:
    """The caller writes the chunks of the outline's snapshots, oldest first, and then the rest."""
    hasher = blake3(_FIRST_LINE)
    with atomic_file(path, mode=0o600, replace=False) as file:

        def write(kind: Kind, content: bytes) -> None:
            for part in (_HEADER.pack(kind, len(content)), content):
                file.write(part)
                hasher.update(part)

        file.write(_FIRST_LINE)
        write(Kind.OUTLINE, encode(outline))
        yield write
        file.write(hasher.digest())


def write_backup(path: Path, past: Past) -> None:
    certified = past.outline.certified
    outline = replace(past.outline, initial=None) if certified else past.outline
    with backup_writer(path, outline) as write:
        for manifest in _snapshots(outline):
            for chunk in past.chunks(manifest):
                write(Kind.CHUNK, chunk)
        for step in past.steps(after=certified.manifest.sequence if certified else 0):
            write(Kind.STEP, encode(step))
        for vote in past.undecided:
            write(Kind.UNDECIDED, encode(vote))


@contextmanager
def open_backup(path: Path) -> Iterator[Past]:
    with path.open("rb") as file:
        places = _index(path, file)

        def content(kind: Kind, number: int) -> bytes:
            if number >= len(places[kind]):
                raise _damaged(path)
            offset, size = places[kind][number]
            return os.pread(file.fileno(), size, offset)

        def read[Record](kind: Kind, number: int, record: type[Record]) -> Record:
            try:
                return msgspec.msgpack.decode(content(kind, number), type=record)
            except ValueError, msgspec.DecodeError:
                raise _damaged(path) from None

        outline, first_chunks, chunks = read(Kind.OUTLINE, 0, Outline), {}, 0
        for manifest in _snapshots(outline):
            first_chunks[manifest], chunks = chunks, chunks + len(manifest.chunks)
        first = 1 + (outline.certified.manifest.sequence if outline.certified else 0)
        sequences = range(first, first + len(places[Kind.STEP]))
        if not outline.origins or (outline.saved and outline.saved.sequence not in sequences):
            raise _damaged(path)
        past = Past(
            str(path),
            outline,
            sequences,
            lambda sequence: read(Kind.STEP, sequence - first, Step),
            lambda manifest, index: content(Kind.CHUNK, first_chunks[manifest] + index),
            tuple(read(Kind.UNDECIDED, n, Undecided) for n in range(len(places[Kind.UNDECIDED]))),
        )
        past.verify()
        yield past


def _snapshots(outline: Outline) -> Iterator[Manifest]:
    certified = outline.certified.manifest if outline.certified else None
    return filter(None, (outline.initial, certified, outline.saved))


def _index(path: Path, file: BinaryIO) -> dict[int, list[tuple[int, int]]]:
    """Check the digest, and find each record's offset and size."""
    first_line = file.readline(64)
    if not first_line.startswith(_NAME):
        raise ConfigError(f"{path} is not a backup. `pbftnet backup FILE` makes one.")
    if first_line != _FIRST_LINE:
        raise ConfigError(f"{path} is a backup that needs a newer pbftnet, or it is damaged")
    end, hasher = os.fstat(file.fileno()).st_size - _DIGEST_BYTES, blake3(first_line)
    while block := file.read(max(0, min(MIB, end - file.tell()))):
        hasher.update(block)
    if file.read() != hasher.digest():
        raise _damaged(path)
    places: dict[int, list[tuple[int, int]]] = {kind: [] for kind in Kind}
    offset = len(first_line)
    while offset < end:
        kind, size = _HEADER.unpack(os.pread(file.fileno(), _HEADER.size, offset))
        offset += _HEADER.size + size
        if kind not in places or offset > end:
            raise _damaged(path)
        places[kind].append((offset - size, size))
    return places


def _damaged(path: Path) -> StorageError:
    return StorageError(f"the backup {path} is damaged or cut short. Use another copy.")
