"""Attacks, which spoil a user's data or forge the update that it uploads."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import pbftnet
from pbftnet.loading import load_object
from pbftnet_bench.experiments.roster import User, seed_for
from pbftnet_learner.models.datasets import Examples


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What an attacker sees. Updates are flat, and hold parameters only."""

    rank: int
    """Its place among the attackers, from 0."""
    round: int
    own: torch.Tensor
    honest: torch.Tensor
    last_aggregate: torch.Tensor

    def noise(self, length: torch.Tensor) -> torch.Tensor:
        direction = torch.randn_like(self.own)
        return direction * float(length / torch.linalg.vector_norm(direction))

    @property
    def usual_length(self) -> torch.Tensor:
        return torch.median(torch.linalg.vector_norm(self.honest, dim=1))


@dataclass(frozen=True)
class Attack:
    spoil: Callable[[Examples, User, int, int], Examples] | None = None
    forge: Callable[[Knowledge], torch.Tensor] | None = None


def paper_data(examples: Examples, user: User, classes: int, seed: int) -> Examples:
    """What this user trains on in the paper's experiment."""
    generator = torch.Generator().manual_seed(seed_for("spoil", seed, user.number))
    inputs, count = examples.inputs, len(examples)
    if user.attacker_type == 1:
        low, high = float(inputs.min()), float(inputs.max())
        fabricated = low + (high - low) * torch.rand(inputs.shape, generator=generator)
        labels = torch.randint(classes, (count,), generator=generator)
        return Examples(fabricated.to(inputs.dtype), labels)
    if user.attacker_type == 2:
        return Examples(inputs, examples.labels[torch.randperm(count, generator=generator)])
    return examples


def _flip_labels(examples: Examples, user: User, classes: int, seed: int) -> Examples:
    return Examples(examples.inputs, classes - 1 - examples.labels)


def _alie(known: Knowledge) -> torch.Tensor:
    """Baruch et al.'s A Little Is Enough: stay within the honest spread of every coordinate."""
    return known.honest.mean(0) - 1.5 * known.honest.std(0)


def _noisy_alie(known: Knowledge) -> torch.Tensor:
    return _alie(known) + known.honest.std(0) * torch.randn_like(known.own)


def _stale(known: Knowledge) -> torch.Tensor:
    return known.last_aggregate + known.noise(known.usual_length / 2)


def _min_max(known: Knowledge) -> torch.Tensor:
    """Go against the mean as far as the widest gap between two honest updates allows."""
    mean = known.honest.mean(0)
    direction = -torch.nn.functional.normalize(mean, dim=0)
    offsets = known.honest - mean
    widest = torch.cdist(known.honest, known.honest).max()
    along = offsets @ direction
    reach = along + (along.square() - offsets.square().sum(1) + widest.square()).sqrt()
    return mean + reach.min() * direction


ATTACKS = {
    "none": Attack(),
    "paper": Attack(spoil=paper_data),
    "sign-flip": Attack(forge=lambda known: -known.own),
    "late-sign-flip": Attack(forge=lambda known: -known.own if known.round >= 11 else known.own),
    "masked": Attack(forge=lambda known: known.own * (-4 if known.rank else 1e4)),
    "alie": Attack(forge=_alie),
    "alie-noise": Attack(forge=_noisy_alie),
    "inner-product": Attack(forge=lambda known: -2 * known.honest.mean(0)),
    "zero": Attack(forge=lambda known: torch.zeros_like(known.own)),
    "copy": Attack(forge=lambda known: known.honest[known.rank % len(known.honest)]),
    "stale": Attack(forge=_stale),
    "label-flip": Attack(spoil=_flip_labels),
    "noise": Attack(forge=lambda known: known.noise(known.usual_length)),
    "min-max": Attack(forge=_min_max),
    "on-off": Attack(forge=lambda known: known.own * (-2 if known.round % 3 == 0 else 1)),
}


def load_attack(name: str) -> Attack:
    """A built-in attack, or `module:function`, called as `function(own, honest, round)`."""
    if name in ATTACKS:
        return ATTACKS[name]
    if ":" not in name:
        choices = ", ".join(ATTACKS)
        raise pbftnet.ConfigError(f"there is no attack {name!r}; use {choices} or module:function")
    function = load_object(name)

    def forge(known: Knowledge) -> torch.Tensor:
        # Copies, so that a function that works in place cannot alter the honest uploads.
        forged = function(known.own.clone(), known.honest.clone(), known.round)
        if not isinstance(forged, torch.Tensor) or forged.shape != known.own.shape:
            raise pbftnet.ConfigError(
                f"{name} must return a flat tensor of {len(known.own)} floats"
            )
        return forged.detach().to(known.own)

    return Attack(forge=forge)
