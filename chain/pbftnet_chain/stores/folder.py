"""A store in a folder."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from pbftnet import write_atomically
from pbftnet_chain.errors import StoreError
from pbftnet_chain.stores.stores import ModelStore

FOLDER_POLL_S = 0.05


class FolderStore(ModelStore):
    """For processes on one host. A file goes when the last of its users has released it."""

    def __init__(self, folder: Path, user: str) -> None:
        self.folder = folder
        self._marker = user.encode().hex()

    async def _fetch(self, cid: str, length: int, timeout: float) -> bytes | None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while True:
            if (self.folder / cid).is_file():
                if (data := await asyncio.to_thread(self._read, cid, length)) is not None:
                    return data
            elif loop.time() >= deadline:
                return None
            await asyncio.sleep(FOLDER_POLL_S)

    async def _pin(self, cid: str, data: bytes) -> None:
        await asyncio.to_thread(self._write, cid, data)

    async def _unpin(self, cid: str) -> None:
        await asyncio.to_thread(self._remove, cid)

    def _read(self, cid: str, length: int) -> bytes | None:
        path = self.folder / cid
        with self._errors(), contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            return file.read(min(length, path.stat().st_size))
        return None

    def _write(self, cid: str, data: bytes) -> None:
        with self._pins(cid) as pins:
            pins.mkdir(exist_ok=True)
            (pins / self._marker).touch()
            if self._read(cid, len(data) + 1) != data:
                write_atomically(self.folder / cid, data, mode=0o644, replace=True)

    def _remove(self, cid: str) -> None:
        with self._pins(cid) as pins:
            if not (pins / self._marker).exists():
                return
            (pins / self._marker).unlink()
            if not any(pins.iterdir()):
                (self.folder / cid).unlink(missing_ok=True)
                pins.rmdir()

    @contextlib.contextmanager
    def _pins(self, cid: str) -> Iterator[Path]:
        with self._errors():
            (self.folder / "pins").mkdir(parents=True, exist_ok=True)
            # One lock for each letter: few files, and writers seldom wait for each other.
            with FileLock(self.folder / "pins" / f"{cid[-2]}.lock"):
                yield self.folder / "pins" / cid

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot use the store {self.folder}: {error.strerror}.") from error
