"""What a user implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from msgspec import Struct, field

from pbftnet.errors import Reject, TooLarge
from pbftnet.protocol.execution.request_types import new_request_encoder
from pbftnet.protocol.limits import MAX_NOTICE_BYTES, MIB
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.values import decode_value


class NoticeBuffer(Struct):
    """What has been emitted in the present batch."""

    encode: Callable[[Any], bytes] = field(default_factory=new_request_encoder)
    values: list[bytes] = []
    audiences: dict[int, list[str]] = {}


class Context(Struct, frozen=True, gc=False):
    """What the committee agreed about one request. In `query`, about the last one executed.

    For a unit test, make one with the fields that matter: `Context(client="acme")`.
    """

    client: str = "client"
    """The caller's name in the committee file. A member's is like `node-3`, and a tick's empty."""
    member: int | None = None
    """The caller's id, if it is a member."""
    sequence: int = 1
    """The number of the batch."""
    index: int = 1
    """Unique and rising, one per executed request or tick, so it serves as a fencing token."""
    timestamp: float = 0.0
    """Seconds since 1970. It never goes back."""
    committee: Committee = Committee(bytes(32), ())
    """Founding members show no address or account here: each node has those from its own file."""
    version: int = 1
    """The version of the application's rules that the committee has agreed on."""
    _notices: NoticeBuffer = field(default_factory=NoticeBuffer)

    def emit(self, value: Any, to: str | Iterable[str] | None = None) -> None:
        """Send `value` to the watchers among the clients named, or among all clients.

        A request that raises emits nothing.
        """
        notices = self._notices
        data = notices.encode(value)
        if len(data) > MAX_NOTICE_BYTES:
            raise TooLarge(f"a notice is at most {MAX_NOTICE_BYTES // MIB} MiB")
        if to is not None:
            names = {to} if isinstance(to, str) else set(to)
            if not all(isinstance(name, str) for name in names):
                raise TypeError("`to` takes the names of clients")
            # A name that cannot be encoded must fail here, in the request, and not in the log.
            audience = sorted(name.encode().decode() for name in names)
            notices.audiences[len(notices.values)] = audience
        notices.values.append(data)

    @property
    def emitted(self) -> list[tuple[Any, list[str] | None]]:
        """For unit tests: each value that has been emitted, with its audience."""
        notices = self._notices
        return [(decode_value(v), notices.audiences.get(n)) for n, v in enumerate(notices.values)]


class Frozen[Part](Iterator[Part]):
    """The parts of a state that later requests will not change, such as those of a copy.

    Return one from `snapshot`, and the node goes on executing while it saves them.
    """

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = iter(parts)

    def __next__(self) -> Part:
        return next(self._parts)


class Application(ABC):
    """A deterministic state machine. Every node runs its own instance."""

    version: ClassVar[int] = 1
    """The newest rules that this code has. `context.version` says which ones apply."""
    oldest_version: ClassVar[int | None] = None
    """The oldest rules that it still has; by default, `version`."""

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

    def next_tick(self) -> float | None:
        """The agreed time at which `tick` is due, or None. It depends on the state alone."""
        return None

    def tick(self, context: Context) -> None:  # noqa: B027
        """Runs once the time of `next_tick` has come, whether or not there are requests."""

    def needs_validation(self, request: Any) -> bool:
        """Whether `request` may run only once a quorum has passed it through `validate`."""
        return False

    async def validate(self, request: Any) -> bool:
        """Judge a request by itself and by immutable data alone. This may take minutes."""
        return True

    async def run(self, node: Any) -> None:  # noqa: B027
        """Run by `pbftnet node` beside the `Node`. Change the state only through `node.client`."""


def versions_of(app: Application) -> range:
    """The versions whose rules this code has. An instance's `version` may be part of its state."""
    oldest, newest = type(app).oldest_version, type(app).version
    return range(newest if oldest is None else oldest, newest + 1)


def overrides(app: Application, method: str) -> bool:
    return getattr(type(app), method) is not getattr(Application, method)
