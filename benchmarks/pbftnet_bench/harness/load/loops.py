"""Closed-loop and open-loop load, through the public client.

load = Load([client], payload_pool(128))
async with load.closed_loop(inflight=1000) as recorder:
    await asyncio.sleep(5)
print(recorder.ops_per_second(), recorder.percentile_ms(99), load.write_counts())
"""

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from time import perf_counter
from typing import Any, Protocol

import pbftnet
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.workloads import Pool

_FOLD_S = 0.05
_PACE_S = 0.001
_FILLING_PATIENCE_S = 300.0


class Caller(Protocol):
    """`pbftnet.Client` is one."""

    def submit(self, request: Any, timeout: float, /) -> Awaitable[Any]: ...
    def query(self, request: Any, timeout: float, /) -> Awaitable[Any]: ...


@dataclass
class WriteCounts:
    """What became of the writes, by their position in the pool."""

    acknowledged: Counter[int] = field(default_factory=Counter)
    unknown: Counter[int] = field(default_factory=Counter)


class Load:
    def __init__(self, clients: Sequence[Caller], pool: Pool, timeout: float = 30) -> None:
        self._clients = clients
        self._pool = pool
        self._timeout = timeout
        self._entries = cycle(pool)
        self._positions: dict[int, int] = {}
        self._is_running = False
        self._ended_calls = 0
        self._unknown: Counter[int] = Counter()
        self.rejected = 0
        """Calls that the application answered by raising. They ran, so they count as replies."""
        self.timed_out = 0
        self.unsent = 0
        """Calls of an open loop that fell due, but were still held back when it ended."""

    def closed_loop(self, inflight: int) -> AbstractAsyncContextManager[Recorder]:
        """For the length of the block, each client keeps `inflight` calls waiting."""
        return self._running(
            lambda recorder, _: (
                self._call_in_turn(client, recorder, None)
                for client in self._clients
                for _ in range(inflight)
            )
        )

    def open_loop(self, rate: float, most_waiting: int) -> AbstractAsyncContextManager[Recorder]:
        """Calls fall due at `rate` a second, and are timed from then, however late they leave."""
        return self._running(
            lambda recorder, tasks: [self._pace(rate, most_waiting, recorder, tasks)]
        )

    def write_counts(self) -> WriteCounts:
        """Call between loops."""
        rounds, rest = divmod(self._ended_calls, len(self._pool))
        writes = (at for at, (is_query, _) in enumerate(self._pool) if not is_query)
        sent = Counter({at: rounds + (at < rest) for at in writes})
        return WriteCounts(sent - self._unknown, self._unknown.copy())

    @asynccontextmanager
    async def _running(
        self,
        callers: Callable[[Recorder, asyncio.TaskGroup], Iterable[Coroutine[Any, Any, None]]],
        tunes_collector: bool = True,
    ) -> AsyncIterator[Recorder]:
        recorder, thresholds = Recorder(), gc.get_threshold()
        # The collector's pauses would be charged to the committee.
        gc.freeze()
        if tunes_collector:
            gc.set_threshold(1_000_000)
        folding = asyncio.create_task(_keep_folding(recorder))
        try:
            async with asyncio.TaskGroup() as tasks:
                self._is_running = True
                for caller in callers(recorder, tasks):
                    tasks.create_task(caller)
                yield recorder
                self._is_running = False
                recorder.end()
        finally:
            self._is_running = False
            folding.cancel()
            gc.set_threshold(*thresholds)
            gc.unfreeze()
        recorder.fold()
        self._ended_calls += recorder.replies

    async def _call_in_turn(self, client: Caller, recorder: Recorder, due: float | None) -> None:
        """One call after another until the loop ends; or, given when it was `due`, a single one."""
        submit, query, timeout = client.submit, client.query, self._timeout
        add_time, add_latency = recorder.times.append, recorder.latencies.append
        started = due or perf_counter()
        for entry in self._entries:
            is_query, request = entry
            try:
                await (query(request, timeout) if is_query else submit(request, timeout))
            except pbftnet.ApplicationError:
                self.rejected += 1
            except pbftnet.OutcomeUnknown:
                self._give_up(entry, recorder, perf_counter() - started)
                started = perf_counter()
                if due or not self._is_running:
                    return
                continue
            now = perf_counter()
            add_time(now)
            add_latency(now - started)
            if due or not self._is_running:
                return
            started = now

    def _give_up(self, entry: tuple[bool, Any], recorder: Recorder, waited_s: float) -> None:
        recorder.gave_up(waited_s)
        self.timed_out += 1
        self._ended_calls += 1
        if not entry[0]:
            self._positions = self._positions or {id(e): at for at, e in enumerate(self._pool)}
            self._unknown[self._positions[id(entry)]] += 1

    async def _pace(
        self, rate: float, most_waiting: int, recorder: Recorder, tasks: asyncio.TaskGroup
    ) -> None:
        origin, sent, timed_out_before = perf_counter(), 0, self.timed_out
        for client in cycle(self._clients):
            ended = recorder.replies + len(recorder.times) + self.timed_out - timed_out_before
            due = int((perf_counter() - origin) * rate) + 1
            allowed = min(due, ended + most_waiting)
            if not self._is_running:
                self.unsent += due - allowed
                return
            for number in range(sent, allowed):
                tasks.create_task(self._call_in_turn(client, recorder, origin + number / rate))
            sent = allowed
            await asyncio.sleep(_PACE_S)


async def submit_all(client: pbftnet.Client, requests: Iterable[Any], inflight: int) -> None:
    """Untimed: for filling a state, whose saving may hold calls up."""
    remaining = iter(requests)

    async def submit_in_turn(first: Any) -> None:
        await client.submit(first, _FILLING_PATIENCE_S)
        for request in remaining:
            await client.submit(request, _FILLING_PATIENCE_S)

    async with asyncio.TaskGroup() as tasks:
        for request in islice(remaining, inflight):
            tasks.create_task(submit_in_turn(request))


async def _keep_folding(recorder: Recorder) -> None:
    while True:
        await asyncio.sleep(_FOLD_S)
        recorder.fold()
