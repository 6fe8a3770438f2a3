"""The paper's score (formula 3) and its choice of winners (formulas 8 and 9)."""

from collections.abc import Sequence

import numpy as np

from pbftnet_learner.exact import ratio, total
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads
from pbftnet_learner.selection import Offer, knapsack

# Squared distances below this share of the squared lengths are rounding errors.
_ROUNDING = 1e-12


class Paper(Rule):
    """q = 1 − D²/mean(D²), where D is the distance from the weighted mean of all updates."""

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        gram = uploads.geometry.parameters
        distances = gram.distances_to(uploads.standing / total(uploads.standing))
        squares = distances * distances
        # Two updates are always equally far from their mean, and equal ones are not far at all.
        if len(gram) < 3 or total(squares) <= _ROUNDING * total(gram.products.diagonal()):
            return Judgement(np.ones(len(gram)))
        relative = ratio(squares, total(squares) / len(gram))
        flags = {
            trainer: f"its squared distance from the mean update is {value:.2f} times the average"
            for trainer, value in zip(uploads.trainers, relative, strict=True)
            if value > 1
        }
        return Judgement(1 - relative, flags)

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        """The most Σ score/bid, which favours a low bid over a good update."""
        unit = max((offer.bid for offer in offers), default=0) << 32
        return knapsack(offers, budget, lambda offer: offer.score * unit // offer.bid)
