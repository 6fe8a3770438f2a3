"""Keeping a stream open to each of some members."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from pbftnet.errors import PbftnetError
from pbftnet.p2p import Host, NotAllowed, Overloaded, Stream
from pbftnet.protocol.wire.committee import Member

_FIRST_PAUSE_S = 0.02
_SETTLED_AFTER_S = 1.0
_FIRST_OVERLOADED_PAUSES, _MOST_OVERLOADED_PAUSES = 2, 128
"""Times the longest usual pause. A try costs a full node a handshake, and thousands may try."""


class Links:
    def __init__(
        self,
        host: Host,
        protocol: str,
        on_stream: Callable[[int, Stream, Callable[[], None]], None],
        longest_pause_s: float,
    ) -> None:
        """`on_stream` gets the member's id, the stream, and what to call once that has closed."""
        self._host = host
        self._protocol = protocol
        self._on_stream = on_stream
        self._longest_pause_s = longest_pause_s
        self._tasks: dict[Member, asyncio.Task[None]] = {}
        self._hurry: dict[int, asyncio.Event] = {}
        self.errors: dict[int, PbftnetError] = {}
        """Why the last dial of each unreachable member failed."""
        self.refusals: Counter[int] = Counter()

    def keep(self, members: Iterable[Member]) -> None:
        wanted = set(members)
        for member in self._tasks.keys() - wanted:
            self._tasks.pop(member).cancel()
            self.errors.pop(member.id, None)
            del self.refusals[member.id]
        for member in wanted - self._tasks.keys():
            self._hurry[member.id] = asyncio.Event()
            self._tasks[member] = asyncio.create_task(self._keep(member))

    def hurry(self, id: int) -> None:
        if id in self.errors:
            self._hurry[id].set()

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        self.keep(())
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep(self, member: Member) -> None:
        loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE_S
        pauses = _FIRST_OVERLOADED_PAUSES
        while True:
            try:
                stream = await self._host.dial(member.address, member.public_key, self._protocol)
            except PbftnetError as error:
                self.errors[member.id] = error
                is_refusal = isinstance(error, NotAllowed)
                self.refusals[member.id] = self.refusals[member.id] + 1 if is_refusal else 0
            else:
                self.errors.pop(member.id, None)
                del self.refusals[member.id]
                opened, closed = loop.time(), asyncio.Event()
                try:
                    self._on_stream(member.id, stream, closed.set)
                    await closed.wait()
                finally:
                    stream.close()
                if loop.time() - opened > _SETTLED_AFTER_S:
                    pause, pauses = _FIRST_PAUSE_S, _FIRST_OVERLOADED_PAUSES
            if isinstance(self.errors.get(member.id), Overloaded):
                await asyncio.sleep(pauses * self._longest_pause_s * random.uniform(0.5, 1.5))
                pauses = min(8 * pauses, _MOST_OVERLOADED_PAUSES)
            hurry = self._hurry[member.id]
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await hurry.wait()
            hurry.clear()
            pause = min(2 * pause, self._longest_pause_s)
