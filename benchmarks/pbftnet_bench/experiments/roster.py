"""The paper's 20 users: their bids, who attacks, and how data is dealt to them."""

import math
import zlib
from dataclasses import dataclass
from itertools import chain, cycle

import numpy as np
import torch

import pbftnet
from pbftnet_learner.models.datasets import Examples

BUDGET = 1000
_BIDS = (32, 113, 94, 110, 63, 36, 79, 82, 27, 81, 97, 39, 23, 93, 74, 71, 47, 53, 112, 71)
_ATTACKER_TYPES = (2, 1, 2, 2, 1, 1)
_FEWEST_EXAMPLES = 2


@dataclass(frozen=True)
class User:
    number: int
    bid: int
    attacker_type: int
    """0 for an honest user. In the paper, type 1 fabricates data and type 2 shuffles labels."""

    @property
    def name(self) -> str:
        return f"user-{self.number:02}"


def roster(users: int, attackers: int) -> tuple[User, ...]:
    """The first of the paper's users, of whom the last few attack."""
    if not 0 <= attackers < users <= len(_BIDS):
        raise pbftnet.ConfigError(
            f"there can be up to {len(_BIDS)} users, and one must be honest; "
            f"you asked for {attackers} attackers among {users}"
        )
    types = chain([0] * (users - attackers), cycle(_ATTACKER_TYPES))
    return tuple(map(User, range(1, users + 1), _BIDS, types, strict=False))


ROSTER = roster(len(_BIDS), len(_ATTACKER_TYPES))


def seed_for(*purpose: object) -> int:
    """A seed of its own for each use, so that a resumed run draws what an unbroken one would."""
    return zlib.crc32(repr(purpose).encode())


def hold_out(examples: Examples, count: int, seed: int) -> tuple[Examples, Examples]:
    """That many examples at random, and the rest."""
    held = torch.from_numpy(
        np.random.RandomState(seed_for("hold", seed)).permutation(len(examples))
    )
    return examples[held < count], examples[held >= count] if count else examples


def split(examples: Examples, users: int, seed: int, dirichlet: float | None) -> list[Examples]:
    """Equal random shares, or each class dealt in proportions drawn from Dirichlet(α)."""
    if dirichlet is not None and not 0 < dirichlet < math.inf:
        raise pbftnet.ConfigError(f"Dirichlet's α must be positive, such as 0.5, not {dirichlet}")
    random = np.random.RandomState(seed_for("split", seed))
    order = random.permutation(len(examples))
    if len(order) < users * _FEWEST_EXAMPLES:
        raise pbftnet.ConfigError(f"{len(order)} training examples are too few for {users} users")
    owners = np.arange(len(order)) % users
    if dirichlet is not None:
        labels = examples.labels.numpy()[order]
        # The first few keep their even owners, so that nobody is left with nothing.
        is_dealt = np.arange(len(order)) >= users * _FEWEST_EXAMPLES
        for label in np.unique(labels):
            chosen = is_dealt & (labels == label)
            shares = np.random.default_rng(random.randint(1 << 31)).dirichlet([dirichlet] * users)
            owners[chosen] = random.choice(users, chosen.sum(), p=shares)
    return [examples[torch.from_numpy(order[owners == user])] for user in range(users)]
