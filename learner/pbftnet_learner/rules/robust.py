"""The default rule."""

import numpy as np

from pbftnet_learner.exact import ratio, total
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads


class Robust(Rule):
    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        gram = uploads.geometry.parameters
        if len(gram) < 3:
            return Judgement(np.ones(len(gram)))
        weights = np.ones(len(gram))
        for _ in range(20):
            distances = gram.distances_to(weights / total(weights))
            weights = 1 / np.maximum(distances, 1e-12)
        relative = ratio(distances, np.median(distances))
        flags = {
            trainer: f"it lies {value:.1f} times as far from the centre as the median update"
            for trainer, value in zip(uploads.trainers, relative, strict=True)
            if value > 1.6
        }
        shrink = np.minimum(1, ratio(np.median(gram.norms), gram.norms))
        return Judgement(np.minimum(1, (1.6 - relative) / 0.6), flags, shrink)
