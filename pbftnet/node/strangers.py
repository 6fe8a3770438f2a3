"""Letting unknown keys show a node that has been away that they are members now.

A node that slept through changes of members may know no honest one that is left. The new members
dial it, and begin with the proofs of each epoch. A stranger is told nothing.
"""

import asyncio
import time
from collections.abc import Callable

from pbftnet.p2p import Stream

_ALONE_TIMEOUTS = 10
_VISIT_S = 1.0
_BETWEEN_VISITS_S = 5.0
_MOST_VISITORS = 16


class Strangers:
    def __init__(self, timeout_s: float, end_visits: Callable[[], None]) -> None:
        self._patience_s = _ALONE_TIMEOUTS * timeout_s
        self._end_visits = end_visits
        self._alone_since: float | None = time.monotonic()
        self._came_at: dict[bytes, float] = {}

    def on_company(self, has_quorum: bool) -> None:
        self._alone_since = None if has_quorum else self._alone_since or time.monotonic()

    @staticmethod
    def on_visit(stream: Stream) -> None:
        """One that has proved itself then dials again, and is taken for the member that it is."""
        asyncio.get_running_loop().call_later(_VISIT_S, stream.close)

    def allow(self, public_key: bytes) -> bool:
        now = time.monotonic()
        if self._alone_since is None or now < self._alone_since + self._patience_s:
            return False
        self._came_at = {k: at for k, at in self._came_at.items() if now < at + _BETWEEN_VISITS_S}
        if public_key not in self._came_at and len(self._came_at) < _MOST_VISITORS:
            self._came_at[public_key] = now
            asyncio.get_running_loop().call_later(1.1 * _VISIT_S, self._end_visits)
        return now < self._came_at.get(public_key, -_VISIT_S) + _VISIT_S
