"""The files of one task that a member pins for a while.

An empty file in the member's data folder stands for each, so that it is released after a restart
too: `rounds/TASK/ROUND/CID` for updates and the rule's memory, and `models/TASK/CID` for models
and key files.
"""

import asyncio
import shutil
from collections.abc import Collection
from pathlib import Path

from pbftnet_chain import ModelStore, cid_of

_ROUNDS, _MODELS = "rounds", "models"


def pinned_tasks(data_folder: Path) -> set[str]:
    """Those of which something is still to be released."""
    return {path.name for kind in (_ROUNDS, _MODELS) for path in (data_folder / kind).glob("0x*")}


class PinnedFiles:
    def __init__(self, data_folder: Path, task: str, store: ModelStore) -> None:
        self.folder = data_folder / _ROUNDS / task
        """For all that lasts only until the task is finished."""
        self._models = data_folder / _MODELS / task
        self._store = store

    async def keep_for_round(self, round: int, data: bytes, cid: str | None = None) -> str:
        """The file must name its task and round, so that nothing else can need the same pin."""
        return await self._keep(self.folder / str(round), data, cid)

    async def keep_for_task(self, data: bytes, cid: str | None = None) -> str:
        return await self._keep(self._models, data, cid)

    async def release_before(self, round: int) -> None:
        for folder in list(self.folder.glob("[0-9]*")):
            if int(folder.name) < round:
                await self._release(folder)

    async def release_rounds(self) -> None:
        await self.release_before(1 << 32)
        await _remove(self.folder)

    async def release_models(self, *, but: Collection[str]) -> None:
        await self._release(self._models, but)

    async def keep_models_for_good(self) -> None:
        await _remove(self._models)

    async def _keep(self, folder: Path, data: bytes, cid: str | None) -> str:
        cid = cid or await asyncio.to_thread(cid_of, data)
        # No sync, which would hold up the log's: a restarted member pins what it needs anew.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / cid).touch(0o600)
        return await self._store.put(data, cid=cid)

    async def _release(self, folder: Path, but: Collection[str] = ()) -> None:
        for path in list(folder.glob("baf*")):
            if path.name not in but:
                await self._store.release(path.name)
        await _remove(folder)


async def _remove(folder: Path) -> None:
    if folder.exists():
        await asyncio.to_thread(shutil.rmtree, folder)
