"""Learners for PyTorch: your own module and step, or the built-in classifier's."""

import io
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import pbftnet
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.models.datasets import Examples
from pbftnet_learner.models.networks import get_weights, set_weights
from pbftnet_learner.models.sgd import Recipe, best_device, train_locally
from pbftnet_learner.trainer.learners import Assignment, Learner


class TorchLearner(Learner):
    """Each round loads the task's weights into `module`, and calls `step` with every batch.

    The module and each batch's tensors go to `device`, by default a GPU if there is one. The
    `state_dict` of everything in `keep`, such as an optimizer, outlasts a restart.
    """

    def __init__(
        self,
        module: nn.Module,
        loader: Iterable[Any],
        step: Callable[[Any], object],
        *,
        epochs: int = 1,
        keep: Sequence[Any] = (),
        device: torch.device | str | None = None,
    ) -> None:
        self.device = best_device() if device is None else torch.device(device)
        self.module = module.to(self.device)
        self._loader = loader
        self._step = step
        self._epochs = epochs
        self._keep = keep

    def fit(self, assignment: Assignment) -> Tensors:
        set_weights(self.module, assignment.weights)
        self.module.train()
        steps = 0
        for _ in range(self._epochs):
            for batch in self._loader:
                self._step(tree_map_only(torch.Tensor, lambda each: each.to(self.device), batch))
                steps += 1
        if not steps:
            # An unchanged model would be flagged, at a cost in reputation.
            raise pbftnet.ConfigError(
                "the loader gave no batch. It must start afresh each time, as a DataLoader does."
            )
        return get_weights(self.module)

    def save(self) -> bytes:
        buffer = io.BytesIO()
        torch.save([each.state_dict() for each in self._keep], buffer)
        return buffer.getvalue() if self._keep else b""

    def load(self, saved: bytes) -> None:
        states = torch.load(io.BytesIO(saved), "cpu", weights_only=True) if saved else []
        if states and len(states) != len(self._keep):
            super().load(saved)
        for kept, state in zip(self._keep, states, strict=False):
            kept.load_state_dict(state)


class Classifier(Learner):
    """Plain SGD on labelled examples. Trainers with the same data need different seeds."""

    def __init__(self, module: nn.Module, examples: Examples, recipe: Recipe, seed: object) -> None:
        self._module = module
        self._examples = examples
        self._recipe = recipe
        self._seed = seed

    def fit(self, assignment: Assignment) -> Tensors:
        set_weights(self._module, assignment.weights)
        seed = zlib.crc32(repr((self._seed, assignment.round)).encode())
        train_locally(self._module, self._examples, self._recipe, seed)
        return get_weights(self._module)
