"""A small made-up task, for tests that need no training."""

import numpy as np

from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.formats.update import encode_changes, read_update
from pbftnet_learner.rules import builtin_rule
from pbftnet_learner.verdict import Terms, next_model, reach_verdict

SHAPES = {"weight": (90, 101), "bias": (90,), "gain": (), "norm.running_var": (16,)}


def noise(seed, size=0.01):
    """Built from integers, so that it is the same on every machine."""
    random = np.random.RandomState(seed)
    return {
        name: np.asarray(random.randint(-1000, 1001, shape) * (size / 1000), np.float32)
        for name, shape in SHAPES.items()
    }


def first_model():
    weights = noise(0, 0.2) | {"norm.running_var": np.ones(16), "steps": np.array(7)}
    return read_model(encode_model(weights))


def honest(count, round=1):
    """Changes with a common part and a part of each trainer's own."""
    common = noise(1000 * round)
    return {
        f"t{i:03}": {name: common[name] + own for name, own in noise(1000 * round + i + 1).items()}
        for i in range(count)
    }


def reference(round=1):
    """The common part of that round's honest changes."""
    return noise(1000 * round)


def scaled(change, factor):
    return change | {name: change[name] * factor for name in ("weight", "bias", "gain")}


class Task:
    def __init__(self, rule="robust", terms=None):
        self.rule, self.terms = builtin_rule(rule), terms or Terms(budget=10**6)
        self.model, self.state, self.round = first_model(), b"", 0

    def play(self, changes, *, reference=None, refused=None, bids=None, reputations=None):
        """The verdict. Afterwards `moved` is how far the weight matrix went."""
        self.round += 1
        base = self.model
        updates = {author: self._upload(author, change) for author, change in changes.items()}
        verdict, self.state = reach_verdict(
            rule=self.rule,
            terms=self.terms,
            round=self.round,
            base=base,
            updates=updates,
            refused=refused or {},
            bids=dict.fromkeys(changes, 10) | (bids or {}),
            reputations=reputations or {},
            state=self.state,
            reference=reference and self._upload("publisher", reference),
        )
        file = next_model(rule=self.rule, base=base, updates=updates, verdict=verdict)
        self.model = read_model(file)
        self.moved = self.model.tensors["weight"] - base.tensors["weight"]
        return verdict

    def _upload(self, author, change):
        label = {"author": author, "task": "task", "round": self.round}
        return read_update(encode_changes(self.model, change, **label), self.model, **label)
