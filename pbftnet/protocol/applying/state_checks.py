"""Digesting the application's state, to compare it with the log's and with the other replicas'."""

from collections.abc import Callable, Iterator

from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.snapshots import SnapshotWriter, StateReader, Unsavable
from pbftnet.protocol.limits import MIB, Limits
from pbftnet.protocol.wire.records import Archive, StateDigest

_SHARE_OF_TIME = 0.01
_SHARE_OF_IDLE_TIME = 0.1
_SHARE_OF_REPLAY = 0.2
_MOST_CREDIT_S = 0.01
_PERIOD_MS = 2000
_BYTES_PER_PERIOD = 2 * MIB


class StateChecks:
    """There are three occasions, apart from snapshots.

    - Shared: at the first batch of each period of agreed time, which grows with the state.
    - Idle: once nothing has run for a moment. New work cuts this one short.
    - Own: after any batch, within a hundredth of the time. These only guard a later replay.
    """

    def __init__(
        self,
        executor: Executor,
        archive: Archive,
        limits: Limits,
        divergence: Divergence,
        stopwatch: Callable[[], float],
    ) -> None:
        self._executor = executor
        self._archive = archive
        self._limits = limits
        self._divergence = divergence
        self._stopwatch = stopwatch
        self.logged: dict[int, StateDigest] = {}
        """What earlier runs found, for the slots that are yet to be executed again."""
        self.latest: StateDigest | None = None
        self.failure: Unsavable | None = None
        self._checked_index = self._size = 0
        self._cost_s = 0.0
        self._credit_s, self._credited_at = _MOST_CREDIT_S, stopwatch()
        self._idle_check: Iterator[None] | None = None

    @property
    def is_checking(self) -> bool:
        return self._idle_check is not None

    def resume(self, size: int) -> None:
        """From a snapshot, whose digest is not taken: newer code may hold it in another shape."""
        system = self._executor.system
        self._checked_index, self._size, self._idle_check = system.index, size, None
        earlier = [each for each in self.logged.values() if each.sequence <= system.sequence]
        self.logged = {s: each for s, each in self.logged.items() if s > system.sequence}
        self.latest = max(earlier, key=lambda each: each.sequence, default=None)
        if self.latest is not None and self.latest.index == system.index:
            self._divergence.on_own_state(self.latest, is_shared=False)

    def interrupt(self) -> None:
        self._idle_check = None

    def after_batch(self, previous_ms: int) -> Iterator[None]:
        system, divergence = self._executor.system, self._divergence
        if logged := self.logged.pop(system.sequence, None):
            # The last one would show any lasting difference. The others say where it began.
            if not self.logged or self._can_afford(_SHARE_OF_REPLAY):
                yield from self._check(logged, is_shared=False)
            elif divergence.is_void(logged.sequence):
                self._archive.append(StateDigest(logged.sequence, logged.index, b""))
        elif not divergence.is_replaying and self._size <= self._limits.compared_state_bytes:
            # Periods are powers of two, so replicas that differ on the size still share some.
            period_ms = _PERIOD_MS << (self._size // _BYTES_PER_PERIOD).bit_length()
            is_shared = previous_ms // period_ms != system.timestamp_ms // period_ms
            if system.index == self._checked_index:
                if is_shared and self.latest and self.latest.index == system.index:
                    divergence.on_own_state(self.latest, is_shared=True)
            elif is_shared or self._can_afford(_SHARE_OF_TIME):
                yield from self._check(None, is_shared, self._limits.compared_state_bytes)

    def on_rest(self, rested_s: float) -> None:
        is_due = self._executor.system.index != self._checked_index and not self._idle_check
        if is_due and rested_s >= self._limits.rest_s and self._can_afford(_SHARE_OF_IDLE_TIME):
            self._idle_check = self._check(None, is_shared=False)

    def step(self) -> None:
        if self._idle_check is not None and next(self._idle_check, True):
            self._idle_check = None

    def on_snapshot(self, writer: SnapshotWriter) -> None:
        self._size = writer.state.size
        is_new = self.latest is None or writer.sequence >= self.latest.sequence
        if writer.index > self._checked_index and is_new:
            found = StateDigest(writer.sequence, writer.index, writer.state.digest)
            self._accept(found, self.logged.pop(writer.sequence, None), is_shared=True)

    def _can_afford(self, share: float) -> bool:
        now = self._stopwatch()
        earned_s, self._credited_at = (now - self._credited_at) * share, now
        self._credit_s = min(self._credit_s + earned_s, _MOST_CREDIT_S)
        return self._credit_s >= min(self._cost_s, _MOST_CREDIT_S)

    def _check(
        self, logged: StateDigest | None, is_shared: bool, most_bytes: float = float("inf")
    ) -> Iterator[None]:
        system, stopwatch = self._executor.system, self._stopwatch
        self._cost_s, started, paused_at = 0.0, stopwatch(), 0
        try:
            state = StateReader(self._executor.app)
            for _ in state:
                if state.size >= paused_at + self._limits.chunk_bytes:
                    self._pay(stopwatch() - started)
                    paused_at, self._size = state.size, max(self._size, state.size)
                    if state.size > most_bytes:
                        return
                    yield
                    started = stopwatch()
        except Unsavable as failure:
            self.failure, self._checked_index = failure, system.index
            return
        self._pay(stopwatch() - started)
        self._size, self.failure = state.size, None
        self._accept(StateDigest(system.sequence, system.index, state.digest), logged, is_shared)

    def _pay(self, seconds: float) -> None:
        self._cost_s += seconds
        self._credit_s -= seconds

    def _accept(self, found: StateDigest, logged: StateDigest | None, is_shared: bool) -> None:
        divergence = self._divergence
        if logged is None or divergence.is_void(logged.sequence):
            # A replay must not vouch for what it has yet to compare.
            if logged is not None or not self.logged:
                self._archive.append(found)
        elif logged == found:
            divergence.agreed = max(divergence.agreed, found.sequence)
        else:
            divergence.on_log_missed(found.sequence, "states")
            return
        self.latest, self._checked_index = found, found.index
        divergence.on_own_state(found, is_shared)
