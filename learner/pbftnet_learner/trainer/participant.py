"""What a trainer and a publisher's guide both do: open a round's model, and make an update of it.

An update is sealed and written to the journal, then named on the chain, and only after the round
has closed put in the store.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

import pbftnet
from pbftnet_chain import (
    ChainKey,
    ChainUnavailable,
    Meta,
    ModelStore,
    RoundStatus,
    RpcError,
    StoreError,
    Task,
    Unconfirmed,
    cid_of,
    open_meta,
    open_store,
    retry_forever,
)
from pbftnet_chain.sealing import FileKey, member_keys, seal
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.sealed import REFERENCE, update_label
from pbftnet_learner.model_reader import ModelReader
from pbftnet_learner.trainer.journal import Entry, Journal, open_journal
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics
from pbftnet_learner.trainer.own_update import checked_update
from pbftnet_learner.watching import Watch, log, watch_task
from pbftnet_learner.weights import read_base

type PathLike = str | os.PathLike[str]

OUTAGES = (ChainUnavailable, RpcError, Unconfirmed, StoreError)
RECHECK_POLLS = 300
"""A reorg can drop a transaction without changing the phase."""


class Participant:
    """Many may share one `watch`. The learner is only ever called through `executor`."""

    def __init__(
        self,
        meta: Meta,
        watch: Watch,
        store: ModelStore,
        journal: Journal,
        learner: Learner,
        *,
        key: ChainKey,
        author: str,
        executor: Executor | None = None,
    ) -> None:
        self.watch = watch
        self.task = watch.task
        self.store = store
        self.key = key
        self.entry = journal.read()
        """The last update that it made."""
        self.is_ready = False
        """Whether the learner has accepted the task's model."""
        self._meta = meta
        self._journal = journal
        self._learner = learner
        self._author = author
        self._executor = executor
        self._models = ModelReader(watch.task, store, key)
        self._published: str | None = None

    async def open_model(self, cid: str, plain_cid: str, *, timeout: float = 60) -> Model:
        """The first call checks that the learner can train it, and restores the learner's state."""
        plain = await self._models.read(cid, plain_cid, timeout=timeout)
        model = await asyncio.to_thread(read_base, plain)
        if not self.is_ready:
            assignment = self._assignment(model, min(self.watch.status.round, self._rounds))
            await self._call(partial(self._learner.check, assignment))
            await self._restore()
            self.is_ready = True
        return model

    async def evaluate(self, model: Model, round: int) -> Metrics:
        """Of the model that `round` starts from."""
        assignment = self._assignment(model, round)
        return await self._call(partial(self._learner.evaluate, assignment))

    def entry_for(self, status: RoundStatus) -> Entry | None:
        """The update that it has already made for this round."""
        entry = self.entry
        return (
            entry if entry and (entry.round, entry.base) == (status.round, status.model) else None
        )

    async def make_update(self, status: RoundStatus, base: Model) -> Entry:
        plain, saved = await self._call(partial(self._train, status, base))
        # Read after the training, so that a member who has left in the meantime gets no key.
        seen = await retry_forever(
            partial(self._meta.view, confirmed=False), "sealing the update", OUTAGES, log=log
        )
        key, readers = FileKey(update_label(status, self._author)), member_keys(seen.committee)
        sealed = await asyncio.to_thread(seal, plain, key, readers.values())
        cid = await asyncio.to_thread(cid_of, sealed)
        await retry_forever(self._release, "releasing the last update", OUTAGES, log=log)
        # On disk before the chain names it: a file that is named and then withheld is a fault.
        return await self._write(Entry(status.round, status.model, cid, sealed, saved))

    async def publish(self, entry: Entry) -> None:
        if self._published != entry.cid:
            await self.store.put(entry.update)
            self._published = entry.cid
            kind = "reference" if self._author == REFERENCE else "update"
            log.info("round %d: published the %s", entry.round, kind)

    async def finish(self) -> None:
        """Drop the last update, from the store and from the journal."""
        if not self.is_ready:
            await self._restore()  # Its owner may want to read it, say for the privacy spent.
        await retry_forever(self._release, "releasing the last update", OUTAGES, log=log)
        if self.entry is not None and self.entry.update:
            await self._write(replace(self.entry, update=b""))

    @property
    def _rounds(self) -> int:
        return max(self.watch.status.last_round, 1)

    def _assignment(self, model: Model, round: int) -> Assignment:
        return Assignment.of(model, round, self._rounds, self.task.settings.extra)

    def _train(self, status: RoundStatus, base: Model) -> tuple[bytes, bytes]:
        trained = self._learner.fit(self._assignment(base, status.round))
        update = checked_update(
            base, trained, author=self._author, task=status.task, round=status.round
        )
        return update, self._learner.save()

    async def _restore(self) -> None:
        if self.entry is not None:
            await self._call(partial(self._learner.load, self.entry.learner))

    async def _write(self, entry: Entry) -> Entry:
        await asyncio.to_thread(self._journal.write, entry)
        self.entry = entry
        return entry

    async def _release(self) -> None:
        if self.entry is not None:
            await self.store.release(self.entry.cid)

    async def _call[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, work)


@contextlib.asynccontextmanager
async def open_participant(
    task: str,
    learner: Learner,
    *,
    key: ChainKey | PathLike,
    config: pbftnet.Config | PathLike,
    state: PathLike | None,
    executor: Executor | None,
    author: str | None = None,
) -> AsyncIterator[Participant]:
    """`author` names its updates; by default it is the key's address."""
    config = config if isinstance(config, pbftnet.Config) else pbftnet.load_config(config)
    key = key if isinstance(key, ChainKey) else await asyncio.to_thread(ChainKey.load, key)
    folder = config.folder / "trainer" if state is None else Path(state)
    author = author or key.address
    async with open_meta(config) as meta, open_store(config, user=key.address) as store:
        await meta.check()
        await meta.check_current()
        found = await meta.task(task)
        if found.version != Task.version:
            raise pbftnet.ConfigError(
                f"{found.address} is a task of pbftnet 0.1, whose rounds this release does not "
                "run. `pbftnet claim` collects what it has paid."
            )
        async with watch_task(found) as watch:
            with open_journal(folder, found.address, author) as journal:
                yield Participant(
                    meta, watch, store, journal, learner, key=key, author=author, executor=executor
                )
