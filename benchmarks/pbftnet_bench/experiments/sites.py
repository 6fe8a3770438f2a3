"""The learners of the federations in `cases`: one honest kind, and ways to cheat."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from pbftnet_bench.experiments.roster import seed_for
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.models import get_weights, set_weights
from pbftnet_learner.models.datasets import Examples
from pbftnet_learner.models.sgd import Recipe
from pbftnet_learner.trainer.learners import Assignment, Learner


@dataclass(frozen=True)
class Training:
    """What a site does in a round. Its optimizer starts afresh each time."""

    steps: int | None = 10
    """None is one epoch."""
    batch_size: int = 32
    learning_rate: float = 0.1
    adam: bool = False


@dataclass(frozen=True, eq=False)
class Site(Learner):
    """Learns classes, or numbers if the labels are floats. Sites may share one module."""

    module: nn.Module
    examples: Examples
    training: Training
    seed: object

    def fit(self, assignment: Assignment) -> Tensors:
        training, count = self.training, len(self.examples)
        set_weights(self.module, assignment.weights)
        parameters = list(self.module.parameters())
        optimizer = (
            torch.optim.AdamW(parameters, training.learning_rate, fused=True)
            if training.adam
            else torch.optim.SGD(parameters, training.learning_rate, momentum=0.5, fused=True)
        )
        recipe = Recipe(training.steps or -(-count // training.batch_size), training.batch_size)
        is_regression = self.examples.labels.is_floating_point()
        loss = nn.functional.mse_loss if is_regression else nn.functional.cross_entropy
        for indices in recipe.batches(count, seed_for(self.seed, assignment.round)):
            batch = self.examples[indices]
            optimizer.zero_grad()
            torch.autograd.backward(loss(self.module(batch.features()), batch.labels))
            optimizer.step()
        return get_weights(self.module)


type Forgery = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From a site's own change and the model, both flat, to the change that it uploads."""


@dataclass(frozen=True, eq=False)
class Forger(Learner):
    """A site that alters its update before it uploads it."""

    site: Learner
    forge: Forgery

    def fit(self, assignment: Assignment) -> Tensors:
        base, trained = assignment.weights, self.site.fit(assignment)
        model, own = (
            torch.from_numpy(np.concatenate([each[name].ravel() for name in base]))
            for each in (base, trained)
        )
        parts = torch.split(model + self.forge(own - model, model), [v.size for v in base.values()])
        return {n: part.numpy().reshape(base[n].shape) for n, part in zip(base, parts, strict=True)}


def of_length(vector: torch.Tensor, length: torch.Tensor | float) -> torch.Tensor:
    return nn.functional.normalize(vector, dim=0) * length


def quality(module: nn.Module, weights: Tensors, examples: Examples) -> float:
    """Accuracy, or for numbers R², in percent."""
    set_weights(module, weights)
    with torch.no_grad():
        outputs, labels = module(examples.features()), examples.labels
    if labels.is_floating_point():
        return 100 * float(1 - (outputs - labels).square().mean() / labels.var())
    return 100 * float((outputs.argmax(1) == labels).float().mean())
