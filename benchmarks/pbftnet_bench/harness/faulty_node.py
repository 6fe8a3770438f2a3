"""The daemon of `pbftnet node`, with its messages passing through whatever its orders say.

Only the benchmark starts this. The orders are a file that it rewrites as faults come and go.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from copy import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, cast, override

import msgspec
import typer

import pbftnet
from pbftnet.loading import load_object
from pbftnet.node.daemon import Daemon, load_application
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.outbox import Destination, Output
from pbftnet.protocol.status import ReplicaStatus
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.certificates import Signer
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.messages import Call, PeerMessage
from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation.faults.behaviours import BEHAVIOURS
from pbftnet.simulation.faults.insider import Behaviour, Insider

_POLL_S = 0.02


class Orders(msgspec.Struct, frozen=True):
    behaviour: str | None = None
    """A name in `pbftnet.simulation.faults.behaviours.BEHAVIOURS`, or `module:Class`."""
    arguments: dict[str, Any] = {}
    cut_members: frozenset[int] = frozenset()
    """Nothing passes between this node and these, in either direction."""
    cut_clients: bool = False
    delay_s: float = 0.0
    """On all that it sends, and on what clients send it."""
    jitter_s: float = 0.0


def orders_path(config: pbftnet.Config, id: int) -> Path:
    return config.folder / f"orders-{id}.json"


def filtered_counter(kind: type[Wire], to: int) -> str:
    """In a node's report, counts such messages to one member that its behaviour was given."""
    return f"filtered_{kind.__name__}_to_{to}"


def load_behaviour(name: str) -> Callable[..., Behaviour]:
    found: Callable[..., Behaviour] = BEHAVIOURS.get(name) or load_object(name)
    return found


class DelayLine:
    """One direction of one link. As on TCP, nothing overtakes."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Callable[[], object]]] = deque()

    def add(self, delay_s: float, deliver: Callable[[], object]) -> None:
        if not (delay_s or self._waiting):
            deliver()
            return
        self._waiting.append((time.monotonic() + delay_s, deliver))
        if len(self._waiting) == 1:
            self._sleep()

    def _sleep(self) -> None:
        asyncio.get_running_loop().call_later(self._waiting[0][0] - time.monotonic(), self._deliver)

    def _deliver(self) -> None:
        self._waiting.popleft()[1]()
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            self._waiting.popleft()[1]()
        if self._waiting:
            self._sleep()


class FaultyDriver(Driver):
    """A driver whose input and output pass through its orders."""

    def __init__(self, id: int, origin: Origin, signer: Signer, *rest: Any) -> None:
        super().__init__(id, origin, signer, *rest)
        self._insider = Insider(self.status, signer)
        self._random = Random(id)
        self._orders = _NO_ORDERS
        self._behaviour = Behaviour(self._random)
        self._filtered: Counter[str] = Counter()
        self._outbound: defaultdict[int | Caller, DelayLine] = defaultdict(DelayLine)
        self._inbound: defaultdict[Caller, DelayLine] = defaultdict(DelayLine)
        self._arrived: list[tuple[Destination, Wire]] = []
        self.wake: Callable[[], None] = lambda: None

    def obey(self, orders: Orders) -> None:
        if (orders.behaviour, orders.arguments) != (self._orders.behaviour, self._orders.arguments):
            kind = load_behaviour(orders.behaviour) if orders.behaviour else Behaviour
            self._behaviour = kind(self._random, **orders.arguments)
        self._orders = orders

    @override
    def from_peer(self, sender: int, message: PeerMessage, now: float) -> None:
        if sender not in self._orders.cut_members:
            self._behaviour.hear(self._insider, sender, message)
            super().from_peer(sender, message, now)

    @override
    def from_client(self, caller: Caller, message: Call) -> int:
        if self._orders.cut_clients:
            return 0
        deliver = partial(super().from_client, caller, message)
        if not self._orders.delay_s:
            return deliver()
        self._inbound[caller].add(self._link_delay_s(), lambda: (deliver(), self.wake()))
        return 0

    @override
    def take_output(self, now: float) -> Output:
        output = super().take_output(now)
        if self._orders != _NO_ORDERS:
            self._send(output.messages, now)
            output.messages.clear()
        output.messages[:0], self._arrived = self._arrived, []
        return output

    @override
    def status(self) -> ReplicaStatus:
        status = super().status()
        return replace(status, counters=status.counters | self._filtered)

    def _send(self, messages: list[tuple[Destination, Wire]], now: float) -> None:
        orders = self._orders
        if orders.behaviour:
            self._filtered.update(
                filtered_counter(type(message), to)
                for to, message in messages
                if isinstance(to, int)
            )
        groups: defaultdict[tuple[int | Caller, float], list[tuple[Destination, Wire]]]
        groups = defaultdict(list)
        for to, message, held_s in self._behaviour.filter(self._insider, messages, now):
            if not (to in orders.cut_members if isinstance(to, int) else orders.cut_clients):
                groups[to, held_s].append((to, message))
        for (to, held_s), group in groups.items():
            if held_s:
                asyncio.get_running_loop().call_later(held_s, self._put_on_link, to, group)
            else:
                self._put_on_link(to, group)

    def _put_on_link(self, to: int | Caller, group: list[tuple[Destination, Wire]]) -> None:
        def arrive() -> None:
            self._arrived += group
            self.wake()

        self._outbound[to].add(self._link_delay_s(), arrive)

    def _link_delay_s(self) -> float:
        return max(0, self._orders.delay_s + self._orders.jitter_s * self._random.uniform(-1, 1))


_NO_ORDERS = Orders()


async def follow_orders(node: pbftnet.Node) -> None:
    driver, path = cast(FaultyDriver, node.engine.driver), orders_path(node.config, node.id)
    driver.wake = node.engine.wake
    while True:
        driver.obey(msgspec.json.decode(path.read_bytes(), type=Orders))
        await asyncio.sleep(_POLL_S)


def main(id: int = typer.Option(), config: str = typer.Option()) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    loaded = pbftnet.load_config(config)
    new_app = load_application(loaded.app)
    Daemon(loaded, id, new_app, [follow_orders], driver_class=FaultyDriver).run()


if __name__ == "__main__":
    typer.run(main)
