"""Opening a task's models as its publisher or as one of its trainers."""

import asyncio

import pbftnet
from pbftnet_chain import ChainKey, FileInvalid, FileUnavailable, KeyFile, ModelStore, Task
from pbftnet_chain.sealing import BadSeal, FileKey, Lock, SealingKey, is_sealed, publishers_key
from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.sealed import (
    max_key_file_bytes,
    open_model,
    read_key_file,
    sealed_model,
)

_KEY_FILE_PATIENCE_S = 10.0


class KeyPending(pbftnet.PbftnetError):
    """No member has handed this account the key to the task's models."""


class ModelReader:
    """Finds the account's key to the models once, and opens any of them with it."""

    def __init__(self, task: Task, store: ModelStore, account: ChainKey) -> None:
        self._task = task
        self._store = store
        self._account = account
        self._key: FileKey | None = None
        self._lock: Lock | None = None
        self._useless: set[str] = set()

    async def read(self, cid: str, plain_cid: str, *, timeout: float = 60) -> bytes:
        """The plain file. Raises `KeyPending` until the members have answered an enrolment."""
        if self._key is None and self._lock is not None:
            # First, so that one who waits for the key does not download the model again and again.
            self._key = await self._find_key(self._lock)
        try:
            data = await self._store.get(cid, timeout=timeout)
        except FileInvalid as error:
            raise BadFile(f"the task's model cannot be used: {error}") from None
        return await self.open(data, plain_cid)

    async def open(self, data: bytes, plain_cid: str) -> bytes:
        file = sealed_model(data, self._task)
        self._lock = file.lock
        self._key = self._key or await self._find_key(file.lock)
        return await asyncio.to_thread(open_model, file, self._key, plain_cid)

    async def _find_key(self, lock: Lock) -> FileKey:
        if self._account.address == self._task.publisher:
            if (key := publishers_key(self._account, lock.label)).lock != lock:
                raise BadSeal("the model was not sealed with this publisher's key")
            return key
        files = [file for file in await self._task.key_files() if file.cid not in self._useless]
        # Side by side, since a faulty member's file may never come.
        searches = [asyncio.create_task(self._search(file, lock)) for file in files]
        try:
            for search in asyncio.as_completed(searches):
                if found := await search:
                    return found
        finally:
            for each in searches:
                each.cancel()
            await asyncio.gather(*searches, return_exceptions=True)
        raise KeyPending(
            f"{self._account.address} has no key to the models of task {self._task.address}. "
            "Only its publisher and its trainers get one; a new trainer gets it once the "
            "committee has seen it join."
        )

    async def _search(self, file: KeyFile, lock: Lock) -> FileKey | None:
        limit = max_key_file_bytes(file.count)
        try:
            data = await self._store.get(file.cid, max_bytes=limit, timeout=_KEY_FILE_PATIENCE_S)
        except FileInvalid, FileUnavailable:
            return None
        key = read_key_file(data, lock, SealingKey.of_account(self._account))
        if key is None:
            self._useless.add(file.cid)
        return key


async def fetch_model(
    task: Task,
    store: ModelStore,
    key: ChainKey | None,
    *,
    round: int | None = None,
    timeout: float = 60,
) -> bytes:
    """A task's newest model, or the one after `round`, as a plain safetensors file.

    `key` is the publisher's or a trainer's. The models of pbftnet 0.1 need none.
    """
    cid, plain_cid = await _model_cids(task, round)
    try:
        data = await store.get(cid, timeout=timeout)
    except FileUnavailable as error:
        status, release_time = await task.status(), await task.release_time()
        if cid == status.model or release_time is None or status.time < release_time:
            raise
        raise FileUnavailable(
            f"{error} Members keep only this task's final model by now."
        ) from None
    if cid == plain_cid and not is_sealed(data):
        return data
    if key is None:
        raise pbftnet.ConfigError(
            "this task's models are sealed. Give the key of its publisher or of one of its "
            "trainers, with --key."
        )
    return await ModelReader(task, store, key).open(data, plain_cid)


async def _model_cids(task: Task, round: int | None) -> tuple[str, str]:
    if round is None:
        status = await task.status()
        return status.model, status.plain_model
    history = await task.history()
    if not 0 <= round <= len(history):
        raise pbftnet.ConfigError(f"round {round} is not settled; {len(history)} rounds are.")
    if round == 0:
        return task.settings.initial_model, task.settings.plain_model
    return history[round - 1].model, history[round - 1].plain_model
