"""The files that a member pins for a while: updates, and the rule's memory.

Each has a copy in the member's data folder. Scoring maps those copies instead of holding them in
memory, and after a restart they say which pins are still to be released.
"""

import asyncio
import secrets
from collections.abc import Collection
from pathlib import Path

from pbftnet_chain import ModelStore

_DRAFT = ".draft"


class Shelf:
    def __init__(self, folder: Path, store: ModelStore) -> None:
        self._folder = folder
        self._store = store

    async def keep(self, task: str, round: int, cid: str, data: bytes) -> Path:
        """The file must name its task and round, so that nothing else can need the same pin."""
        path = self._folder / task / str(round) / cid
        await asyncio.to_thread(_write, path, data)
        await self._store.put(data)
        return path

    async def release_before(self, task: str, round: int) -> None:
        for folder in list((self._folder / task).glob("*")):
            if folder.name.isdecimal() and int(folder.name) < round:
                await self._release(folder)

    async def release_all_but(self, tasks: Collection[str]) -> None:
        for folder in list(self._folder.glob("0x*")):
            if folder.name not in tasks:
                await self.release_before(folder.name, 1 << 32)
                folder.rmdir()

    async def _release(self, folder: Path) -> None:
        for path in list(folder.iterdir()):
            if path.suffix != _DRAFT:
                await self._store.release(path.name)
            await asyncio.to_thread(path.unlink)
        folder.rmdir()


def _write(path: Path, data: bytes) -> None:
    # No sync, which would hold up the log's: a restarted member fetches each file anew.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(secrets.token_hex(8) + _DRAFT)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
