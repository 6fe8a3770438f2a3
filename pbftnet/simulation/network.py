"""A network that loses, delays, reorders and repeats messages, and splits one way or both."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from pbftnet.protocol.wire.encoding import Wire
from pbftnet.simulation.world import World

Address = int | str
"""A member's id, or a client's label."""


@dataclass(eq=False)
class Rule:
    """Drops the messages that match in every respect given."""

    kinds: tuple[type, ...]
    senders: Collection[Address] | None
    to: Collection[Address] | None
    when: Callable[[Wire], bool] | None

    def matches(self, sender: Address, to: Address, message: Wire) -> bool:
        return (
            (not self.kinds or isinstance(message, self.kinds))
            and (self.senders is None or sender in self.senders)
            and (self.to is None or to in self.to)
            and (self.when is None or self.when(message))
        )


class Network:
    def __init__(self, world: World) -> None:
        self._world = world
        self.latency_s = 0.001
        self.jitter_s = 0.0
        self.loss = self.duplication = self.straggling = 0.0
        self._rules: list[Rule] = []
        self.watchers: list[Callable[[Address, Address, Wire], None]] = []

    def drop(
        self,
        *kinds: type,
        senders: Collection[Address] | None = None,
        to: Collection[Address] | None = None,
        when: Callable[[Wire], bool] | None = None,
    ) -> Rule:
        self._rules.append(Rule(kinds, senders, to, when))
        return self._rules[-1]

    def split(self, one: Collection[Address], other: Collection[Address]) -> list[Rule]:
        return [self.drop(senders=one, to=other), self.drop(senders=other, to=one)]

    def isolate(self, address: Address) -> list[Rule]:
        return [self.drop(senders={address}), self.drop(to={address})]

    def lift(self, *rules: Rule) -> None:
        self._rules = [rule for rule in self._rules if rule not in rules]

    def heal(self) -> None:
        self._rules = []
        self.loss = self.duplication = self.straggling = 0.0

    def delays(self, sender: Address, to: Address, message: Wire) -> tuple[float, ...]:
        """When each copy of a message arrives. There is none of a lost one."""
        random = self._world.random.random
        for watch in self.watchers:
            watch(sender, to, message)
        for rule in self._rules:
            if rule.matches(sender, to, message):
                return ()
        chance, delay = random(), self.latency_s + self.jitter_s * random()
        if chance < self.loss:
            return ()
        if chance < self.loss + self.duplication:
            return delay, delay + random()
        if chance < self.loss + self.duplication + self.straggling:
            return (delay + 2 * random(),)
        return (delay,)
