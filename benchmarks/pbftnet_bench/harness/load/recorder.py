"""Latencies, throughput over time and stalls, at two list appends a request."""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from operator import sub

STEP_S = 0.1
"""The width of one step of the timeline."""

_BIN_RATIO = 1.005
_SHORTEST_S = 1e-6


class Recorder:
    """Append to `times` and `latencies` at each reply, and call `fold` often to empty them."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.latencies: list[float] = []
        self.from_threads: deque[tuple[float, float]] = deque()
        """Other threads append a time and its latency here instead."""
        self.in_step: list[Recorder] = []
        """Recorders that begin and end with this one."""
        self.replies = 0
        """Folded so far, the warm-up's included."""
        self.begin()

    def begin(self) -> None:
        """End the warm-up: forget what came so far."""
        for other in self.in_step:
            other.begin()
        self._collect()
        self._clear()
        self.started = self._last_reply = time.perf_counter()
        self._ended = math.inf
        self._bins: Counter[int] = Counter()
        self._steps: Counter[int] = Counter()
        self.longest_stall_s = self.slowest_s = 0.0

    def end(self) -> None:
        """Later replies still count for latency and stalls, but not for throughput."""
        for other in self.in_step:
            other.end()
        self._ended = min(self._ended, time.perf_counter())

    @property
    def elapsed_s(self) -> float:
        return min(self._ended, time.perf_counter()) - self.started

    def fold(self) -> None:
        self._collect()
        if self.times:
            self._fold_times()
            self._fold_latencies()
            self._clear()

    def gave_up(self, waited_s: float) -> None:
        """A call timed out, so the stall that it sat through ended with no reply."""
        self.fold()
        silence = min(waited_s, time.perf_counter() - self._last_reply)
        self.longest_stall_s = max(self.longest_stall_s, silence)

    def percentile_ms(self, percent: float) -> float | None:
        rank = self._bins.total() * percent / 100
        for index, count in sorted(self._bins.items()):
            rank -= count
            if rank <= 0:
                return 1000 * min(_SHORTEST_S * math.pow(_BIN_RATIO, index + 0.5), self.slowest_s)
        return None

    def ops_per_second(self) -> float:
        return self._steps.total() / self.elapsed_s

    def ops_between(self, start_s: float, end_s: float) -> float | None:
        """The rate over the whole steps in that span, if there are any."""
        steps = self.timeline()[math.ceil(start_s / STEP_S) : int(end_s / STEP_S)]
        return sum(steps) / len(steps) if steps else None

    def timeline(self) -> list[int]:
        """Replies a second, in each whole step."""
        return [round(self._steps[step] / STEP_S) for step in range(int(self.elapsed_s / STEP_S))]

    def _collect(self) -> None:
        waiting = self.from_threads
        for at, latency in sorted(waiting.popleft() for _ in range(len(waiting))):
            self.times.append(at)
            self.latencies.append(latency)

    def _fold_times(self) -> None:
        times = self.times
        gaps = list(map(sub, times, [self._last_reply, *times], strict=False))
        if max(gaps) > self.longest_stall_s:
            # Silence is a stall only while a call waits, which at a low rate is not always.
            self.longest_stall_s = max(
                self.longest_stall_s, *map(min, gaps, self.latencies, strict=False)
            )
        self._last_reply = times[-1]
        position, stop = 0, bisect_left(times, self._ended)
        while position < stop:
            step = int((times[position] - self.started) / STEP_S)
            after = bisect_left(times, self.started + (step + 1) * STEP_S, position + 1, stop)
            self._steps[step] += after - position
            position = after

    def _fold_latencies(self) -> None:
        latencies, position = sorted(self.latencies), 0
        self.slowest_s = max(self.slowest_s, latencies[-1])
        while position < len(latencies):
            index = int(math.log(max(latencies[position] / _SHORTEST_S, 1), _BIN_RATIO))
            after = bisect_left(latencies, _SHORTEST_S * _BIN_RATIO ** (index + 1), position + 1)
            self._bins[index] += after - position
            position = after

    def _clear(self) -> None:
        self.replies += len(self.times)
        self.times.clear()
        self.latencies.clear()
