"""What each update is worth to the publisher, going by its reference."""

from collections.abc import Sequence

import numpy as np

from pbftnet_learner.exact import Floats, Mask, ratio, root, total
from pbftnet_learner.geometry import Geometry, Gram
from pbftnet_learner.rules.robust import thresholds
from pbftnet_learner.rules.robust.features import Features, chance
from pbftnet_learner.rules.robust.history import Credit, Memory, running_mean


class Appraisal:
    """The reference's word on each update. Without one, its earlier words fade."""

    def __init__(self, geometry: Geometry, memory: Memory, credits: Sequence[Credit], round: int):
        self._convictions = np.array([credit.convictions for credit in credits])
        self._barred_until = np.array([credit.barred_until for credit in credits])
        self.on_probation: Mask = round <= self._barred_until
        self._novelty = np.array([credit.novelty for credit in credits])
        self._rounds_in_group = np.array([credit.rounds_in_group for credit in credits])
        self._directions = directions = Gram(geometry.parameters.cosines)
        self.reference_trend = memory.reference
        self.cosines = np.zeros(len(credits))
        shares, self.unused = np.ones(len(credits)), "there was none"
        if reference := geometry.reference:
            own = Features(
                reference.sketch[None],
                np.array([reference.with_model]),
                [memory.reference],
                geometry.model,
                memory,
            )
            (self.reference_trend,) = own.trends(round, np.zeros(1, bool))
            # What cannot be bought must not take the place of what can.
            mix = best_mix(directions, reference.cosines, ~self.on_probation)
            length = root(total(directions.products_with(mix) * mix))
            fit = float(ratio(total(mix * reference.cosines), length))
            self.unused = _objection(own, fit, geometry)
            if not self.unused:
                self.cosines, shares = reference.cosines, len(mix) * mix / total(mix)

        self.used = not self.unused
        self._rounds = np.array([credit.rounds for credit in credits]) + self.used
        count = self._rounds if self.used else np.zeros(len(credits))
        self.worth = running_mean(np.array([credit.worth for credit in credits]), shares, count)
        """Each trainer's part in the best mix, of late. The mean is 1."""
        agreement = np.array([credit.agreement for credit in credits])
        self.agreement = running_mean(agreement, self.cosines, count)
        """Its cosine with the reference, of late."""

        harmful = -thresholds.HARMFUL - chance(geometry)
        self.useful: Mask = (self.worth >= thresholds.USEFUL_WORTH) & (self.cosines > harmful)
        self.vouches: Mask = self.useful & (self.cosines > 0)
        worthless = self.worth < thresholds.NO_WORTH
        usual = float(np.median(self.agreement[self.useful])) if self.useful.any() else 0.0
        self._usual = usual
        behind = min(usual - thresholds.FAR_BEHIND, usual * thresholds.FAINT)
        bar = max(behind, -thresholds.USELESS) - chance(geometry)
        self.rejects: Mask = worthless & (self.agreement < bar)
        of_late = worthless & (self.agreement < harmful / 3) & (self.cosines < 0)
        self.accuses: Mask = (self.cosines < harmful) | of_late
        """Against whom it speaks, now or of late. Being of no use is not enough."""

    def redundant(self, in_group: Mask) -> Mask:
        """The members of groups that bring nothing of their own, such as a mean of other updates.

        An update's novelty is its agreement with the part of the reference that the best mix of
        the other updates leaves.
        """
        if not (self.used and in_group.any()):
            return np.zeros_like(in_group)
        mix = best_mix(self._directions, self.cosines, ~self.on_probation & ~in_group)
        novelty = self.cosines - self._directions.products_with(mix)
        self._rounds_in_group = self._rounds_in_group + in_group
        mean = running_mean(self._novelty, novelty, self._rounds_in_group)
        self._novelty = np.where(in_group, mean, self._novelty)
        known = self._novelty < thresholds.LEAST_NOVELTY * self._usual
        return in_group & mix.any() & (self.worth < 1) & known

    def credits(self, round: int, convicted: Mask) -> list[Credit]:
        convictions = self._convictions + convicted
        term = np.minimum(convictions * thresholds.PROBATION_ROUNDS, thresholds.LONGEST_PROBATION)
        until = np.where(convicted, round + term, self._barred_until)
        columns = (
            self.worth,
            self.agreement,
            self._rounds,
            self._novelty,
            self._rounds_in_group,
            convictions,
            until,
        )
        return [Credit(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]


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
