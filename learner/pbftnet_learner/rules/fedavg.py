"""McMahan et al.'s federated averaging, for partners who trust each other."""

from collections.abc import Sequence

import numpy as np

from pbftnet_learner.aggregation import weighted_sum
from pbftnet_learner.exact import Floats
from pbftnet_learner.formats.update import Update
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads


class FedAvg(Rule):
    """Every valid update scores 1, and counts by its trainer's listed weight alone."""

    weighs_reputation = False

    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        return Judgement(np.ones(len(uploads.trainers)))

    def combine_buffer(self, name: str, updates: Sequence[Update], weights: Floats) -> Floats:
        return weighted_sum(name, updates, weights)
