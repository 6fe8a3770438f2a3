"""A disk in memory that loses or tears what was not synced when it crashes."""

from random import Random

_ROOM_BYTES = 100


class SimulatedDisk:
    def __init__(self) -> None:
        self.files: dict[str, bytearray] = {}
        self._synced: dict[str, int] = {}
        self._listed: set[str] = set()
        """The names that the folder's last sync covered."""
        self._reserved: set[str] = set()
        self._overwritten: dict[str, tuple[int, bytes]] = {}
        """Where each file was first written over since its last sync, and what stood there."""

    def names(self) -> list[str]:
        return sorted(self.files)

    def size(self, name: str) -> int:
        return len(self.files.get(name, b""))

    def read(self, name: str, offset: int, size: int) -> bytes:
        return bytes(self.files.get(name, b"")[offset : offset + size])

    def append(self, name: str, data: bytes) -> None:
        self.files.setdefault(name, bytearray()).extend(data)

    def overwrite(self, name: str, offset: int, data: bytes) -> None:
        self._overwritten.setdefault(name, (offset, self.read(name, offset, len(data))))
        self.files.setdefault(name, bytearray())[offset : offset + len(data)] = data

    def reserve(self, name: str, size: int) -> None:
        self._reserved.add(name)

    def truncate(self, name: str, size: int) -> None:
        del self.files.setdefault(name, bytearray())[size:]
        self._synced[name] = min(size, self._synced.get(name, 0))

    def delete(self, name: str) -> None:
        del self.files[name]
        self._synced.pop(name, None)

    def sync(self, name: str) -> None:
        self._synced[name] = self.size(name)
        self._overwritten.pop(name, None)

    def sync_names(self) -> None:
        self._listed = set(self.files)

    def crash(self, random: Random) -> None:
        """Of each file's unsynced tail, keep all, none, a start, or all but a hole.

        Room that was reserved then shows as zeros, and what was written in place may be undone.
        """
        while self._overwritten:
            name, (offset, old) = self._overwritten.popitem()
            if name in self.files and random.random() < 0.5:
                self.files[name][offset : offset + len(old)] = old
        for name, data in list(self.files.items()):
            synced, fate = self._synced.get(name, 0), random.randrange(5)
            if name not in self._listed and random.random() < 0.5:
                self.delete(name)
            elif synced < len(data) and fate > 0:
                cut = synced if fate < 3 else random.randrange(synced, len(data))
                if fate == 4:
                    hole = min(len(data) - cut, random.randint(1, 64))
                    data[cut : cut + hole] = bytes(hole)
                else:
                    del data[cut:]
            if name in self._reserved:
                data.extend(bytes(_ROOM_BYTES))
        self._reserved.clear()
