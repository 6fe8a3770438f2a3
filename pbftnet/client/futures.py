"""A client's futures: when each one expires, and what the committee's results make of it."""

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any

from pbftnet.errors import NotEndorsed, OutcomeUnknown, Refused
from pbftnet.protocol.wire.messages import Cause, Failure, Results, error_of
from pbftnet.protocol.wire.values import decode_value

Future = asyncio.Future[Any]


class NotAdmitted(Refused):
    """The committee does not know the client's key."""


class StaleEndorsement(NotEndorsed):
    """The members changed in between, so the client collects endorsements again."""


class Deadlines:
    """One entry for all the calls of a loop turn, since a timer for each would halve the rate."""

    def __init__(self, on_new: Callable[[], None], on_full: Callable[[], None], full: int) -> None:
        """`on_new` is called for a turn's first call, and `on_full` after each `full` of them.

        `on_full` must call `start`.
        """
        self._create_future = asyncio.get_running_loop().create_future
        self._on_new = on_new
        self._on_full = on_full
        self._full = full
        self._new: dict[float | None, list[Future]] = {}
        self._running: list[tuple[float, list[Future]]] = []

    def __bool__(self) -> bool:
        return bool(self._new or self._running)

    def new_future(self, timeout: float | None) -> Future:
        group = self._new.get(timeout)
        if group is None or len(group) >= self._full:
            if group is not None:
                self._on_full()
            if timeout is not None and math.isnan(timeout):
                raise ValueError("a timeout is a number of seconds, or None")
            self._on_new()
            group = self._new[timeout] = []
        future = self._create_future()
        group.append(future)
        return future

    def start(self, now: float) -> None:
        for timeout, group in self._new.items():
            self._running.append((math.inf if timeout is None else now + timeout, group))
        self._new = {}

    def take_expired(self, now: float) -> list[Future]:
        expired, running = [], []
        for deadline, group in self._running:
            while group and group[-1].done():
                group.pop()
            if deadline <= now:
                expired += group
            elif group:
                running.append((deadline, group))
        self._running = running
        return expired


def fail(futures: Iterable[Future], error: Callable[[], Exception]) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(error())


def resolve(futures: Iterable[Future], result: object) -> None:
    for future in futures:
        if not future.done():
            future.set_result(result)


def settle(futures: list[Future], results: Results | None) -> None:
    if results is None:
        text = "the session was evicted by others of the same key, so the outcome is unknown"
        fail(futures, lambda: OutcomeUnknown(text))
        return
    try:
        values = decode_value(results.body)
    except ValueError as error:
        text = f"the call ran, but a reply is not a value: {error}"
        fail(futures, lambda: Refused(text))
        return
    for position, failure in results.failures.items():
        if not futures[position].done():
            futures[position].set_exception(_error_of(failure))
    for future, value in zip(futures, values, strict=True):
        if not future.done():
            future.set_result(value)


def _error_of(failure: Failure) -> Exception:
    is_stale = failure.cause is Cause.STALE_ENDORSEMENT
    return StaleEndorsement(failure.detail) if is_stale else error_of(failure)
