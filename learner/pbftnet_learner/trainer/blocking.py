"""Training for programs and notebooks that know nothing of asyncio."""

import asyncio
import contextlib
import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any


class _CallingThread(Executor):
    """Runs jobs in the thread that calls `serve`, where Ctrl-C and debuggers reach them."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        return future

    def stop(self, _: object) -> None:
        self._jobs.put(None)

    def serve(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                future.set_result(job())


def run_blocking[Result](work: Callable[[Executor], Awaitable[Result]]) -> Result:
    """Run `work` in another thread, and the jobs that it gives its executor in this one."""
    here = _CallingThread()
    interrupt: Future[Callable[[], object]] = Future()

    async def run() -> Result:
        running = asyncio.ensure_future(work(here))
        interrupt.set_result(partial(running.get_loop().call_soon_threadsafe, running.cancel))
        return await running

    with ThreadPoolExecutor(1, "pbftnet-trainer") as network:
        result = network.submit(asyncio.run, run())
        try:
            result.add_done_callback(here.stop)
            here.serve()
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has ended by itself.
                interrupt.result()()
        return result.result()
