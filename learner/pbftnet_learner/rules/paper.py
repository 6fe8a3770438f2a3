"""Formula 3, the paper's score."""

import numpy as np

from pbftnet_learner.exact import ratio, total
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads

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
