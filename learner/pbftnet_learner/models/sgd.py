"""The plain local training step of a classifier, on a GPU where there is one."""

import math
from dataclasses import dataclass

import torch
from torch import nn

import pbftnet
from pbftnet_learner.models.datasets import Examples

_EVALUATION_BATCH = 128


@dataclass(frozen=True)
class Recipe:
    """A round's SGD. Momentum starts from zero in each round."""

    steps: int = 10
    batch_size: int = 32
    learning_rate: float = 0.1
    momentum: float = 0.5

    def __post_init__(self) -> None:
        if self.steps < 1 or self.batch_size < 1:
            raise pbftnet.ConfigError("the steps and the batch size must be at least 1")
        if not (0 < self.learning_rate < math.inf and 0 <= self.momentum < 1):
            raise pbftnet.ConfigError("the learning rate must be positive, and momentum in [0, 1)")

    def batches(self, count: int, seed: int) -> torch.Tensor:
        """A row of example numbers for each step. None repeats until all have been used."""
        if count == 0:
            raise pbftnet.ConfigError("there are no examples to train on")
        generator = torch.Generator().manual_seed(seed)
        needed = self.steps * self.batch_size
        epochs = [torch.randperm(count, generator=generator) for _ in range(-(-needed // count))]
        return torch.cat(epochs)[:needed].view(self.steps, self.batch_size)


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def train_locally(module: nn.Module, examples: Examples, recipe: Recipe, seed: int) -> None:
    """Train `module` in place. Give each trainer and round its own seed."""
    device, autocast = _place(module)
    module.train()
    optimizer = torch.optim.SGD(module.parameters(), recipe.learning_rate, recipe.momentum)
    for indices in recipe.batches(len(examples), seed):
        batch = examples[indices]
        with autocast:
            outputs = module(batch.features().to(device))
            loss = nn.functional.cross_entropy(outputs, batch.labels.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()


def accuracy(module: nn.Module, examples: Examples) -> float:
    device, autocast = _place(module)
    module.eval()
    correct = 0
    with torch.no_grad(), autocast:
        for start in range(0, len(examples), _EVALUATION_BATCH):
            batch = examples[start : start + _EVALUATION_BATCH]
            guesses = module(batch.features().to(device)).argmax(1).cpu()
            correct += int((guesses == batch.labels).sum())
    return correct / len(examples)


def _place(module: nn.Module) -> tuple[torch.device, torch.autocast]:
    """Move the module to the best device. Convolutions get their fastest layout and type."""
    device = best_device()
    module.to(device)
    convolutions = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    for layer in convolutions:
        layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return device, torch.autocast("cuda", torch.bfloat16, enabled=bool(convolutions))
    has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return device, torch.autocast("cpu", enabled=has_bfloat16 and bool(convolutions))
