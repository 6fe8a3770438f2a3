"""Digesting the application's state, to compare it with the log's and with the other replicas'."""

from collections import deque
from collections.abc import Callable, Iterator

from pbftnet.protocol.consensus.divergence import Divergence, Finding
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.snapshots import SnapshotWriter, StateReader, Tally, Unsavable
from pbftnet.protocol.limits import MIB, Limits
from pbftnet.protocol.wire.encoding import hash_bytes
from pbftnet.protocol.wire.records import Archive, StateDigest

_SHARE_OF_TIME = 0.01
_SHARE_OF_IDLE_TIME = 0.1
_SHARE_OF_REPLAY = 0.2
_MOST_CREDIT_S = 0.2
_PERIOD_MS = 2000
_BYTES_PER_PERIOD = 2 * MIB


class StateChecks:
    """There are three occasions, apart from snapshots.

    - Before a batch's replies leave, so that changed code is found out even after a kill. These
      live on a hundredth of the time, which is saved up for batches that no other follows.
    - Shared: at the first batch of each period of agreed time, which grows with the state.
    - Idle: once nothing has run for a moment. New work cuts this one short.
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
        self._tried_index = -1
        self._size = 0
        self._cost_s = 0.0
        self._credit_s, self._credited_at = _MOST_CREDIT_S, stopwatch()
        self._idle_check: Iterator[None] | None = None

    @property
    def is_checking(self) -> bool:
        return self._idle_check is not None

    def resume(self, restored: Tally | None) -> None:
        """From a snapshot, whose own digest counts: newer code may hold it in another shape."""
        system = self._executor.system
        self.logged = {s: each for s, each in self.logged.items() if s > system.sequence}
        self.latest = None
        if restored is not None:
            self._size, self._tried_index = restored.size, system.index
            self.latest = StateDigest(system.sequence, system.index, restored.digest)
            self._report(system.sequence, system.history, restored.digest, is_shared=True)

    def interrupt(self) -> None:
        self._idle_check = None

    def before_replies(self, is_last: bool) -> None:
        system = self._executor.system
        if self._is_due and self._is_small and system.sequence not in self.logged:
            needed_s = self._cost_s if is_last else max(self._cost_s, _MOST_CREDIT_S)
            if not self._divergence.is_replaying and self._earn(_SHARE_OF_TIME) >= needed_s:
                deque(self._check(False, self._limits.compared_state_bytes), maxlen=0)

    def after_batch(self, previous_ms: int) -> Iterator[None]:
        system, divergence = self._executor.system, self._divergence
        # Periods are powers of two, so replicas that differ on the size still share some.
        period_ms = _PERIOD_MS << (self._size // _BYTES_PER_PERIOD).bit_length()
        is_shared = previous_ms // period_ms != system.timestamp_ms // period_ms
        if system.sequence in self.logged:
            # The last one would show any lasting difference. The others say where it began.
            if len(self.logged) == 1 or self._earn(_SHARE_OF_REPLAY) >= self._cost_s:
                yield from self._check(is_shared)
            elif divergence.is_void(self.logged.pop(system.sequence).sequence):
                self._archive.append(StateDigest(system.sequence, system.index, b""))
        elif self.latest is not None and self.latest.index == system.index:
            self._report(system.sequence, system.history, self.latest.digest, is_shared)
        elif divergence.could_be_cleared_at(system.sequence):
            yield from self._check(is_shared=True)
        elif is_shared and self._is_due and self._is_small and not divergence.is_replaying:
            yield from self._check(is_shared, self._limits.compared_state_bytes)

    def on_rest(self, rested_s: float) -> None:
        if rested_s < self._limits.rest_s or self._idle_check or not self._executor.system.sequence:
            return
        # Reading a large state may block the node, so a pause between writes must not start it.
        is_rested = self._is_small or rested_s >= self._limits.rest_s * self._size / MIB
        if self._earn(_SHARE_OF_IDLE_TIME) >= 0 and self._is_due and is_rested:
            self._idle_check = self._check(is_shared=False)

    def step(self) -> None:
        if self._idle_check is not None and next(self._idle_check, True):
            self._idle_check = None

    def on_snapshot(self, writer: SnapshotWriter) -> None:
        self._size = writer.state.size
        if writer.sequence:
            found = StateDigest(writer.sequence, writer.index, writer.state.digest)
            self._accept(found, writer.history, is_shared=True)

    @property
    def _is_due(self) -> bool:
        return self._executor.system.index != self._tried_index

    @property
    def _is_small(self) -> bool:
        return self._size <= self._limits.compared_state_bytes

    def _earn(self, share: float) -> float:
        now = self._stopwatch()
        earned_s, self._credited_at = (now - self._credited_at) * share, now
        self._credit_s = min(self._credit_s + earned_s, _MOST_CREDIT_S)
        return self._credit_s

    def _pay(self, seconds: float) -> None:
        self._cost_s += seconds
        # Shared checks are made whatever they cost, and must not run up a debt without end.
        self._credit_s = max(self._credit_s - seconds, -self._cost_s)

    def _check(self, is_shared: bool, most_bytes: float = float("inf")) -> Iterator[None]:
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
            if system.sequence in self.logged:
                raise  # Earlier code could save it, and this code must not escape the comparison.
            self._pay(stopwatch() - started)
            self.failure, self._tried_index = failure, system.index
            return
        self._pay(stopwatch() - started)
        self._size, self.failure = state.size, None
        found = StateDigest(system.sequence, system.index, state.digest)
        self._accept(found, system.history, is_shared)

    def _accept(self, found: StateDigest, history: bytes, is_shared: bool) -> None:
        divergence, latest = self._divergence, self.latest
        logged = self.logged.pop(found.sequence, None)
        if logged is None:
            # A replay may yet miss the log, and must leave nothing that the right code would miss.
            if divergence.is_replaying:
                return
            if latest is None or latest.index != found.index:
                self._archive.append(found)
        elif logged != found:
            if not divergence.is_void(found.sequence):
                divergence.on_log_missed(latest.sequence if latest else 0, found.sequence, "states")
                return
            self._archive.append(found)
        self.latest, self._tried_index = found, found.index
        self._report(found.sequence, history, found.digest, is_shared)
        system = self._executor.system
        if system.index == found.index and system.sequence > found.sequence:
            self._report(system.sequence, system.history, found.digest, is_shared=False)

    def _report(self, sequence: int, history: bytes, digest: bytes, is_shared: bool) -> None:
        self._divergence.on_own_finding(Finding(sequence, hash_bytes(history + digest)), is_shared)
