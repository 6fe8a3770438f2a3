"""Following the notices that an application emits."""

import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Self

from msgspec import Struct

from pbftnet.errors import Compacted, OutcomeUnknown, PbftnetError
from pbftnet.protocol.client.watch import WatchState
from pbftnet.protocol.wire.values import decode_value, join_values

LAST_CURSOR = 2**60
"""The largest number that the wire carries."""


class Notice(Struct, frozen=True):
    """What the application emitted. `client.watch(since=notice.cursor)` goes on after it."""

    cursor: int
    value: Any


class Watch:
    """An async iterator of notices: in order, with no gap or repeat. Made by `Client.watch`.

    Entering it with `async with` waits until it has begun, so that it sees what is submitted in
    the block. It ends with that block, or once nothing refers to it.
    """

    def __init__(
        self,
        state: WatchState,
        wait: Callable[[float | None], Awaitable[None]],
        end: Callable[[], None],
        start_timeout_s: float,
    ) -> None:
        """`wait` returns once there is news, and raises `OutcomeUnknown` at its timeout."""
        self._state = state
        self._wait = wait
        self._start_timeout_s = start_timeout_s
        self._unread: deque[Notice] = deque()
        self._end = weakref.finalize(self, end)
        self._end.atexit = False

    async def __aenter__(self) -> Self:
        try:
            while self._state.position is None:
                await self._wait(self._start_timeout_s)
        except BaseException:
            self._end()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notice:
        if not self._unread and not await self._fill(None):
            raise StopAsyncIteration
        return self._unread.popleft()

    async def take(self, timeout: float | None = None) -> list[Notice]:
        """All the notices that have come, once there are any; none if `timeout` passes first."""
        try:
            if not await self._fill(timeout):
                raise PbftnetError("this watch is closed; start another with `client.watch`")
        except OutcomeUnknown:
            return []
        notices = list(self._unread)
        self._unread.clear()
        return notices

    async def aclose(self) -> None:
        """End the watch, and so any loop over it."""
        self._end()

    async def _fill(self, timeout: float | None) -> bool:
        """False if the watch has ended."""
        while not self._unread:
            if not self._end.alive:
                return False
            if confirmed := self._state.take():
                cursors, encoded = zip(*confirmed, strict=True)
                values = decode_value(join_values(list(encoded)))
                self._unread += map(Notice, cursors, values, strict=True)
            elif self._state.is_compacted:
                raise Compacted(
                    f"the committee no longer has the notices after {self._state.position}. "
                    "Watch from now on, and then read the state afresh."
                )
            else:
                await self._wait(timeout)
        return True


def check_cursor(since: object) -> None:
    if since is not None and not (type(since) is int and 0 <= since <= LAST_CURSOR):
        raise ValueError("`since` is a notice's cursor, or 0 for the beginning")
