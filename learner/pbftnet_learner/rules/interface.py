"""What a scoring rule is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from pbftnet_learner.aggregation import median, weighted_sum
from pbftnet_learner.exact import Floats
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import Update
from pbftnet_learner.geometry import Geometry, measure
from pbftnet_learner.selection import Offer, knapsack


@dataclass(frozen=True, eq=False)
class Uploads:
    """A round's valid updates, at least one. Every sequence follows `trainers`, which is sorted."""

    round: int
    base: Model
    trainers: Sequence[str]
    updates: Sequence[Update]
    standing: Floats
    """Formula 2's 1 + c, from each trainer's reputation."""
    places: Sequence[int]
    """Each update's place in the order of upload."""
    listed: Floats | None = None
    """Each trainer's weight in the task's `[trainers]`, if it lists them."""
    reference: Update | None = None
    """What the publisher's own validation data makes of the model, if it sent that."""

    @property
    def sizes(self) -> Floats:
        """The listed weights, or ones."""
        return np.ones(len(self.trainers)) if self.listed is None else self.listed

    @cached_property
    def geometry(self) -> Geometry:
        return measure(self.base, self.updates, self.reference)


@dataclass(frozen=True, eq=False)
class Judgement:
    """A rule's answer to one round's uploads."""

    scores: Floats
    """One for each trainer, clamped to [−1, 1]. A negative one costs reputation."""
    flags: dict[str, str] = field(default_factory=dict)
    """The trainers whose updates must not be bought, each with a reason for them to read."""
    influence: Floats | float = 1.0
    """Each update's positive weight in the mean, beside its listed weight and reputation."""
    shrink: Floats | float = 1.0
    """A factor on each update's length."""
    state: bytes = b""
    """Handed back to `judge` in the next round."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """Others that are not to be bought, though nothing is wrong with them, and why."""
    no_reference: str = "the rule uses none"
    """Why the publisher's reference played no part; empty if it did."""


class Rule(ABC):
    """Scores a round's updates, and may also choose and combine them in its own way.

    Every member must get the same bits from a rule: see `pbftnet_learner.exact`.
    """

    version: ClassVar[int] = 1
    """Raised with every change to the bits of a verdict, a model or the state."""
    weighs_reputation: ClassVar[bool] = True

    @abstractmethod
    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        """Score the updates. `state` is empty in the first round."""

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        """Choose the winners among the trainers who are eligible."""
        return knapsack(offers, budget, lambda offer: offer.score * offer.weight)

    def combine(self, name: str, updates: Sequence[Update], weights: Floats) -> Floats:
        """The flat change to the parameter `name`, from the winners' updates."""
        return weighted_sum(name, updates, weights)

    def combine_buffer(self, name: str, updates: Sequence[Update], weights: Floats) -> Floats:
        """The same for a buffer. One wild statistic can silence a layer, hence the median."""
        return median(name, updates)
