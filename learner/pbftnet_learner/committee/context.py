"""What a member has at hand: for all its work, and for one task."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

import pbftnet
from pbftnet_chain import ChainKey, Meta, ModelStore
from pbftnet_chain.sealing import SealingKey
from pbftnet_learner.committee.keyring import Keyring
from pbftnet_learner.committee.pins import PinnedFiles
from pbftnet_learner.committee.shared_state import SharedState
from pbftnet_learner.watching import Watch

_SENDING_TURN_POLLS = 20
_GLANCE_S = 0.1


@dataclass(frozen=True)
class MemberContext:
    node: pbftnet.Node
    shared: SharedState
    key: ChainKey
    sealing_key: SealingKey
    meta: Meta
    store: ModelStore
    workers: Executor

    @property
    def is_seated(self) -> bool:
        """False for an observer, and for a node that has retired."""
        return self.node.id in self.node.committee.by_id

    @property
    def sending_turn_s(self) -> float:
        """One member's transaction is enough, so each gives those before it this long."""
        return _SENDING_TURN_POLLS * self.meta.chain.poll_seconds

    async def compute[Result](self, work: Callable[[], Result]) -> Result:
        """Off the loop, which must go on voting."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, work)

    async def wait_for_turn(self, turn_s: float, *, together: int = 1) -> None:
        """The first `together` from the primary on go at once, and each other one turn later."""
        started = time.monotonic()
        while time.monotonic() < started + (self._rank() + 1 - together) * turn_s:
            await asyncio.sleep(_GLANCE_S)

    def _rank(self) -> int:
        ids = list(self.node.committee.by_id)
        if self.node.id not in ids:
            return len(ids)
        return (ids.index(self.node.id) - ids.index(self.node.primary.id)) % len(ids)


@dataclass(frozen=True)
class TaskContext:
    member: MemberContext
    watch: Watch
    keyring: Keyring
    pins: PinnedFiles
