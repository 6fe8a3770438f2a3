"""Following a task on a chain that comes and goes, for members and trainers alike."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import pbftnet
from pbftnet_chain import Phase, RoundStatus, Task

log = logging.getLogger("pbftnet.learner")

_RETRY_S = 0.5
_LONGEST_RETRY_S = 5.0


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

    async def moved_on(self, seen: RoundStatus, timeout: float | None = None) -> None:
        """Wait for another round or phase, or for a reorg to change what the round holds."""
        await self.changed.until(lambda: _position(self.status) != _position(seen), timeout)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self.poll_seconds)
            self.status = await persevere(self.task.status, f"reading task {self.task.address}")
            self.changed.notify()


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


async def persevere[Result](
    action: Callable[[], Awaitable[Result]],
    doing: str,
    passing: tuple[type[Exception], ...] = (Exception,),
) -> Result:
    """Repeat `action` until it works. Each new complaint is logged once."""
    complaint, pause = None, _RETRY_S
    while True:
        try:
            return await action()
        except passing as raised:
            error = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if str(error) != complaint:
                unexpected = not isinstance(error, pbftnet.PbftnetError)
                log.warning("%s must wait: %s", doing, error, exc_info=unexpected)
            complaint = str(error)
        await asyncio.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_RETRY_S)


def _position(status: RoundStatus) -> tuple[object, ...]:
    closed = status.uploads_digest if status.phase is Phase.CLOSED else None
    return status.round, status.phase, status.model, status.verdict, closed
