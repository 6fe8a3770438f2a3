"""When a primary proposes. A slot costs as much as a dozen bundles, so it pays to fill one."""

from collections.abc import Set

from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.limits import Limits

_ENOUGH_BUNDLES = 64
_LINGER_TIMEOUTS = 0.002


class Batching:
    def __init__(self, mempool: Mempool, limits: Limits) -> None:
        self._mempool = mempool
        self._limits = limits
        self._proposed_at = 0.0
        self._crowd = 0
        self._waiting_since: float | None = None

    def on_executed(self, keys: Set[bytes]) -> None:
        """Callers who make one call at a time come straight back."""
        self._crowd = min(len(keys | self._mempool.due_keys), _ENOUGH_BUNDLES)

    def on_proposed(self, now: float) -> None:
        self._proposed_at, self._waiting_since = now, None

    def wait_s(self, now: float, in_flight: int, round_trip_s: float) -> float:
        """How much longer to let the next batch grow."""
        limits, mempool = self._limits, self._mempool
        waiting = len(mempool.due_keys)
        if waiting >= _ENOUGH_BUNDLES or mempool.due_bytes >= limits.batch_bytes // 16:
            return 0.0
        if in_flight:
            return self._proposed_at + max(round_trip_s / 4, limits.timeout_s / 25) - now
        if waiting >= self._crowd:
            return 0.0
        if self._waiting_since is None:
            self._waiting_since = now
        return self._waiting_since + _LINGER_TIMEOUTS * limits.timeout_s - now
