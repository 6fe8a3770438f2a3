"""Following a task on a chain that comes and goes, for members and trainers alike."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from pbftnet_chain import Phase, RoundStatus, Task, retry_forever

log = logging.getLogger("pbftnet.learner")

# After an outage, others need this long to notice that it is over.
_RECOVERY_S = 6.0
_LONGEST_NORMAL_POLL_S = 10.0


class Signal:
    """Wakes those who wait for a condition."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """False if the time ran out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._event.wait()
        return bool(condition())


class Watch:
    """A task's confirmed status, kept fresh by one poll however many wait on it."""

    def __init__(self, task: Task, status: RoundStatus) -> None:
        self.task = task
        self.status = status
        self.poll_seconds = task.contract.chain.poll_seconds
        self.changed = Signal()
        self.uptime_s = 0.0
        """A clock that stands still while the chain does not answer, and a little longer."""
        self.earliest_epoch = 0 if status.reader_count else status.epoch
        """No honest trainer has sealed this round's update for the members of an earlier one."""
        self._failed_at = -math.inf

    async def moved_on(self, seen: RoundStatus, timeout: float | None = None) -> None:
        """Wait for another round or phase, or for a reorg to change what the round holds."""
        await self.changed.until(lambda: _position(self.status) != _position(seen), timeout)

    async def _poll(self) -> None:
        while True:
            started = time.monotonic()
            await asyncio.sleep(self.poll_seconds)
            self._move_to(await retry_forever(self._read, f"task {self.task.address}", log=log))
            if started > self._failed_at + _RECOVERY_S:
                self.uptime_s += min(time.monotonic() - started, _LONGEST_NORMAL_POLL_S)
            self.changed.notify()

    def _move_to(self, status: RoundStatus) -> None:
        last, self.status = self.status, status
        if status.round < last.round:
            self.earliest_epoch = 0  # A reorg: that round's updates may be older.
        elif status.round > last.round or not last.reader_count:
            self.earliest_epoch = last.epoch

    async def _read(self) -> RoundStatus:
        try:
            return await self.task.status()
        except Exception:
            self._failed_at = time.monotonic()
            raise


@contextlib.asynccontextmanager
async def watch_task(task: Task) -> AsyncIterator[Watch]:
    watch = Watch(task, await task.status())
    async with running(watch._poll()):
        yield watch


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `work`, which handles its own errors, for the length of the block at most."""
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def _position(status: RoundStatus) -> tuple[object, ...]:
    closed = status.uploads_digest if status.phase is Phase.CLOSED else None
    return status.round, status.phase, status.model, status.verdict, closed
