"""Finding, during development, the request after which a state can no longer be saved."""

import asyncio
import functools
import reprlib
import time
from collections.abc import Callable
from typing import Any

from pbftnet.errors import PbftnetError
from pbftnet.protocol.execution.application import Application, Context
from pbftnet.protocol.execution.snapshots import application_pieces

_SMALL_STATE_BYTES = 4096
_ALLOWANCE_S = 1.0
_SHARE_OF_TIME = 0.1


class StateCheck:
    """Tries to save the state at whichever node executes a request first.

    A small state is tried after every request. A larger one is tried after each turn of the loop,
    as far as a tenth of the time allows, so a failure may name a run of requests.
    """

    def __init__(self, on_failure: Callable[[PbftnetError], None]) -> None:
        self._on_failure = on_failure
        self._saved_index = self._index = self._size = 0
        self._unsaved: tuple[Application, Any, str] | None = None
        self._allowance_s, self._allowed_at = _ALLOWANCE_S, time.monotonic()
        self._due: asyncio.Handle | None = None
        self._subclass_of = functools.cache(self._checking_subclass)
        self.has_failed = False

    def attach[App: Application](self, app: App) -> App:
        """Gives `app` a subclass, since its own attributes may be the state that it saves."""
        if not isinstance(app, Application):
            return app  # `serve` says what is wrong with it.
        object.__setattr__(app, "__class__", self._subclass_of(type(app)))
        return app

    def _checking_subclass(self, kind: type[Application]) -> type[Application]:
        @functools.wraps(kind.execute)
        def execute(app: Application, request: Any, context: Context) -> Any:
            try:
                return kind.execute(app, request, context)
            finally:
                self._after(app, request, context)

        def tick(app: Application, context: Context) -> None:
            try:
                kind.tick(app, context)
            finally:
                self._after(app, None, context)

        body = {"execute": execute, "tick": tick, "__module__": kind.__module__, "__slots__": ()}
        return type(kind.__name__, (kind,), body)

    def _after(self, app: Application, request: Any, context: Context) -> None:
        if context.index > self._index and not self.has_failed:
            self._index, self._unsaved = context.index, (app, request, context.client)
            self._check_when_affordable()

    def check(self) -> None:
        """Now, whatever it costs."""
        if self._due is not None:
            self._due.cancel()
        unsaved, self._unsaved, self._due = self._unsaved, None, None
        if unsaved is None:
            return
        app, request, client = unsaved
        try:
            self._size = sum(map(len, application_pieces(app).encoded))
        except PbftnetError as error:
            self.has_failed = True
            first, last = self._saved_index + 1, self._index
            which = f"request {last}" if first == last else f"one of requests {first} to {last}"
            shown = f"{reprlib.repr(request)} from {client}" if client else "a tick"
            shown = shown if first == last else f"the last is {shown}"
            self._on_failure(
                PbftnetError(f"the state cannot be saved after {which} ({shown}): {error}")
            )
        self._saved_index = self._index

    def _check_when_affordable(self) -> None:
        if self._size <= _SMALL_STATE_BYTES:
            self.check()
        elif self._due is None:
            loop, now = asyncio.get_running_loop(), time.monotonic()
            earned_s = (now - self._allowed_at) * _SHARE_OF_TIME
            self._allowance_s = min(_ALLOWANCE_S, self._allowance_s + earned_s)
            self._allowed_at = now
            if self._allowance_s > 0:
                self._due = loop.call_soon(self._check_and_pay)
            else:
                self._due = loop.call_later(
                    -self._allowance_s / _SHARE_OF_TIME, self._check_and_pay
                )

    def _check_and_pay(self) -> None:
        started = time.thread_time()
        self.check()
        self._allowance_s -= time.thread_time() - started
