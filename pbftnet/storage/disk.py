"""One folder of files, as the log needs it. The simulator supplies another that can crash."""

import os
from pathlib import Path
from typing import Protocol

from pbftnet.files import sync_file, sync_folder


class Disk(Protocol):
    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str, offset: int, size: int) -> bytes: ...

    def append(self, name: str, data: bytes) -> None: ...

    def overwrite(self, name: str, offset: int, data: bytes) -> None:
        """Write in place. A crash leaves each sector of 512 bytes either old or new."""

    def reserve(self, name: str, size: int) -> None:
        """If appends have used up the room past the end, make that much more.

        The room holds zeros, which a later process takes for the file's own.
        """

    def truncate(self, name: str, size: int) -> None:
        """Creates the file if it is absent."""

    def delete(self, name: str) -> None: ...

    def sync(self, name: str) -> None:
        """This, `sync_names`, `overwrite` and `delete` may run in another thread."""

    def sync_names(self) -> None: ...


class _OpenFile:
    """Closes with its last reference, so that neither thread closes it under the other."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self) -> None:
        os.close(self.descriptor)

    def write(self, offset: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]


class FolderDisk:
    """Keeps only a few files open, however long the log."""

    _FLAGS = os.O_RDWR | os.O_CREAT
    _MOST_OPEN_FILES = 8

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, _OpenFile] = {}
        """The one used longest ago comes first."""
        self._sizes: dict[str, int] = {}
        """Without the room that was reserved."""

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir())

    def size(self, name: str) -> int:
        if name not in self._sizes:
            file = self._open(name)
            self._sizes[name] = os.fstat(file.descriptor).st_size
        return self._sizes[name]

    def read(self, name: str, offset: int, size: int) -> bytes:
        file = self._open(name)
        return os.pread(file.descriptor, size, offset)

    def append(self, name: str, data: bytes) -> None:
        self._open(name).write(self.size(name), data)
        self._sizes[name] += len(data)

    def overwrite(self, name: str, offset: int, data: bytes) -> None:
        self._open(name).write(offset, data)
        if name in self._sizes:
            self._sizes[name] = max(self._sizes[name], offset + len(data))

    def reserve(self, name: str, size: int) -> None:
        # Not fallocate: a block's first write would still change metadata, which slows its sync.
        file, end = self._open(name), self.size(name)
        if os.lseek(file.descriptor, 0, os.SEEK_END) <= end:
            os.pwrite(file.descriptor, bytes(size), end)

    def truncate(self, name: str, size: int) -> None:
        file = self._open(name)
        os.ftruncate(file.descriptor, size)
        self._sizes[name] = size

    def delete(self, name: str) -> None:
        (self._folder / name).unlink()
        self._sizes.pop(name, None)
        self._files.pop(name, None)

    def sync(self, name: str) -> None:
        file = self._open(name)
        sync_file(file.descriptor)

    def sync_names(self) -> None:
        sync_folder(self._folder)

    def close(self) -> None:
        self._files.clear()

    def _open(self, name: str) -> _OpenFile:
        file = self._files.pop(name, None)
        if file is None:
            for stale in list(self._files)[: 1 - self._MOST_OPEN_FILES]:
                self._files.pop(stale, None)
            file = _OpenFile(os.open(self._folder / name, self._FLAGS, 0o600))
        self._files[name] = file
        return file
