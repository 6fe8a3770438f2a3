"""What a slow source last said, so that the page never waits for it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from pbftnet import PbftnetError

log = logging.getLogger("pbftnet.dashboard")

WAIT_S = 0.3
"""How long a page waits for a fresh answer before it gets the last one."""
SLOW_S = 5.0


class Reading[Value]:
    """Reads only while a page asks, and once for all pages, since providers charge by the call."""

    def __init__(
        self, read: Callable[[], Awaitable[Value]], period_s: float, group: asyncio.TaskGroup
    ) -> None:
        self.period_s = period_s
        self.value: Value | None = None
        """Kept through an outage."""
        self._read = read
        self._group = group
        self._reading: asyncio.Task[None] | None = None
        self._started_at = self._ended_at = -math.inf
        self._failure: str | None = None

    @property
    def error(self) -> str | None:
        """Why `value` is not fresh."""
        waited_s = time.monotonic() - self._started_at
        if self._reading and not self._failure and waited_s > SLOW_S:
            return f"the chain has given no full answer for {waited_s:.0f} s."
        return self._failure

    async def refresh(self) -> None:
        if not self._reading and time.monotonic() >= self._ended_at + self.period_s:
            self._started_at = time.monotonic()
            self._reading = self._group.create_task(self._take())
        if self._reading:
            await asyncio.wait([self._reading], timeout=WAIT_S)

    async def _take(self) -> None:
        try:
            self.value, self._failure = await self._read(), None
        except PbftnetError as error:
            self._failure = str(error)
        except Exception as error:
            # A library's own words may quote the RPC address, and so its secret.
            failure = f"the chain's answer cannot be read ({type(error).__name__})."
            if failure != self._failure:
                log.exception("%s", failure)
            self._failure = failure
        finally:
            self._reading, self._ended_at = None, time.monotonic()
