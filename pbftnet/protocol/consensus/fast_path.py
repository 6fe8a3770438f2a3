"""When it pays to hold a commit back, in the hope that every member's prepare will decide the slot.

Only speed depends on this. The fast path is that of SBFT (Gueta et al., 2019), not of PBFT.
"""

from pbftnet.protocol.limits import Limits

_SMOOTHING = 1 / 16


class FastPath:
    def __init__(self, limits: Limits, start: int) -> None:
        self._limits = limits
        self._round_s = 0.0
        """From a proposal to a quorum's prepares, which is about what commits would take too."""
        self._lag_s = 0.0
        """From a quorum's prepares to everyone's."""
        self._last_unanimous = start
        self._paused_until = 0.0

    @property
    def patience_s(self) -> float:
        return 1.5 * self._round_s + self._limits.timeout_s / 1000

    def is_likely(self, sequence: int, now: float) -> bool:
        return (
            self._limits.takes_fast_path
            and sequence - self._last_unanimous <= self._limits.pipeline_depth
            and self._lag_s <= self.patience_s
            and now >= self._paused_until
        )

    def on_quorum(self, round_s: float) -> None:
        self._round_s += (min(round_s, self._limits.timeout_s) - self._round_s) * _SMOOTHING

    def on_unanimous(self, sequence: int, lag_s: float) -> None:
        self._last_unanimous = max(self._last_unanimous, sequence)
        self._lag_s += (min(lag_s, 4 * self.patience_s) - self._lag_s) * _SMOOTHING

    def on_waited_in_vain(self, now: float, waited_s: float) -> None:
        """So a member that misleads on purpose wastes a small share of the time."""
        self._paused_until = now + min(20 * waited_s, self._limits.timeout_s)
