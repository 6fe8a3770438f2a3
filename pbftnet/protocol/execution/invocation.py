"""Calling the application, so that whatever it does becomes the same outcome at every replica."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from pbftnet.errors import LocalFailure, Reject
from pbftnet.protocol.execution.application import Context, NoticeBuffer
from pbftnet.protocol.execution.request_types import new_request_encoder
from pbftnet.protocol.execution.sessions import outcome_size
from pbftnet.protocol.limits import MAX_NAME_LENGTH, MAX_VALUE_BYTES, MIB
from pbftnet.protocol.wire.messages import Cause, Failure, Results
from pbftnet.protocol.wire.values import join_values, new_encoder

type Outcome = bytes | Failure
type Handler = Callable[[Any, Context], Any]

MALFORMED = Failure(Cause.REFUSED, "the request is not a value")
_TOO_LARGE = Failure(
    Cause.REFUSED, f"the call ran, but its reply is past the {MAX_VALUE_BYTES // MIB} MiB limit"
)
_NONE = b"\xc0"
# Applications raise these about their own users and records. The system's have an errno.
_BORROWED = (
    PermissionError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)
_SQLITE_BAD_STATEMENT, _SQLITE_BAD_FILE = 1, (11, 26)


def is_local(error: Exception) -> bool:
    """Whether it says something about this host, so that other replicas may not raise it."""
    if isinstance(error, LocalFailure | MemoryError | SystemError | OSError):
        return not (isinstance(error, _BORROWED) and error.errno is None)
    # Every database driver has a class of this name for locks, full disks and lost connections.
    is_operational = any(kind.__name__ == "OperationalError" for kind in type(error).__mro__)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in _SQLITE_BAD_FILE or (is_operational and code != _SQLITE_BAD_STATEMENT)


def with_whole_stack[**P, R](call: Callable[P, R], *arguments: P.args, **options: P.kwargs) -> R:
    """Gives `call` the whole recursion limit, however deep its caller is."""
    limit, depth, frame = sys.getrecursionlimit(), 0, inspect.currentframe()
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    sys.setrecursionlimit(limit + depth)
    try:
        return call(*arguments, **options)
    finally:
        sys.setrecursionlimit(limit)


class Invoker:
    def __init__(self, report: Callable[[Exception], None], first_format: bool) -> None:
        self.encode = new_encoder(first_format=True) if first_format else new_request_encoder()
        self.notices = NoticeBuffer()
        self._report = report
        self._first_format = first_format

    def call(self, handler: Handler, request: Any, context: Context) -> Outcome:
        emitted = len(self.notices.values)
        try:
            # Encoded at once: the reply may be part of the state that the next request changes.
            reply = self.encode(handler(request, context))
        except Exception as error:
            for position in range(emitted, len(self.notices.values)):
                self.notices.audiences.pop(position, None)
            del self.notices.values[emitted:]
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
        if is_local(error) and not self._first_format:
            raise LocalFailure(
                f"the application raised {type(error).__name__}: {error}. The other nodes may not "
                "share that, so this one has stopped instead of replying. Nothing is lost: mend "
                "the cause, and start it again."
            ) from error
        self._report(error)
        # Its text can differ between processes, so only its type is replicated.
        return Failure(Cause.RAISED, type(error).__name__[:MAX_NAME_LENGTH])


def collect(outcomes: Iterable[Outcome], room: int) -> Results:
    """Draw outcomes in order, stopping once they have used up `room` bytes."""
    replies: list[bytes] = []
    failures: dict[int, Failure] = {}
    for outcome in outcomes:
        if type(outcome) is bytes:
            replies.append(outcome)
            room -= len(outcome)
        elif isinstance(outcome, Failure):
            failures[len(replies)] = outcome
            replies.append(_NONE)
            room -= outcome_size(outcome)
        if room <= 0:
            break
    return Results(len(replies), join_values(replies), failures)
