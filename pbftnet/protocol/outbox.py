"""Everything that leaves a replica, and the rule that a promise waits for the disk."""

from collections import Counter, deque

from pbftnet.protocol.events import Milestone
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.records import Archive

Destination = int | Caller | None
"""A member, a client's session, or None for every other member."""


class Outbox:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.persist = archive.append
        self.messages: list[tuple[Destination, Wire]] = []
        self.milestones: list[Milestone] = []
        self.exceptions: list[Exception] = []
        """What the application raised, for the node's own log."""
        self.counters: Counter[str] = Counter()
        self._held: deque[tuple[int, Wire]] = deque()

    def send(self, to: Destination, message: Wire) -> None:
        self.messages.append((to, message))

    def broadcast_after_sync(self, message: Wire) -> None:
        """Broadcast `message` once all that has been persisted so far is on disk."""
        self._held.append((self._archive.appended, message))

    @property
    def awaits_sync(self) -> bool:
        return bool(self._held)

    @property
    def can_release(self) -> bool:
        return bool(self._held) and self._held[0][0] <= self._archive.synced

    def release(self) -> Wire:
        """Send the oldest promise. Only now may the replica count it as its own vote."""
        _, message = self._held.popleft()
        self.messages.append((None, message))
        return message

    def take_messages(self) -> list[tuple[Destination, Wire]]:
        messages, self.messages = self.messages, []
        return messages
