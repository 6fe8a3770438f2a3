"""Noticing a primary that meets every deadline, and yet delivers much less than it could.

One that is slow on purpose looks like one that is overloaded, so, as in Aardvark (Clement et al.,
2009), the only test is to try another. Here that is done only on evidence, and ever more rarely.
"""

_LEAST_SHARE = 0.8
_LEAN_WINDOWS = 3
_FIRST_PAUSE_WINDOWS = 60


class Throughput:
    def __init__(self, f: int, window_s: float) -> None:
        self._f = f
        self._window_s = window_s
        self._elapsed_s = self._executing_s = 0.0
        self._first_work = self._complaints = 0
        self._best_rate = self._best_duty = 0.0
        self._lean_windows = self._good_windows = self._trials = self._paused_windows = 0
        self._next_pause = _FIRST_PAUSE_WINDOWS

    @property
    def is_lean(self) -> bool:
        return self._lean_windows >= _LEAN_WINDOWS

    def on_view_left(self) -> None:
        self._trials += self._lean_windows > 0
        self._lean_windows = self._good_windows = 0
        if self._trials > self._f:
            # An honest primary did no better, so it is the load that has changed.
            self._best_rate = self._best_duty = self._trials = 0
            self._paused_windows, self._next_pause = self._next_pause, 2 * self._next_pause

    def tick(self, elapsed_s: float, executing_s: float, work: int, complaints: int) -> None:
        """`work` is all that has been proposed, and `complaints` counts newly shown bundles."""
        self._elapsed_s += elapsed_s
        self._executing_s += executing_s
        self._complaints += complaints
        if self._elapsed_s < self._window_s:
            return
        rate, duty = (
            (work - self._first_work) / self._elapsed_s,
            self._executing_s / self._elapsed_s,
        )
        # A host that slows down delivers less too, but then its replicas are no less busy.
        is_low = rate < _LEAST_SHARE * self._best_rate and duty <= _LEAST_SHARE * self._best_duty
        is_lean = is_low and self._complaints >= 2 and not self._paused_windows
        self._lean_windows = self._lean_windows + 1 if is_lean else 0
        self._good_windows += not is_low
        if self._trials and self._good_windows >= self._next_pause:
            self._trials, self._next_pause = 0, 2 * self._next_pause
        self._paused_windows = max(0, self._paused_windows - 1)
        if rate > self._best_rate:
            # In steps, so that one burst sets no standard.
            self._best_rate += (rate - self._best_rate) / 2
            self._best_duty += (duty - self._best_duty) / 2
        self._elapsed_s = self._executing_s = 0.0
        self._first_work, self._complaints = work, 0
