"""A node's data folder: whose it is, whether it is whole, and that one process uses it."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from filelock import FileLock, Timeout

from pbftnet.errors import StorageError
from pbftnet.storage.disk import FolderDisk
from pbftnet.storage.log import numbered, segment_name

FORMAT = 1
_MARK = "mark.json"
_LOCK = "lock"
_Hex32 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class _Versioned(msgspec.Struct):
    format: int


class Mark(_Versioned):
    public_key: _Hex32
    secret: _Hex32
    votes: bool
    """False where the node found its folder gone, and with it the record of its promises."""


def create_data_folder(path: Path, public_key: bytes) -> None:
    """Mark a new folder for a key that has never been used. Only such a node may vote."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise StorageError(f"{path} is not empty, so it cannot be a new node's data folder")
    _mark(path, public_key, votes=True)


def lock_data_folder(path: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(path / _LOCK, timeout=0, thread_local=False).acquire()
    except Timeout:
        raise StorageError(
            f"{path} is in use. Is this node running already? See `pbftnet status`."
        ) from None


@contextmanager
def open_data_folder(path: Path, public_key: bytes) -> Iterator[tuple[FolderDisk, Mark]]:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_data_folder(path), closing(FolderDisk(path)) as disk:
        mark = _read_mark(path) if (path / _MARK).exists() else None
        if mark is not None and mark.public_key != public_key.hex():
            raise StorageError(
                f"{path} belongs to another node or committee: it was made for another key. "
                "Put this node's own data folder there."
            )
        if mark is None or not numbered(disk):
            _set_aside(path)
            mark = _mark(path, public_key, votes=False)
        yield disk, mark


def _read_mark(path: Path) -> Mark:
    text = (path / _MARK).read_bytes()
    try:
        format = msgspec.json.decode(text, type=_Versioned).format
        if format != FORMAT:
            raise StorageError(f"{path} has format {format}, which needs a newer pbftnet")
        return msgspec.json.decode(text, type=Mark)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StorageError(f"{path / _MARK} is damaged: {error}") from None


def _set_aside(path: Path) -> None:
    if remains := [each for each in path.iterdir() if each.is_file() and each.name != _LOCK]:
        aside = Path(tempfile.mkdtemp(prefix="unusable-", dir=path))
        for each in remains:
            each.rename(aside / each.name)


def _mark(path: Path, public_key: bytes, votes: bool) -> Mark:
    mark = Mark(FORMAT, public_key.hex(), secrets.token_hex(32), votes)
    draft = f"{_MARK}.new"
    with closing(FolderDisk(path)) as disk, closing(FolderDisk(path.parent)) as parent:
        disk.truncate(segment_name(0), 0)
        disk.append(draft, msgspec.json.encode(mark) + b"\n")
        disk.sync(draft)
        (path / draft).replace(path / _MARK)
        disk.sync_names()
        parent.sync_names()
    return mark
