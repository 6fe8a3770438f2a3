"""What simulated clients ask for, and the application that they ask by default."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

from pbftnet.errors import Reject
from pbftnet.protocol.execution.application import Application, Context, Frozen


class Read(NamedTuple):
    """What a workload returns for a query."""

    request: Any


Workload = Callable[[Random], Any]
"""Returns the next request, or a `Read` of one."""


def small_integers(random: Random) -> Any:
    return Read(None) if random.random() < 0.25 else random.randint(1, 9)


def key_value_workload(random: Random) -> Any:
    key, choice = f"key-{random.randrange(8)}", random.random()
    if choice < 0.25:
        return Read(["get", key])
    return ["delete", key] if choice < 0.4 else ["put", key, random.randrange(1000)]


class Journal(Application):
    """Keeps every request in order, echoes each, and emits a notice of it."""

    def __init__(self) -> None:
        self.entries: list[Any] = []

    def execute(self, request: Any, context: Context) -> Any:
        if request == "reject":
            raise Reject(len(self.entries))
        self.entries.append(request)
        context.emit(context.index, to=context.client if context.index % 3 == 0 else None)
        return request

    def query(self, request: Any, context: Context) -> Any:
        return len(self.entries)

    def snapshot(self) -> Iterator[Any]:
        yield from self.entries

    def restore(self, state: Iterator[Any]) -> None:
        self.entries = list(state)


class VettedJournal(Journal):
    """A request `{"valid": True}` needs endorsement and gets it; `{"valid": False}` does not."""

    def needs_validation(self, request: Any) -> bool:
        return isinstance(request, dict)

    async def validate(self, request: Any) -> bool:
        return bool(request["valid"])


class LastingJournal(Journal):
    """It has two versions, and the request "later" sets a tick."""

    version, oldest_version = 2, 1

    def __init__(self) -> None:
        super().__init__()
        self.due: float | None = None

    def execute(self, request: Any, context: Context) -> Any:
        if request == "later":
            self.due = self.due or context.timestamp + 0.3
        return [super().execute(request, context), context.version]

    def next_tick(self) -> float | None:
        return self.due

    def tick(self, context: Context) -> None:
        self.due = None
        context.emit("tick")

    def snapshot(self) -> Frozen[Any]:
        return Frozen([self.due, *self.entries])

    def restore(self, state: Iterator[Any]) -> None:
        self.due, *self.entries = state


def journal_workload(random: Random) -> Any:
    choice = random.random()
    if choice < 0.3:
        return Read(None)
    if choice < 0.35:
        return {"valid": random.random() < 0.8}
    if choice > 0.93:
        return "later"
    return "reject" if choice < 0.4 else "x" * random.choice([1, 1, 1, 150])
