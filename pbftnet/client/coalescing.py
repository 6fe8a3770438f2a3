"""Letting the calls of threads or connections share bundles, as those of tasks do."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

_LONGEST_HOLD_S = 0.01
_QUIET_S = 0.001


@dataclass(slots=True)
class _Group:
    turns: list[asyncio.Future[None]] = field(default_factory=list)
    size: int = 0
    unfinished: int = 0


class Coalescer:
    """Starts calls in groups, each in one turn of the loop. A lone caller is never held.

    Calls that come while a group is in flight wait for it. Then they wait for that group's callers
    to come back, for as long as those keep coming. No call is held for over 10 ms.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sent, self._held = _Group(), _Group()
        self._expected = 0
        self._timer: asyncio.TimerHandle | None = None

    async def run[T](self, call: Callable[[], Coroutine[Any, Any, T]]) -> T:
        group, sent = self._held, self._sent
        group.size += 1
        group.unfinished += 1
        if sent.unfinished == sent.size:
            self._expected += 1  # Not one of the last group's callers, so one more.
        try:
            is_last = not sent.unfinished and group.size >= self._expected
            if is_last and group.size == 1:
                self._release()
            else:
                group.turns.append(turn := self._loop.create_future())
                if is_last:
                    self._release()
                elif self._timer is None:
                    self._check_later(self._loop.time() + _LONGEST_HOLD_S)
                await turn
            return await call()
        finally:
            group.unfinished -= 1

    def _check_later(self, deadline: float) -> None:
        size, was_idle = self._held.size, not self._sent.unfinished

        def check() -> None:
            if (was_idle and self._held.size == size) or self._loop.time() >= deadline:
                self._release()
            else:
                self._check_later(deadline)

        self._timer = self._loop.call_later(_QUIET_S, check)

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._sent, self._held, self._timer = self._held, _Group(), None
        self._expected = self._sent.size
        for turn in self._sent.turns:
            if not turn.done():
                turn.set_result(None)
