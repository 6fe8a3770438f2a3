"""Made-up tasks that pin the rules' bits. `python -m tests.scoring.golden` prints their digest.

Cheats come in graded strengths, so that some update lies near each of the rule's thresholds.
Everything is built from integers and elementwise arithmetic, and so is the same on every machine.
"""

import hashlib
import random
import sys

import numpy as np

from pbftnet_learner.formats.model import encode_model, read_model
from tests.scoring.rounds import Task

SIZE, BUFFERS = 1536, 8
ROUNDS = 8


class World:
    """Honest updates share some directions with each other, the model and their author's past."""

    def __init__(self, seed, count):
        self.random = np.random.RandomState(seed)
        self.names = [f"t{i:02}" for i in range(count)]
        self.first = self.noise()
        self.topics = [self.noise() for _ in range(3)]
        self.biases = {name: self.mix(self.topics) + self.noise() / 2 for name in self.names}
        self.skew, self.agreement = self.between(0, 1.5), self.between(0, 1)
        self.last = {}

    def between(self, low, high):
        return low + (high - low) * self.random.randint(1001) / 1000

    def noise(self, size=SIZE):
        return self.random.randint(-1000, 1001, size) / 1000

    def mix(self, directions):
        mixed = np.zeros(SIZE)
        for direction in directions:
            mixed = mixed + self.between(-1, 1) * direction
        return mixed

    def honest(self, name, common):
        along_model = self.between(0.1, 0.4) * self.first
        own = self.skew * self.biases[name] + self.mix(self.topics) / 3 + self.noise()
        return along_model + self.agreement * common + own

    def cheat(self, kind, name, changes, common):
        own, other, strength = changes[name], changes[self.names[0]], self.between(0, 1)
        square = strength * strength
        match kind:
            case "reverse":
                return own * (1 - 2.5 * strength) + self.noise() * strength
            case "unlearn":
                return own - self.first * strength
            case "disagree":
                return own - common * 3 * strength
            case "boost":
                return own * (1 + 12 * square)
            case "shrink":
                return own * square * square
            case "copy":
                return other + self.noise() * (square * square * square / 4)
            case "replay":
                earlier = self.last.get(self.names[0] if strength < 0.3 else name, own)
                return earlier + self.noise() * self.between(0, 1) * square
            case "noise":
                return own * square / 2 + self.noise()
            case "layers":
                turned = np.arange(SIZE) < SIZE // 3
                return np.where(turned, -own * 1.5 * strength, own)
            case "collude":
                return (
                    own * strength + self.biases[self.names[-1]] * (1 - strength) + self.first / 4
                )
        return own

    def round(self, cheats):
        common = self.noise()
        changes = {name: self.honest(name, common) for name in self.names}
        changes |= {name: self.cheat(kind, name, changes, common) for name, kind in cheats.items()}
        self.last = changes
        spread = {name: self.between(1, 14) for name, kind in cheats.items() if kind == "buffers"}
        return {
            name: tensors(change / 100, self.noise(BUFFERS) / 100 * spread.get(name, 1))
            for name, change in changes.items()
        }


def tensors(flat, variances):
    first, second = flat[: SIZE // 3], flat[SIZE // 3 :]
    named = {"head": first, "weight": second, "norm.running_var": variances}
    return {name: values.astype(np.float32) for name, values in named.items()}


KINDS = "reverse unlearn disagree boost shrink copy replay noise layers collude buffers".split()  # noqa: SIM905


def play(seed, rule, shuffle):
    """Yields each round's verdict, and all the bytes that members must agree on."""
    world = World(seed, (12, 10, 5, 2)[seed // len(KINDS) % 4])
    cheaters = world.names[-max(1, len(world.names) // 3) :]
    task = Task(rule)
    task.model = read_model(encode_model(tensors(world.first / 5, np.ones(BUFFERS))))
    for round in range(ROUNDS):
        cheating = cheaters if round >= seed % 3 * 2 else []
        changes = world.round(dict.fromkeys(cheating, KINDS[seed % len(KINDS)]))
        order = shuffle.sample(world.names, len(world.names))
        verdict = task.play({name: changes[name] for name in order}, reputations={"t01": 333333})
        yield verdict, verdict.to_bytes() + task.state + task.model.digest.encode()


TASKS = [*((seed, "robust") for seed in range(4 * len(KINDS))), (0, "paper")]


def digest_of(task, order_seed=0):
    rounds = play(*task, random.Random(order_seed))
    return hashlib.sha256(b"".join(data for _, data in rounds)).hexdigest()


def digest(order_seed=0):
    return hashlib.sha256(
        "".join(digest_of(task, order_seed) for task in TASKS).encode()
    ).hexdigest()


if __name__ == "__main__":
    print(digest(), "torch" in sys.modules)
