"""Everything that leaves a replica, and the rule that a promise waits for the disk."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from pbftnet.protocol.events import Milestone
from pbftnet.protocol.wire.bundles import Caller, Mode
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.records import Archive

type Destination = int | Caller | None
"""A member or observer, a client's session, or None for every other node."""


@dataclass(eq=False)
class Validation:
    """A job for the program around the replica, which reports back through `Driver.validated`."""

    client: bytes
    mode: Mode
    request: Any
    digest: bytes
    epoch: int
    asked_by: dict[Caller, None] = field(default_factory=dict)


class Forged(NamedTuple):
    """This session sent a bundle with a false signature."""

    caller: Caller


class Ran(NamedTuple):
    """A batch that was proposed at this time has been executed."""

    proposed_at: float


class NewKeys:
    """Whom the replica admits, or the change that is locked, is not as it was."""


type News = Milestone | Validation | Forged | Ran | NewKeys | Exception
"""An exception is one that the application raised, for the node's own log."""


class Output(Struct, gc=False):
    messages: list[tuple[Destination, Wire]]
    news: list[News]
    executed: int
    awaits_sync: bool
    is_busy: bool
    """There is more to do without further input."""
    wake_in_s: float | None
    """There will be by then, which is before the next tick."""


class Outbox:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.persist = archive.append
        self.messages: list[tuple[Destination, Wire]] = []
        self.news: list[News] = []
        self.counters: Counter[str] = Counter()
        self._held: deque[tuple[int, Wire]] = deque()
        self._barrier = 0

    def send(self, to: Destination, message: Wire) -> None:
        self.messages.append((to, message))

    def broadcast_after_sync(self, message: Wire) -> None:
        """Broadcast `message` once all that has been persisted so far is on disk."""
        self._held.append((self._archive.appended, message))

    def hold_everything(self) -> None:
        """Let nothing at all leave until what has been persisted so far is on disk."""
        self._barrier = self._archive.appended

    def take(self, executed: int, is_busy: bool, wake_in_s: float | None) -> Output:
        synced = self._archive.synced
        if synced < self._barrier:
            return Output([], [], executed, True, is_busy, wake_in_s)
        awaits_sync = bool(self._held) and self._held[-1][0] > synced
        output = Output(self.messages, self.news, executed, awaits_sync, is_busy, wake_in_s)
        self.messages, self.news = [], []
        return output

    @property
    def can_release(self) -> bool:
        return bool(self._held) and self._held[0][0] <= self._archive.synced

    def release(self) -> Wire:
        """Send the oldest promise. Only now may the replica count it as its own vote."""
        _, message = self._held.popleft()
        self.messages.append((None, message))
        return message
