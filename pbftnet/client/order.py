"""Keeping submissions in order while one of them waits for its endorsement."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pbftnet.client.futures import Future


@dataclass(slots=True)
class Reservation:
    """An endorsed call's place in the queue."""

    turn: Future | None = None
    """Set by the call if it has to wait, and resolved once it is first."""
    is_left: bool = False


class SubmissionQueue:
    """The calls that wait behind an endorsed one. Empty while there is none.

    An endorsed call keeps its place until it has its outcome, because a change of members sends it
    back for new endorsements.
    """

    def __init__(self) -> None:
        self.waiting: deque[Reservation | Callable[[], None]] = deque()
        """A plain call waits as the function that sends it."""

    @contextmanager
    def reserve(self) -> Iterator[Reservation]:
        self.waiting.append(place := Reservation())
        try:
            yield place
        finally:
            place.is_left = True
            self._advance()

    def _advance(self) -> None:
        while self.waiting:
            first = self.waiting[0]
            if not isinstance(first, Reservation):
                first()
            elif not first.is_left:
                if first.turn is not None and not first.turn.done():
                    first.turn.set_result(None)
                return
            self.waiting.popleft()
