"""What each update is worth to the publisher, going by its reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pbftnet_learner.exact import Floats, Mask, ratio, root, total
from pbftnet_learner.geometry import Geometry, Gram
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.features import Features, chance
from pbftnet_learner.rules.robust.history import Credit, Memory, running_mean


class Appraisal:
    """The reference's word on each update. In a round without one, its earlier words fade."""

    def __init__(self, geometry: Geometry, memory: Memory, credits: Sequence[Credit], round: int):
        self._round = round
        self._credits = credits
        self._directions = Gram(geometry.parameters.cosines)
        self.on_probation: Mask = round <= self._past("barred_until")
        self.was_in_group: Mask = self._past("in_group")
        self.reference_trend = memory.reference
        self.unused = "there was none"
        self._cosines, shares = np.zeros(len(credits)), np.ones(len(credits))
        if reference := geometry.reference:
            with_model = np.array([reference.with_model])
            own = Features(
                reference.sketch[None], with_model, [memory.reference], geometry.model, memory
            )
            (self.reference_trend,) = own.trends(round, np.zeros(1, bool))
            # What cannot be bought must not take the place of what can.
            mix = best_mix(self._directions, reference.cosines, ~self.on_probation)
            length = root(total(self._directions.products_with(mix) * mix))
            fit = float(ratio(total(mix * reference.cosines), length))
            self.unused = _objection(own, fit, geometry)
            if not self.unused:
                self._cosines, shares = reference.cosines, len(mix) * mix / total(mix)

        self.used = not self.unused
        self._rounds = self._past("rounds") + self.used
        count = self._rounds * self.used
        self.worth = running_mean(self._past("worth"), shares, count)
        """Each trainer's part in the best mix, of late. The mean is 1."""
        agreement = running_mean(self._past("agreement"), self._cosines, count)
        self._agreement, self._chance = agreement, chance(geometry)
        self._novelty, self._overlap = self._past("novelty"), self._past("overlap")

        harmful = -thresholds.HARMFUL - self._chance
        self.useful: Mask = (self.worth >= thresholds.USEFUL_WORTH) & (self._cosines > harmful)
        self._usual = float(np.median(agreement[self.useful])) if self.useful.any() else 0.0
        fair = (self.worth >= 1) | (agreement > thresholds.FAIR_AGREEMENT * self._usual)
        self.vouches: Mask = self.useful & (self._cosines > 0) & fair
        behind = min(self._usual - thresholds.FAR_BEHIND, self._usual * thresholds.FAINT)
        useless = agreement < max(behind, -thresholds.USELESS) - self._chance
        self.rejects: Mask = ~self.useful & useless
        """Whose updates are not worth buying, whatever the checks say."""
        worthless = self.worth < thresholds.NO_WORTH
        of_late = worthless & (agreement < harmful / 3) & (self._cosines < 0)
        self.accuses: Mask = (self._cosines < harmful) | of_late
        """Against whom it speaks, now or of late. Being of no use is not enough."""
        self._record = self._past("record") + self._cosines * max(self._usual, 0)
        is_mild = self._cosines > harmful - self._usual / 2
        self.excuses: Mask = is_mild & (self._record > thresholds.GOOD_RECORD)
        """Who helped at first and now hinders a little, as a site with some wrong labels does."""

    def find_redundant(self, in_group: Mask, overlap: Floats) -> Mask:
        """The members of groups that bring nothing of their own, such as a mean of other updates.

        An update's novelty is its agreement with the part of the reference that the best mix of
        the other updates leaves. Like the record, it counts most in rounds with a clear signal.
        """
        if not (self.used and in_group.any()):
            return np.zeros_like(in_group)
        mix = best_mix(self._directions, self._cosines, ~self.on_probation & ~in_group)
        novelty = self._cosines - self._directions.products_with(mix)
        usual = max(self._usual, 0)
        self._novelty += (novelty - thresholds.LEAST_NOVELTY * usual) * usual * in_group
        self._overlap += (overlap - thresholds.OWN_OVERLAP - self._chance) * in_group
        is_hollow: Mask = (self._novelty < 0) & (self._overlap < 0)
        return in_group & mix.any() & (self.worth < 1) & is_hollow

    def credits(self, in_group: Mask, harmful: Mask) -> list[Credit]:
        offences = self._past("offences") + harmful
        term = np.minimum(offences * thresholds.PROBATION_ROUNDS, thresholds.LONGEST_PROBATION)
        until = np.where(harmful, self._round + term, self._past("barred_until"))
        means = (self.worth, self._agreement, self._rounds, self._record)
        columns = (*means, self._novelty, self._overlap, in_group, offences, until)
        return [Credit(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]

    def _past(self, field: str) -> NDArray[Any]:
        return np.array([getattr(credit, field) for credit in self._credits])


def best_mix(directions: Gram, cosines: Floats, allowed: Mask) -> Floats:
    """The a ≥ 0 with the least |Σ aᵢdᵢ − g|² + RIDGE·|a|², given each dᵢ's cosine with g.

    Nesterov's projected gradient, for a fixed number of steps so that the bits are fixed too.
    """
    ridge = thresholds.RIDGE
    steepest = float(total(np.abs(directions.products)).max()) + ridge
    momentum = float((root(steepest) - root(ridge)) / (root(steepest) + root(ridge)))
    mix = ahead = np.zeros(len(cosines))
    for _ in range(thresholds.SOLVER_STEPS):
        slope = directions.products_with(ahead) + ridge * ahead - cosines
        mix, before = np.maximum(ahead - slope / steepest, 0) * allowed, mix
        ahead = mix + momentum * (mix - before)
    return mix


def _objection(reference: Features, fit: float, geometry: Geometry) -> str:
    """A publisher can make mistakes too, and trainers must not pay for them."""
    by_chance = chance(geometry) * float(root(len(geometry.parameters)))
    if fit < min(by_chance, thresholds.ENOUGH_FIT):
        return "no mix of the updates resembles it"
    conduct = reference.alignment[0] + thresholds.RECOIL_WEIGHT * reference.recoil[0]
    if reference.turns[0] and conduct < -thresholds.HARMFUL - chance(geometry):
        return "it works against what the model has learnt"
    return ""
