"""Federated learning on a pbftnet committee.

Names are imported on first use, so that committee members never load torch.
"""

lazy from pbftnet_learner.committee.referee import Referee
lazy from pbftnet_learner.model_reader import fetch_model
lazy from pbftnet_learner.progress import RoundReport, read_rounds
lazy from pbftnet_learner.publisher.guide import guide, guide_async
lazy from pbftnet_learner.publisher.publishing import publish
lazy from pbftnet_learner.rehearsal import Rehearsal, rehearse
lazy from pbftnet_learner.trainer.flower_app import FlowerLearner
lazy from pbftnet_learner.trainer.learners import Assignment, Learner
lazy from pbftnet_learner.trainer.torch_learner import TorchLearner
lazy from pbftnet_learner.trainer.trainer import Earnings, train, train_async
lazy from pbftnet_learner.verdict import Outcome
lazy from pbftnet_learner.weights import save_weights

__all__ = [
    "Assignment",
    "Earnings",
    "FlowerLearner",
    "Learner",
    "Outcome",
    "Referee",
    "Rehearsal",
    "RoundReport",
    "TorchLearner",
    "fetch_model",
    "guide",
    "guide_async",
    "publish",
    "read_rounds",
    "rehearse",
    "save_weights",
    "train",
    "train_async",
]
