"""The application under test, wrapped so that every execution is seen and compared."""

from collections.abc import Callable
from copy import replace
from functools import cache
from types import MethodType
from typing import Any

from pbftnet.errors import PbftnetError, Reject
from pbftnet.protocol.execution.application import Application, Context, NoticeBuffer, overrides
from pbftnet.protocol.execution.request_types import Convert, converter, new_request_encoder
from pbftnet.protocol.execution.snapshots import application_pieces, restore_application
from pbftnet.protocol.wire.values import decode_value, new_encoder
from pbftnet.simulation.world import Violation

Seen = tuple[str, Any]
"""("returned", the reply), ("Reject", its data), or another exception's name and None."""


type Observe = Callable[[Application, str, Any, Context, Seen], None]

TICK = "tick "
"""The tag of every tick begins with this."""


class ApplicationFault(BaseException):
    """Carries a violation out through the replica, which survives any ordinary exception."""


def outcome_of(call: Callable[[], Any]) -> Seen:
    try:
        try:
            return "returned", decode_value(new_request_encoder()(call()))
        except Reject as rejection:
            return Reject.__name__, decode_value(new_encoder()(rejection.data))
    except Exception as error:
        return type(error).__name__, None


def is_same(one: Any, other: Any) -> bool:
    """As replicas compare them: a dict's order counts, and NaN equals itself."""
    encode = new_encoder()
    return encode(one) == encode(other)


@cache
def _converter(function: Callable[..., Any]) -> Convert | None:
    return converter(MethodType(function, object()))


def typed(method: Any, request: Any) -> Any:
    convert = _converter(method.__func__)
    return convert(request) if convert else request


def run_request(app: Application, tag: str, request: Any, context: Context) -> Seen:
    if tag.startswith(TICK):
        return outcome_of(lambda: app.tick(context))
    # The application may keep or change what it is given.
    copy = decode_value(new_encoder()(request))
    return outcome_of(lambda: app.execute(typed(app.execute, copy), context))


def run_query(app: Application, request: Any, context: Context) -> Seen:
    return outcome_of(lambda: app.query(typed(app.query, request), context))


def needs_validation(app: Application, request: Any) -> bool:
    return outcome_of(lambda: app.needs_validation(typed(app.execute, request)))[1] is True


def observed(inner: Application, versions: range, observe: Observe) -> Observed:
    """`versions` are those that this node's code is to have."""
    base = ObservedAndValidating if overrides(inner, "needs_validation") else Observed
    kind = type(base.__name__, (base,), {"version": versions[-1], "oldest_version": versions[0]})
    wrapped: Observed = kind(inner, observe)
    return wrapped


class Observed(Application):
    """Requests arrive as [tag, request], and replies leave as [index, outcome]."""

    def __init__(self, inner: Application, observe: Observe) -> None:
        self.inner = inner
        self._observe = observe

    def execute(self, request: Any, context: Context) -> Any:
        tag, inner_request = request
        own = replace(context, _notices=NoticeBuffer())
        seen = run_request(self.inner, tag, inner_request, own)
        if not (self.oldest_version or 1) <= context.version <= self.version:
            raise ApplicationFault(
                f"{tag} ran under version {context.version}, which the code lacks"
            )
        try:
            self._observe(self.inner, tag, inner_request, own, seen)
        except PbftnetError as violation:
            raise ApplicationFault(str(violation)) from None
        if seen[0] != "returned":
            raise Reject([context.index, seen])
        for value, to in own.emitted:
            context.emit(value, to)
        return [context.index, seen]

    def query(self, request: Any, context: Context) -> Any:
        return [context.index, run_query(self.inner, request, context)]

    def next_tick(self) -> float | None:
        return self.inner.next_tick()

    def tick(self, context: Context) -> None:
        if context.timestamp < (self.inner.next_tick() or float("inf")):
            raise ApplicationFault("a tick ran before its time")
        self.execute([f"{TICK}{context.index}", None], context)

    def snapshot(self) -> Any:
        return self.inner.snapshot()

    def restore(self, state: Any) -> None:
        self.inner.restore(state)


class ObservedAndValidating(Observed):
    def needs_validation(self, request: Any) -> bool:
        return needs_validation(self.inner, request[1])

    async def validate(self, request: Any) -> bool:
        return await self.inner.validate(typed(self.inner.execute, request[1]))


class Examiner:
    """Runs each request on instances of its own, to find the mistakes that applications make."""

    def __init__(self, make_app: Callable[[], Application]) -> None:
        self._make_app = make_app
        self._reference = make_app()
        self._states: dict[int, list[bytes]] = {}

    def examine(
        self, app: Application, tag: str, request: Any, context: Context, seen: Seen
    ) -> None:
        name, what = type(app).__name__, f"request {context.index} ({request!r:.80})"
        if context.index not in self._states:
            self._run_reference(name, what, tag, request, context, seen)
        if _state(app) != self._states[context.index]:
            raise Violation(f"{name} is not deterministic: replicas' states differ after {what}")

    def examine_query(self, request: Any, context: Context) -> None:
        before = _state(self._reference)
        run_query(self._reference, request, replace(context, _notices=NoticeBuffer()))
        if _state(self._reference) != before:
            name = type(self._reference).__name__
            raise Violation(f"{name}.query changed the state, given {request!r:.80}")

    def final_state(self) -> list[bytes]:
        return self._states.get(len(self._states), [])

    def _run_reference(
        self, name: str, what: str, tag: str, request: Any, context: Context, seen: Seen
    ) -> None:
        def run(app: Application) -> Seen:
            return run_request(app, tag, request, replace(context, _notices=NoticeBuffer()))

        yielded, pieces, _ = application_pieces(self._reference)
        before, restored = list(pieces), self._make_app()
        expected = run(self._reference)
        after = self._states[context.index] = _state(self._reference)
        if not is_same(expected, seen):
            raise Violation(
                f"{name} is not deterministic: {what} gave {seen!r:.80} and {expected!r:.80}"
            )
        if expected[0] != "returned" and after != before:
            raise Violation(
                f"{name}.execute changed the state and then raised {expected[0]}, at {what}. "
                "Nothing is rolled back, so check a request before changing anything."
            )
        restore_application(restored, yielded, iter(before))
        if _state(restored) != before or not is_same(run(restored), expected):
            raise Violation(
                f"{name}.restore does not bring back all the state: a restored instance differs "
                f"from the original at {what}. Check snapshot and restore; tuples return as lists."
            )


def _state(app: Application) -> list[bytes]:
    return list(application_pieces(app)[1])
