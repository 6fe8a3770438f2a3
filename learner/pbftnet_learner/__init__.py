"""Federated learning on a pbftnet committee.

Names are imported on first use, so that committee members never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pbftnet_learner.committee.referee import Referee as Referee
    from pbftnet_learner.trainer.blocking import train as train
    from pbftnet_learner.trainer.learners import Assignment as Assignment
    from pbftnet_learner.trainer.learners import Learner as Learner
    from pbftnet_learner.trainer.participation import Earnings as Earnings
    from pbftnet_learner.trainer.participation import train_async as train_async
    from pbftnet_learner.trainer.torch_learner import TorchLearner as TorchLearner
    from pbftnet_learner.verdict_file import Outcome as Outcome
    from pbftnet_learner.weights import save_weights as save_weights

_HOMES = {
    "Assignment": "trainer.learners",
    "Earnings": "trainer.participation",
    "Learner": "trainer.learners",
    "Outcome": "verdict_file",
    "Referee": "committee.referee",
    "TorchLearner": "trainer.torch_learner",
    "save_weights": "weights",
    "train": "trainer.blocking",
    "train_async": "trainer.participation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
