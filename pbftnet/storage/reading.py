"""Looking at a data folder without changing it, while its node is stopped or running."""

import os
from contextlib import suppress
from pathlib import Path
from typing import override

from pbftnet.storage.disk import FolderDisk
from pbftnet.storage.extent import EXTENT, read_extent
from pbftnet.storage.log import SEGMENT, numbered, segment_name
from pbftnet.storage.store import SNAPSHOT


class ReadOnlyDisk(FolderDisk):
    """A folder that is only looked at. What opening its log would mend is left as it is."""

    _FLAGS = os.O_RDONLY

    @override
    def overwrite(self, name: str, offset: int, data: bytes) -> None:
        pass

    @override
    def truncate(self, name: str, size: int) -> None:
        pass

    @override
    def sync(self, name: str) -> None:
        pass

    @override
    def sync_names(self) -> None:
        pass


class PinnedDisk(ReadOnlyDisk):
    """A running node's folder, as it was at its latest sync.

    The files are held open, since the node deletes old ones, and the log ends at the extent.
    """

    _MOST_OPEN_FILES = 2**20

    def __init__(self, folder: Path, secret: bytes) -> None:
        super().__init__(folder)
        self._names: list[str] = []
        self._extent = b""
        while self._names != (names := self._list()):
            self.close()
            self._names = names
            with suppress(FileNotFoundError):
                self._extent = super().read(EXTENT, 0, 512) if EXTENT in names else b""
                for name in names:
                    self._open(name)
        if extent := read_extent(self, secret):
            for start in numbered(self):
                name = segment_name(start)
                if start > extent.end:
                    self._names.remove(name)
                else:
                    self._sizes[name] = min(self.size(name), extent.end - start)

    @override
    def names(self) -> list[str]:
        return self._names

    @override
    def read(self, name: str, offset: int, size: int) -> bytes:
        return self._extent if name == EXTENT else super().read(name, offset, size)

    def _list(self) -> list[str]:
        return [name for name in super().names() if name.startswith((EXTENT, SEGMENT, SNAPSHOT))]
