"""Calling the application, so that whatever it does becomes the same outcome at every replica."""

from collections.abc import Callable
from typing import Any

from pbftnet.errors import Reject
from pbftnet.protocol.execution.application import Context
from pbftnet.protocol.execution.sessions import outcome_size
from pbftnet.protocol.limits import MAX_VALUE_BYTES, MIB
from pbftnet.protocol.wire.messages import Cause, Failure, Results
from pbftnet.protocol.wire.values import join_values, new_encoder

Outcome = bytes | Failure
Handler = Callable[[Any, Context], Any]

MALFORMED = Failure(Cause.REFUSED, "the request is not a value")
_TOO_LARGE = Failure(
    Cause.REFUSED, f"the call ran, but its reply is past the {MAX_VALUE_BYTES // MIB} MiB limit"
)
_NONE = b"\xc0"


class Invoker:
    def __init__(self, exceptions: list[Exception]) -> None:
        self.encode = new_encoder()
        self._exceptions = exceptions

    def call(self, handler: Handler, request: Any, context: Context) -> Outcome:
        try:
            # Encoded at once: the reply may be part of the state that the next request changes.
            reply = self.encode(handler(request, context))
        except Exception as error:
            return self.failure(error)
        return reply if len(reply) <= MAX_VALUE_BYTES else _TOO_LARGE

    def failure(self, error: Exception) -> Failure:
        if isinstance(error, Reject):
            try:
                data = self.encode(error.data)
            except Exception as unencodable:
                return self.failure(unencodable)
            fits = len(data) <= MAX_VALUE_BYTES
            return Failure(Cause.RAISED, Reject.__name__, data) if fits else _TOO_LARGE
        self._exceptions.append(error)
        # Its text can differ between processes, so only its type is replicated.
        return Failure(Cause.RAISED, type(error).__name__)


def collect(answer: Callable[[int, Any], Outcome], requests: list[Any], room: int) -> Results:
    """Answer the requests in order, stopping once their outcomes have used up `room` bytes."""
    replies: list[bytes] = []
    failures: dict[int, Failure] = {}
    for position, request in enumerate(requests):
        outcome = answer(position, request)
        if type(outcome) is bytes:
            replies.append(outcome)
            room -= len(outcome)
        elif isinstance(outcome, Failure):
            replies.append(_NONE)
            failures[position] = outcome
            room -= outcome_size(outcome)
        if room <= 0:
            break
    return Results(len(replies), join_values(replies), failures)
