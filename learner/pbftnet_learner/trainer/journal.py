"""What a trainer or a guide keeps on disk for a task: its last update, and its learner's state."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import msgspec

import pbftnet


class Entry(msgspec.Struct, frozen=True):
    round: int
    base: str
    """The CID of the model that it was trained from."""
    cid: str
    update: bytes
    """The sealed file; empty once the task has ended."""
    learner: bytes
    format: Literal[1] = 1


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Entry | None:
        with _errors(self.path):
            if not self.path.exists():
                return None
            try:
                return msgspec.msgpack.decode(self.path.read_bytes(), type=Entry)
            except msgspec.DecodeError:
                raise pbftnet.StorageError(
                    f"{self.path} is damaged, or from a later pbftnet. Upgrade, or move it away "
                    "to start afresh; an update that was bid on but not published is then lost."
                ) from None

    def write(self, entry: Entry) -> None:
        with _errors(self.path):
            data = msgspec.msgpack.encode(entry)
            pbftnet.write_atomically(self.path, data, mode=0o600, replace=True)


@contextlib.contextmanager
def open_journal(folder: Path, task: str, author: str) -> Iterator[Journal]:
    path = folder / task / f"{author}.state"
    lock = filelock.FileLock(path.with_suffix(".lock"), timeout=0)
    with _errors(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise pbftnet.StorageError(
                f"another process is using {path} for this task. Stop that one first."
            ) from None
    try:
        yield Journal(path)
    finally:
        lock.release()


@contextlib.contextmanager
def _errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise pbftnet.StorageError(f"cannot use {path}: {error.strerror}.") from error
