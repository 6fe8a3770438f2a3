"""Load from threads, through `connect_sync`."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from time import perf_counter

import pbftnet
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.workloads import Pool


class ThreadLoad(Load):
    """A thread for each call in flight."""

    def __init__(self, clients: Sequence[pbftnet.SyncClient], pool: Pool, timeout: float) -> None:
        super().__init__((), pool, timeout)
        self._blocking = clients

    def closed_loop(self, inflight: int) -> AbstractAsyncContextManager[Recorder]:
        return self._running(
            lambda recorder, _: (
                self._in_a_thread(client, recorder)
                for client in self._blocking
                for _ in range(inflight)
            )
        )

    async def _in_a_thread(self, client: pbftnet.SyncClient, recorder: Recorder) -> None:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)

        def call_in_turn() -> int:
            started, rejected = perf_counter(), 0
            while self._is_running:
                entry = is_query, request = next(self._entries)
                try:
                    (client.query if is_query else client.submit)(request, self._timeout)
                except pbftnet.ApplicationError:
                    rejected += 1
                except pbftnet.OutcomeUnknown:
                    waited_s, started = perf_counter() - started, perf_counter()
                    loop.call_soon_threadsafe(self._give_up, entry, recorder, waited_s)
                    continue
                now = perf_counter()
                recorder.from_threads.append((now, now - started))
                started = now
            return rejected

        try:
            rejected = await loop.run_in_executor(thread, call_in_turn)
            self.rejected += rejected
        finally:
            thread.shutdown(wait=False)
