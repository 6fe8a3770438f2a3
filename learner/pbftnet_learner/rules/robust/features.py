"""The figures that the robust rule weighs, one for each update. None depends on its length."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.exact import Floats, Mask, dot, ratio, root, unit
from pbftnet_learner.geometry import Geometry, Landmark
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.history import (
    Memory,
    Trend,
    pack_directions,
    running_mean,
    unpack_directions,
    unpack_floats,
)


def chance(geometry: Geometry) -> float:
    """A cosine that two random directions seldom exceed. It is large for a small model."""
    return float(thresholds.CHANCES / root(geometry.size))


def is_roomy(geometry: Geometry) -> bool:
    """Whether the model has so many parameters that no two honest updates point the same way."""
    return geometry.size >= thresholds.FEW_PARAMETERS


class Features:
    """How some updates lie to the model's path, and to their authors' earlier updates."""

    def __init__(
        self,
        sketches: Floats,
        with_model: Floats,
        trends: Sequence[Trend],
        model: Landmark,
        memory: Memory,
    ) -> None:
        self.directions = unit(sketches)
        self.packed = pack_directions(sketches)
        self.progress = unit(model.sketch - unpack_floats(memory.first_model))
        self.last_step = unit(model.sketch - unpack_floats(memory.last_model))

        self.alignment: Floats = (with_model + dot(self.directions, self.progress)) / 2
        """The mean of two cosines: with the model, and with all that it has learnt in this task.

        Labels that the model mostly predicts make it more confident, whichever classes they are.
        Wrong labels and reversed gradients make it unlearn.
        """

        self._smoothed = unit(unpack_directions([trend.smoothed for trend in trends]))
        self.has_past: Mask = np.asarray(self._smoothed.any(axis=1))
        self.with_own_past = dot(self.directions, self._smoothed)

        last = unit(unpack_directions([trend.last for trend in trends]))
        turned: Mask = np.array([0 < trend.round == memory.round for trend in trends])
        turned &= self.last_step.any()
        self.turns: NDArray[np.int64] = np.array([trend.turns for trend in trends]) + turned

        def mean(before: list[float], now: Floats) -> Floats:
            past: Floats = np.array(before)
            return np.where(turned, running_mean(past, now, self.turns), past)

        recoil = -dot(unit(self.directions - last), self.last_step)
        self.recoil = mean([trend.recoil for trend in trends], recoil)
        """The running mean cosine between how an update has turned and the last step, reversed.

        Once the model has taken a step, a true gradient asks for less of it, whatever the data
        and the loss. A reversed one asks for more, and a made-up one does not notice.
        """
        self.mean_alignment = mean([trend.alignment for trend in trends], self.alignment)

        self._sums = np.array([[trend.aligned, trend.usual] for trend in trends]).T

    def share_of(self, usual: float) -> Floats:
        """Each trainer's alignment over the whole task, as a share of the `usual` of its rounds.

        Rounds with a clear signal count most. In the others, it shows little but who was bought.
        """
        clear = max(usual, 0) * (self.turns > 0)
        self._sums = self._sums + np.array([self.alignment * clear, usual * clear])
        aligned, due = self._sums
        return np.where(due > thresholds.CLEAR_ALIGNMENT, ratio(aligned, due), 1)

    def trends(self, round: int, flagged: Mask) -> list[Trend]:
        uptake = np.where(flagged, thresholds.FLAGGED_UPTAKE, 2 * thresholds.UPTAKE)[:, None]
        smoothed = pack_directions((1 - uptake) * self._smoothed + uptake * self.directions)
        figures = (self.mean_alignment, self.recoil, self.turns, *self._sums + 0.0)
        columns = (self.packed, smoothed, *(each.tolist() for each in figures))
        return [Trend(round, *row) for row in zip(*columns, strict=True)]
