"""A node's data folder: whose it is, whether it is whole, and that one process uses it."""

import fcntl
import os
import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from pbftnet.errors import StorageError
from pbftnet.files import sync_folder, write_atomically
from pbftnet.forks import keep_from_forks
from pbftnet.protocol.wire.encoding import digest_of
from pbftnet.storage.disk import FolderDisk
from pbftnet.storage.extent import EXTENT, damage
from pbftnet.storage.log import SEGMENT, Log, segment_name
from pbftnet.storage.reading import PinnedDisk, ReadOnlyDisk
from pbftnet.storage.store import SNAPSHOT

FORMAT = 2
_MARK = "mark.json"
_LOCK = "lock"
_Hex32 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]


class Mark(_Versioned, forbid_unknown_fields=True):
    public_key: _Hex32
    secret: _Hex32
    votes: bool
    """False where the node found its folder gone, and with it the record of its promises."""
    checksum: str = ""

    @property
    def due_checksum(self) -> str:
        fields = (self.format, self.public_key, self.secret, self.votes)
        return digest_of("mark", *fields).hex() if self.format > 1 else ""


def is_used(path: Path) -> bool:
    """Whether a new node cannot have this folder. A fresh volume with a lost+found is unused."""
    if not path.is_dir():
        return os.path.lexists(path)
    return (path / _MARK).exists() or has_history(path)


def create_data_folder(path: Path, public_key: bytes) -> None:
    """Mark a new folder for a key that has never been used. Only such a node may vote."""
    if is_used(path):
        raise StorageError(f"{path} is in use, so it cannot be a new node's data folder")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _begin(path, public_key, votes=True)


@contextmanager
def lock_data_folder(path: Path, *, to_write: bool = True) -> Iterator[None]:
    with (path / _LOCK).open("ab" if to_write else "rb") as file:
        keep_from_forks(file.fileno())
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if to_write else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "Is this node running already? See `pbftnet status`."
            advice = advice if to_write else "Stop its node first."
            raise StorageError(f"{path} is in use. {advice}") from None
        yield


@contextmanager
def open_data_folder(path: Path, public_key: bytes) -> Iterator[tuple[FolderDisk, Mark]]:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_data_folder(path), closing(FolderDisk(path)) as disk:
        mark = _read_mark(path) if is_used(path) else _begin(path, public_key, votes=False)
        if mark.public_key != public_key.hex():
            raise StorageError(
                f"{path} belongs to another node or committee: it was made for another key. "
                "Put this node's own data folder there."
            )
        yield disk, mark if mark.format == FORMAT else _adopt(path, mark)


@contextmanager
def read_data_folder(path: Path, *, must_be_stopped: bool) -> Iterator[tuple[FolderDisk, Mark]]:
    """Nothing in it is changed."""
    if not (path.is_dir() and is_used(path)):
        raise StorageError(f"{path} is not a node's data folder, such as data/0")
    needs_lock = must_be_stopped and (path / _LOCK).exists()
    lock = lock_data_folder(path, to_write=False) if needs_lock else nullcontext()
    with lock:
        mark = _read_mark(path)
        is_running = not must_be_stopped and _is_locked(path)
        disk = PinnedDisk(path, bytes.fromhex(mark.secret)) if is_running else ReadOnlyDisk(path)
        with closing(disk):
            yield disk, mark


def _is_locked(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), lock_data_folder(path, to_write=False):
            pass
    except StorageError:
        return True
    return False


def has_history(path: Path) -> bool:
    files = (each for each in path.iterdir() if each.name.startswith((SEGMENT, SNAPSHOT)))
    return any(each.stat().st_size for each in files)


def _read_mark(path: Path) -> Mark:
    try:
        text = (path / _MARK).read_bytes()
        format = msgspec.json.decode(text, type=_Versioned).format
        if format > FORMAT:
            raise StorageError(f"{path} has format {format}, which needs a newer pbftnet")
        mark = msgspec.json.decode(text, type=Mark)
    except FileNotFoundError:
        raise damage(f"{path / _MARK} is missing") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damage(f"{path / _MARK} is damaged ({error})") from None
    if mark.checksum != mark.due_checksum:
        raise damage(f"{path / _MARK} is damaged")
    if mark.format == FORMAT and not (path / EXTENT).exists():
        raise damage(f"{path / EXTENT} is missing")
    return mark


def _begin(path: Path, public_key: bytes, votes: bool) -> Mark:
    (path / segment_name(0)).touch(mode=0o600)
    # A mounted volume's parent may be closed to this user, and has nothing to sync.
    with suppress(PermissionError):
        sync_folder(path.parent)
    return _adopt(path, Mark(FORMAT, public_key.hex(), secrets.token_hex(32), votes))


def _adopt(path: Path, mark: Mark) -> Mark:
    """Bring a new or older folder to this format, once its log has proved to be whole."""
    (path / EXTENT).unlink(missing_ok=True)  # An attempt that was cut short may have left one.
    with closing(FolderDisk(path)) as disk:
        deque(Log(disk, bytes.fromhex(mark.secret)).recover(), maxlen=0)
    mark = replace(mark, format=FORMAT)
    mark.checksum = mark.due_checksum
    write_atomically(path / _MARK, msgspec.json.encode(mark) + b"\n", mode=0o600, replace=True)
    return mark
