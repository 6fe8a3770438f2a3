"""The figures that the robust rule weighs, one for each update. None depends on its length."""

from functools import cached_property

import numpy as np

from pbftnet_learner.exact import Floats, Mask, ratio, root, total
from pbftnet_learner.geometry import Geometry
from pbftnet_learner.rules.robust.history import (
    Memory,
    Record,
    dot,
    pack_direction,
    unit,
    unpack_directions,
    unpack_floats,
)

_MEAN_OVER_ROUNDS = 10


class Evidence:
    def __init__(self, geometry: Geometry, memory: Memory, records: list[Record]) -> None:
        self.geometry = geometry
        self.directions = unit(geometry.sketches)
        self.packed = [pack_direction(sketch) for sketch in geometry.sketches]
        self.habits = unit(unpack_directions([record.habit for record in records]))
        self.suspicion = np.array([record.suspicion for record in records])
        self.rounds = np.array([record.rounds for record in records])
        self._memory = memory
        self._records = records
        self._progress = unit(geometry.model.sketch - unpack_floats(memory.first_model))
        self._last_step = unit(geometry.model.sketch - unpack_floats(memory.last_model))

    @cached_property
    def with_model(self) -> Floats:
        """The mean of two cosines: with the model, and with all that it has learnt in this task.

        Labels that the model mostly predicts make it more confident, whichever classes they are.
        Wrong labels and reversed gradients make it unlearn.
        """
        return (self.geometry.model.cosines + dot(self.directions, self._progress)) / 2

    @cached_property
    def with_own_past(self) -> Floats:
        """The cosine with the trainer's habit. Skewed data pulls the same way in every round."""
        return dot(self.directions, self.habits)

    def with_peers(self, crowd: Mask) -> Floats:
        """The median cosine with the crowd's other updates."""
        cosines = self.geometry.parameters.cosines
        everyone = np.arange(len(crowd))
        return np.array([np.median(cosines[i, crowd & (everyone != i)]) for i in everyone])

    @cached_property
    def mean_with_model(self) -> Floats:
        return self._running_mean([record.with_model for record in self._records], self.with_model)

    def mean_response(self, crowd: Mask) -> Floats:
        """The running mean cosine between how an update has turned and how the crowd's have.

        Each step of the model turns all true gradients of real data the same way, even near
        convergence. It turns reversed ones the other way, and fabricated ones not at all.
        """
        last = unit(unpack_directions([record.last for record in self._records]))
        turns = unit(self.directions - last) * last.any(axis=1, keepdims=True)
        others = total(turns[crowd]) - turns * crowd[:, None]
        before = [record.response for record in self._records]
        return self._running_mean(before, dot(turns, unit(others)))

    @cached_property
    def overlaps(self) -> Floats:
        """The cosines between updates, less the part that anyone can read off the public models."""
        overlaps = self.geometry.parameters.cosines
        basis: list[Floats] = []
        for public in (self._last_step, self._progress):
            for earlier in basis:
                public = public - earlier * dot(public, earlier)
            if dot(public, public) > 1e-6:
                basis.append(unit(public))
                along = dot(self.directions, basis[-1])
                overlaps = overlaps - along[:, None] * along[None, :]
        return overlaps

    def substance(self, crowd: Mask, share: float = 1.0) -> Floats:
        """An update's mean overlap, in either sign, with the least related `share` of the crowd.

        Real gradients have a few directions in common, however different the data. Noise overlaps
        with nothing, and a replay of the model's own steps has nothing left to overlap with.
        """
        others = crowd[:, None] & ~np.eye(len(crowd), dtype=bool)
        ranked = np.sort(np.where(others, np.abs(self.overlaps), np.inf), axis=0)
        count = int(share * (crowd.sum() - 1))
        return ratio(total(ranked[:count]), count)

    def gaps_to_past(self, trainers: list[str]) -> Floats:
        """The distance from each update's direction to that of each trainer's last upload."""
        now = unpack_directions(self.packed)
        records = self._memory.records
        past = unpack_directions([records.get(name, Record()).last for name in trainers])
        lengths = root(dot(now, now)[:, None] * dot(past, past)[None, :])
        return root(2 - 2 * ratio(now @ past.T, lengths))

    def _running_mean(self, before: list[float], now: Floats) -> Floats:
        """It starts with a trainer's second update, the first that can have turned."""
        uptake = ratio(1, np.minimum(self.rounds, _MEAN_OVER_ROUNDS))
        mean: Floats = (1 - uptake) * np.array(before) + uptake * now
        return mean
