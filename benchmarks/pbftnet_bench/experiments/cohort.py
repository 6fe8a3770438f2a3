"""Trains many users in one process, and gives their updates as the rows of a matrix."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.formats.model import Model
from pbftnet_learner.models import get_weights, set_weights
from pbftnet_learner.models.datasets import Examples
from pbftnet_learner.models.sgd import Recipe, train_locally


def flatten(base: Model, weights: Tensors) -> torch.Tensor:
    """Parameters first, then buffers."""
    return torch.from_numpy(np.concatenate([weights[name].reshape(-1) for name in base.updated]))


def unflatten(base: Model, flat: torch.Tensor) -> Tensors:
    parts = torch.split(flat, [base.tensors[name].size for name in base.updated])
    return {
        name: part.numpy().reshape(base.tensors[name].shape)
        for name, part in zip(base.updated, parts, strict=True)
    }


def train_in_turn(
    module: nn.Module, base: Model, shares: Sequence[Examples], recipe: Recipe, seeds: Sequence[int]
) -> torch.Tensor:
    rows = []
    for share, seed in zip(shares, seeds, strict=True):
        set_weights(module, base.tensors)
        train_locally(module, share, recipe, seed)
        rows.append(flatten(base, get_weights(module)))
    return torch.stack(rows) - flatten(base, base.tensors)


def train_mlps_together(
    base: Model, shares: Sequence[Examples], recipe: Recipe, seeds: Sequence[int]
) -> torch.Tensor:
    """`train_in_turn` for the built-in MLP, in batched products, which is several times faster."""
    drawn = [
        share[recipe.batches(len(share), seed)] for share, seed in zip(shares, seeds, strict=True)
    ]
    inputs = torch.stack([batches.features().flatten(2) for batches in drawn], dim=1)
    labels = torch.stack([batches.labels for batches in drawn], dim=1)
    copies = [
        torch.tensor(np.atleast_2d(values)).repeat(len(shares), 1, 1).requires_grad_()
        for values in base.tensors.values()
    ]
    hidden, hidden_bias, output, output_bias = copies
    optimizer = torch.optim.SGD(copies, recipe.learning_rate, recipe.momentum, fused=True)
    for step_inputs, step_labels in zip(inputs, labels, strict=True):
        activations = torch.baddbmm(hidden_bias.mT, hidden, step_inputs.mT).relu_()
        logits = torch.baddbmm(output_bias.mT, output, activations)
        loss = nn.functional.cross_entropy(logits, step_labels) * len(shares)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    trained = torch.cat([copy.detach().flatten(1) for copy in copies], dim=1)
    return trained - flatten(base, base.tensors)
