"""Scoring rules: those that a task may name, and the interface for others."""

import pbftnet
from pbftnet_learner.formats.container import quoted
from pbftnet_learner.rules.fedavg import FedAvg
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads
from pbftnet_learner.rules.paper import Paper
from pbftnet_learner.rules.robust.rule import Robust

__all__ = ["RULES", "FedAvg", "Judgement", "Paper", "Robust", "Rule", "Uploads", "builtin_rule"]

RULES: dict[str, type[Rule]] = {"robust": Robust, "fedavg": FedAvg, "paper": Paper}
"""The rules that a task may name."""


def builtin_rule(name: str, version: int | None = None) -> Rule:
    """The rule of this name. It imports nothing, so it is safe for a name from the chain."""
    if name not in RULES:
        raise pbftnet.ConfigError(f"there is no rule {quoted(name)}; choose {', '.join(RULES)}")
    rule = RULES[name]()
    if version not in (None, rule.version):
        raise pbftnet.ConfigError(
            f"the task names version {version} of the rule {name}, and this release has version "
            f"{rule.version}; publish it with the release that the committee runs"
        )
    return rule
