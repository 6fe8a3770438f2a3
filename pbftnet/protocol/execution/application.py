"""What a user implements."""

from abc import ABC, abstractmethod
from typing import Any

from msgspec import Struct

from pbftnet.errors import Reject
from pbftnet.protocol.wire.committee import Committee


class Context(Struct, frozen=True, gc=False):
    """What the committee agreed about one request. In `query`, about the last one executed."""

    client: str
    """The caller's name in the committee file; a member's is like `node-3`."""
    member: int | None
    """The caller's id, if it is a member."""
    sequence: int
    """The number of the batch."""
    index: int
    """Unique and rising, one per executed request, so it serves as a fencing token."""
    timestamp: float
    """Seconds since 1970. It never goes back."""
    committee: Committee
    """Founding members show no address or account here: each node has those from its own file."""


class Application(ABC):
    """A deterministic state machine. Every node runs its own instance."""

    @abstractmethod
    def execute(self, request: Any, context: Context) -> Any:
        """Apply one request and return its reply. Nothing is rolled back if this raises."""

    def query(self, request: Any, context: Context) -> Any:
        """Answer without changing anything."""
        raise Reject(f"{type(self).__name__} has no query method")

    @abstractmethod
    def snapshot(self) -> Any:
        """Return the whole state as a value, or yield it as several. All replicas must agree."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Replace the state with what `snapshot` returned, or an iterator of what it yielded."""

    def needs_validation(self, request: Any) -> bool:
        """Whether `request` may run only once a quorum has passed it through `validate`."""
        return False

    async def validate(self, request: Any) -> bool:
        """Judge a request by itself and by immutable data alone. This may take minutes."""
        return True
