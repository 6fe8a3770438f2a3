"""What a scoring rule is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pbftnet_learner.aggregation import weighted_sum
from pbftnet_learner.exact import Floats
from pbftnet_learner.formats.model import Model
from pbftnet_learner.formats.update import Update
from pbftnet_learner.geometry import Geometry, measure
from pbftnet_learner.selection import Offer, knapsack


@dataclass(frozen=True, eq=False)
class Uploads:
    """A round's valid updates, at least one. Every array follows `trainers`, which is sorted."""

    round: int
    base: Model
    trainers: Sequence[str]
    updates: Sequence[Update]
    standing: Floats
    """Formula 2's 1 + c, from each trainer's reputation."""

    @cached_property
    def geometry(self) -> Geometry:
        return measure(self.base, self.updates)


@dataclass(frozen=True, eq=False)
class Judgement:
    scores: Floats
    """One for each trainer. The verdict clamps them to [−1, 1]."""
    flags: dict[str, str] = field(default_factory=dict)
    """The trainers held to be attackers, each with a reason for them to read."""
    influence: Floats | float = 1.0
    """Each update's positive weight in the mean, should it be bought."""
    shrink: Floats | float = 1.0
    """A factor on each update's length."""
    state: bytes = b""
    """Handed back to `judge` in the next round."""


class Rule(ABC):
    """Every member must get the same bits from a rule: see `pbftnet_learner.exact`."""

    @abstractmethod
    def judge(self, uploads: Uploads, state: bytes) -> Judgement:
        """Score the updates. `state` is empty in the first round."""

    def select(self, offers: Sequence[Offer], budget: int, round: int) -> list[str]:
        """Choose the winners among the trainers who are eligible."""
        return knapsack(offers, budget)

    def combine(self, name: str, updates: Sequence[Update], weights: Floats) -> Floats:
        """The flat change to the parameter `name`, from the winners' updates."""
        return weighted_sum(name, updates, weights)
