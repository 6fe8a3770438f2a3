"""One folder of files, as the log needs it. The simulator supplies another that can crash."""

import fcntl
import os
import sys
from pathlib import Path
from typing import Protocol


class Disk(Protocol):
    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str, offset: int, size: int) -> bytes: ...

    def append(self, name: str, data: bytes) -> None: ...

    def reserve(self, name: str, size: int) -> None:
        """If appends have used up the room past the end, make that much more.

        The room holds zeros, which a later process takes for the file's own.
        """

    def truncate(self, name: str, size: int) -> None:
        """Creates the file if it is absent."""

    def delete(self, name: str) -> None: ...

    def sync(self, name: str) -> None:
        """This, `sync_names` and `delete` may run in another thread, beside reads and appends."""

    def sync_names(self) -> None: ...


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(descriptor)


class FolderDisk:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptors: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        """Without the room that was reserved."""

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir())

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = os.fstat(self._open(name)).st_size
        return self._sizes[name]

    def read(self, name: str, offset: int, size: int) -> bytes:
        return os.pread(self._open(name), size, offset)

    def append(self, name: str, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self._open(name), rest, self.size(name))
            self._sizes[name] += written
            rest = rest[written:]

    def reserve(self, name: str, size: int) -> None:
        # Not fallocate: a block's first write would still change metadata, which slows its sync.
        descriptor, end = self._open(name), self.size(name)
        if os.lseek(descriptor, 0, os.SEEK_END) <= end:
            os.pwrite(descriptor, bytes(size), end)

    def truncate(self, name: str, size: int) -> None:
        os.ftruncate(self._open(name), size)
        self._sizes[name] = size

    def delete(self, name: str) -> None:
        (self._folder / name).unlink()
        self._sizes.pop(name, None)
        if name in self._descriptors:
            os.close(self._descriptors.pop(name))

    def sync(self, name: str) -> None:
        _sync(self._open(name))

    def sync_names(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _open(self, name: str) -> int:
        descriptor = self._descriptors.get(name)
        if descriptor is None:
            flags = os.O_RDWR | os.O_CREAT
            descriptor = self._descriptors[name] = os.open(self._folder / name, flags, 0o600)
        return descriptor
