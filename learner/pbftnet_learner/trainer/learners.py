"""What a trainer brings: something that turns a round's weights into better ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import pbftnet
from pbftnet_learner.formats.container import Tensors


@dataclass(frozen=True)
class Assignment:
    round: int
    """From 1."""
    rounds: int
    weights: Tensors
    """Read-only arrays, in the publisher's order."""
    extra: Mapping[str, Any]
    """The task file's free settings. They are a stranger's data."""


class Learner(ABC):
    """One object serves every round, so it keeps whatever it likes between them."""

    @abstractmethod
    def fit(self, assignment: Assignment) -> Tensors:
        """Train from `assignment.weights`, and return the new weights under the same names."""

    def save(self) -> bytes:
        """What should outlast a restart. It is stored with each update, and never published."""
        return b""

    def load(self, saved: bytes) -> None:
        """Take up what `save` returned before a restart."""
        if saved:
            raise pbftnet.ConfigError(
                f"{type(self).__name__} cannot load the state that another learner saved for this "
                "task. Go on with that learner, or choose another state folder."
            )


class FlowerLearner(Learner):
    """Drives a Flower `NumPyClient`, whose parameter list follows the model file's order."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def fit(self, assignment: Assignment) -> Tensors:
        weights = assignment.weights
        config = {k: v for k, v in assignment.extra.items() if isinstance(v, int | float | str)}
        config["server_round"] = assignment.round
        # Flower lets a client leave this method out, and it then gives no arrays.
        if len(own := self._client.get_parameters(dict(config))):
            _check_order(own, weights)
        trained, _, _ = self._client.fit([np.array(each) for each in weights.values()], config)
        _check_order(trained, weights)
        return dict(zip(weights, map(np.asarray, trained), strict=True))


def as_learner(given: object) -> Learner:
    if isinstance(given, Learner):
        return given
    client = getattr(given, "numpy_client", given)
    if hasattr(client, "fit") and hasattr(client, "get_parameters"):
        return FlowerLearner(client)
    raise pbftnet.ConfigError(
        f"a {type(given).__name__} cannot train. Give a pbftnet_learner.Learner, such as a "
        "TorchLearner, or a Flower NumPyClient."
    )


def _check_order(arrays: list[Any], weights: Tensors) -> None:
    if [np.shape(each) for each in arrays] != [each.shape for each in weights.values()]:
        raise pbftnet.ConfigError(
            "the Flower client's parameters differ from the task's model in number, order or "
            "shape. The publisher fixes the order with pbftnet_learner.save_weights."
        )
