"""What an experiment was asked, what happened in each round, and the rates that sum it up."""

from collections.abc import Sequence

import msgspec

from pbftnet_bench.experiments.roster import BUDGET
from pbftnet_learner.models.sgd import Recipe
from pbftnet_learner.verdict import Verdict


class Settings(msgspec.Struct, frozen=True):
    dataset: str = "digits"
    model: str = "mlp"
    rule: str = "robust"
    attack: str = "paper"
    dirichlet: float | None = None
    seed: int = 0
    downsample: int = 1
    budget: int = BUDGET
    recipe: Recipe = Recipe()
    users: int = 20
    attackers: int = 6
    reference: int = 0
    """How many training examples the publisher keeps for its reference."""
    listed: bool = False
    """Whether the task lists each user's number of examples as its weight."""


class Round(msgspec.Struct, frozen=True):
    verdict: Verdict
    attacked: list[str]
    """Whose upload was an attack. An attacker who uploads honest work is honest in that round."""
    accuracy: float


def summarize(rounds: Sequence[Round]) -> dict[str, float]:
    """The last accuracy, and three rates over all rounds. A rate of nothing is 0."""
    attacks = honest = caught = slandered = paid = wasted = 0
    for round in rounds:
        verdict, attacked = round.verdict, set(round.attacked)
        attacks += len(attacked)
        honest += len(verdict.scores.keys() - attacked)
        caught += len(verdict.flags.keys() & attacked)
        slandered += len(verdict.flags.keys() - attacked)
        paid += sum(verdict.payments.values())
        wasted += sum(verdict.payments.get(name, 0) for name in attacked)
    return {
        "accuracy": rounds[-1].accuracy,
        "true_positive_rate": caught / max(attacks, 1),
        "false_positive_rate": slandered / max(honest, 1),
        "paid_to_attackers": wasted / max(paid, 1),
    }
