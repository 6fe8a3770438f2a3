"""What clients asked and were told, checked against what honest replicas executed."""

from dataclasses import dataclass
from typing import Any

from pbftnet.protocol.execution.application import Application, Context
from pbftnet.protocol.wire.messages import Cause, Failure
from pbftnet.protocol.wire.values import decode_value
from pbftnet.simulation.monitors.observed import TICK, Examiner, Seen, is_same, needs_validation
from pbftnet.simulation.world import Violation


@dataclass(eq=False)
class Call:
    tag: str
    """Unique, but for repeats under one idempotency key."""
    client: str
    request: Any
    kind: str
    """write, read, endorsed or approval."""
    floor: int
    """The highest index that any client had been shown when this call began."""
    key: str | None = None
    number: int = 0
    """Its place in its client's order, once it has one."""
    done: bool = False
    result: Any = None
    failure: Failure | None = None


class CallMonitor:
    def __init__(self, examiner: Examiner | None) -> None:
        self.examiner = examiner
        self.calls: list[Call] = []
        self.by_tag: dict[str, Call] = {}
        self.executed: list[tuple[str, Seen]] = []
        self.notices: list[tuple[Any, list[str] | None]] = []
        """Every notice so far, with its audience. Its cursor is its place, from 1."""
        self.version = 0
        self._versions: list[int] = []
        self.shown = 0
        self._indices: dict[str, int] = {}
        self._last_numbers: dict[str, int] = {}
        self._context: Context | None = None

    @property
    def has_approvals(self) -> bool:
        return any(call.kind == "approval" for call in self.calls)

    def on_call(self, call: Call) -> None:
        self.calls.append(call)
        self.by_tag.setdefault(call.tag, call)
        if call.kind == "read" and self.examiner:
            self.examiner.examine_query(call.request, self._context or Context(call.client))

    def on_execute(
        self, app: Application, tag: str, request: Any, context: Context, seen: Seen
    ) -> None:
        """Called by every honest replica, again after a restart."""
        index = context.index
        if index == len(self.executed) + 1:
            self._on_first_execution(app, tag, request, context)
            self.executed.append((tag, seen))
            self._versions.append(context.version)
            self.notices += context.emitted if seen[0] == "returned" else []
        if index > len(self.executed) or self.executed[index - 1][0] != tag:
            raise Violation(f"honest replicas disagree on request {index}")
        if self._versions[index - 1] != context.version:
            raise Violation(f"honest replicas ran request {index} under different versions")
        if self.examiner:
            self.examiner.examine(app, tag, request, context, seen)
        if not is_same(self.executed[index - 1][1], seen):
            raise Violation(f"{type(app).__name__} is not deterministic: replies to {tag} differ")

    def on_result(self, call: Call, value: Any, failure: Failure | None) -> None:
        if call.done:
            raise Violation(f"{call.tag} was answered twice")
        call.done, call.result = True, value
        if failure is not None and failure.cause is Cause.RAISED:
            value, failure = decode_value(failure.data), None
        call.failure = failure
        if call.kind == "approval":
            return
        if failure is not None:
            if failure.cause is not Cause.SESSION_EXPIRED and call.tag in self._indices:
                raise Violation(f"{call.tag} was refused, and yet ran")
            return
        index, seen = value
        call.result = seen[1]
        if call.kind == "read":
            is_true = index <= len(self.executed) and isinstance(seen, list)
        else:
            is_true = self._indices.get(call.tag) == index and is_same(
                self.executed[index - 1][1], seen
            )
        if not is_true:
            raise Violation(f"{call.tag} was given a reply that no honest replica made")
        # A repeat under an idempotency key gets the old outcome on purpose.
        if call.key is None and index < call.floor + (call.kind != "read"):
            raise Violation(
                f"{call.tag} is not linearizable: it saw index {index} after {call.floor} was shown"
            )
        self.shown = max(self.shown, index)

    def owed_notices(self, name: str, after: int) -> list[tuple[int, Any]]:
        later = enumerate(self.notices[after:], after + 1)
        return [(cursor, value) for cursor, (value, to) in later if to is None or name in to]

    def on_notices(self, name: str, since: int, received: list[tuple[int, Any]]) -> None:
        if not is_same(received, self.owed_notices(name, since)[: len(received)]):
            raise Violation(
                f"{name} has watched a notice that is false, not its own, or out of turn"
            )

    def final_state(self) -> list[bytes]:
        return self.examiner.final_state() if self.examiner else []

    def _on_first_execution(
        self, app: Application, tag: str, request: Any, context: Context
    ) -> None:
        if context.version < self.version:
            raise Violation("the agreed version went back")
        self.version = context.version
        if tag.startswith(TICK):
            return
        call = self.by_tag.get(tag)
        if call is None:
            raise Violation(f"a request that no client made was executed: {tag}")
        if tag in self._indices:
            raise Violation(f"{tag} was executed twice")
        if call.kind != "endorsed" and needs_validation(app, request):
            raise Violation(f"{tag} was executed without endorsement")
        if self._context and context.timestamp < self._context.timestamp:
            raise Violation("the agreed time went back")
        if call.key is None and call.number:
            if call.number < self._last_numbers.get(call.client, 0):
                raise Violation(f"{tag} was executed after a later request of its client")
            self._last_numbers[call.client] = call.number
        self._indices[tag], self._context = context.index, context
