"""What a member has at hand for every task."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import pbftnet
from pbftnet_chain import ChainKey, Meta, ModelStore
from pbftnet_learner.committee.desk import Desk
from pbftnet_learner.committee.pins import Shelf

_SENDING_TURN_POLLS = 20
_GLANCE_S = 0.1


@dataclass(frozen=True)
class Seat:
    node: pbftnet.Node
    desk: Desk
    key: ChainKey
    meta: Meta
    store: ModelStore
    shelf: Shelf
    workers: Executor

    @property
    def sending_turn_s(self) -> float:
        """One member's transaction is enough, so each gives those before it this long."""
        return _SENDING_TURN_POLLS * self.meta.chain.poll_seconds

    async def compute[Result](self, work: Callable[[], Result]) -> Result:
        """Off the loop, which must go on voting."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, work)

    async def wait_for_turn(self, turn_s: float) -> None:
        """The primary goes at once, and each member after it one turn later."""
        started = time.monotonic()
        while time.monotonic() < started + self._rank() * turn_s:
            await asyncio.sleep(_GLANCE_S)

    def _rank(self) -> int:
        ids = list(self.node.committee.by_id)
        if self.node.id not in ids:
            return len(ids)
        return (ids.index(self.node.id) - ids.index(self.node.primary.id)) % len(ids)
