"""Watchers of a key-value store, and how long after a put each of them hears of it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import perf_counter
from typing import Any

import pbftnet
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.workloads import Pool

_POLL_S = 0.02
_UNFOLDED_NOTICES = 5000


class Watchers:
    """Stands between the load and its one client, so the nth put must be the nth notice."""

    def __init__(self, writer: pbftnet.Client, clients: Sequence[pbftnet.Client]) -> None:
        self.recorder = Recorder()
        self._writer = writer
        self._clients = clients
        self._keys: list[str] = []
        self._times: list[float] = []
        self._heard = [0] * len(clients)
        self._misplaced = 0

    def submit(self, request: Any, timeout: float, /) -> Awaitable[Any]:
        self._keys.append(request[1])
        self._times.append(perf_counter())
        return self._writer.submit(request, timeout)

    def query(self, request: Any, timeout: float, /) -> Awaitable[Any]:
        return self._writer.query(request, timeout)

    @property
    def wrong(self) -> int:
        """How many notices were missing, repeated or out of place, over all watchers."""
        return self._misplaced + sum(abs(len(self._keys) - heard) for heard in self._heard)

    @asynccontextmanager
    async def watching(self, patience_s: float) -> AsyncIterator[None]:
        """Once the block has ended, waits for the last notices."""
        async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
            watches = [await stack.enter_async_context(each.watch()) for each in self._clients]
            following = [tasks.create_task(self._follow(*each)) for each in enumerate(watches)]
            yield
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    while min(self._heard) < len(self._keys):
                        await asyncio.sleep(_POLL_S)
            for task in following:
                task.cancel()
        self.recorder.fold()

    async def _follow(self, number: int, watch: pbftnet.Watch) -> None:
        recorder = self.recorder
        while notices := await watch.take():
            now, first = perf_counter(), self._heard[number]
            last = self._heard[number] = first + len(notices)
            if [notice.value[1] for notice in notices] != self._keys[first:last]:
                self._misplaced += len(notices)
            sent = self._times[first:last]
            recorder.times += [now] * len(sent)
            recorder.latencies += [now - at for at in sent]
            if len(recorder.times) > _UNFOLDED_NOTICES:
                recorder.fold()


class WatchedLoad(Load):
    """Puts, whose notices `watchers` time."""

    def __init__(self, watchers: Watchers, pool: Pool, timeout: float) -> None:
        super().__init__([watchers], pool, timeout)
        self.watchers = watchers

    @asynccontextmanager
    async def open_loop(self, rate: float, most_waiting: int) -> AsyncIterator[Recorder]:
        async with (
            self.watchers.watching(self._timeout),
            super().open_loop(rate, most_waiting) as recorder,
        ):
            recorder.in_step.append(self.watchers.recorder)
            yield recorder
