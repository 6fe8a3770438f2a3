"""Reading the tasks from the chain and the store, with no key."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from pbftnet import Config
from pbftnet_chain import ChainSettings, Meta, RoundState, StoreError, Task, open_meta, open_store
from pbftnet_cli.dashboard.readings import Reading
from pbftnet_cli.dashboard.tasks import TaskRecord, describe_task
from pbftnet_learner import RoundReport, read_rounds

_SHORTEST_PERIOD_S = 0.5
_LONGEST_PAUSE_S = 60.0
_VERDICT_TIMEOUT_S = 3.0


class ChainFeed:
    def __init__(
        self, settings: ChainSettings, stack: AsyncExitStack, group: asyncio.TaskGroup
    ) -> None:
        self._settings = settings
        self._stack = stack
        self._group = group
        self._meta: Meta | None = None
        self._addresses: list[str] = []
        self._searches = _Searches()
        self._listing = Reading(self._read_listing, _SHORTEST_PERIOD_S, group)
        self._tasks: dict[str, Reading[TaskRecord]] = {}

    async def overview(self) -> dict[str, Any]:
        await self._listing.refresh()
        return (self._listing.value or {}) | {"error": self._listing.error}

    async def task(self, address: str, round: int | None) -> dict[str, Any] | None:
        """None for an address that the overview has not listed."""
        if self._meta is None or address not in self._addresses:
            return None
        if (reading := self._tasks.get(address)) is None:
            read = _TaskReader(self._meta, address).read
            reading = self._tasks[address] = Reading(read, self._listing.period_s, self._group)
        await reading.refresh()
        shown = describe_task(reading.value, round) if reading.value else {}
        return shown | {"error": reading.error}

    async def _read_listing(self) -> dict[str, Any]:
        if (meta := self._meta) is None:
            # Here, and not at the start, since opening may need a chain that is down.
            meta = self._meta = await self._stack.enter_async_context(open_meta(self._settings))
            self._listing.period_s = max(_SHORTEST_PERIOD_S, 2 * meta.chain.poll_seconds)
        unfinished = set(await meta.open_tasks())
        if self._searches.is_due(unfinished):
            await meta.check()
            self._addresses = await meta.all_tasks()
            self._searches.note(unfinished)
        tasks = [{"address": each, "open": each in unfinished} for each in self._addresses]
        return {"id": meta.chain.id, "tasks": tasks}


@asynccontextmanager
async def follow_chain(config: Config) -> AsyncIterator[ChainFeed]:
    settings = ChainSettings.of(config)
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        yield ChainFeed(settings, stack, group)
        group.cancel()


class _TaskReader:
    def __init__(self, meta: Meta, address: str) -> None:
        self._meta = meta
        self._address = address
        self._task: Task | None = None
        self._searches = _Searches()
        self._metrics: dict[int, dict[str, float]] = {}
        self._rounds: list[RoundReport] = []
        self._last_verdict: str | None = None
        self._store_error: str | None = None

    async def read(self) -> TaskRecord:
        task = self._task = self._task or await self._meta.task(self._address)
        state, funds = await task.state(), await task.funds()
        position = state.round, state.phase, state.verdict, state.reference
        if self._searches.is_due(position):
            self._metrics = await task.metrics()
            await self._read_rounds(task, state)
            self._searches.note(position)
        return TaskRecord(task, state, funds, self._metrics, self._rounds, self._store_error)

    async def _read_rounds(self, task: Task, state: RoundState) -> None:
        is_current = (len(self._rounds), self._last_verdict) == (state.round - 1, state.verdict)
        if is_current and not self._store_error and not any(r.problem for r in self._rounds):
            return
        try:
            async with open_store(self._meta.chain.settings, user="reader") as store:
                self._rounds = await read_rounds(task, store, timeout=_VERDICT_TIMEOUT_S)
            self._last_verdict, self._store_error = state.verdict, None
        except StoreError as error:
            self._store_error = str(error)


class _Searches:
    """Paces a costly search: at once when a cheap read has changed, and ever more seldom after."""

    def __init__(self) -> None:
        self._seen: object = None
        self._changed_at = self._next_at = -math.inf

    def is_due(self, seen: object) -> bool:
        return seen != self._seen or time.monotonic() >= self._next_at

    def note(self, seen: object) -> None:
        now = time.monotonic()
        if seen != self._seen:
            self._seen, self._changed_at = seen, now
        self._next_at = now + min(now - self._changed_at, _LONGEST_PAUSE_S)
