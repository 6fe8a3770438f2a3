"""Scoring rules: the two that a task may name, and the interface for others."""

import pbftnet
from pbftnet_learner.rules.interface import Judgement, Rule, Uploads
from pbftnet_learner.rules.paper import Paper
from pbftnet_learner.rules.robust.rule import Robust

__all__ = ["RULES", "Judgement", "Paper", "Robust", "Rule", "Uploads", "builtin_rule"]

RULES: dict[str, type[Rule]] = {"robust": Robust, "paper": Paper}


def builtin_rule(name: str) -> Rule:
    """Imports nothing, so it is safe for a name that came from the chain."""
    if name not in RULES:
        raise pbftnet.ConfigError(f"there is no rule {name!r}; choose {' or '.join(RULES)}")
    return RULES[name]()
