"""A made-up task for each seed, in which some trainers cheat in one way.

Each trainer descends a bowl of its own, so updates behave as gradients do. Cheats come in graded
strengths, so that among many seeds some update lies near each of the rule's thresholds. All is
built from integers and elementwise arithmetic, and so is the same on every machine.
"""

import numpy as np

from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.verdict import Terms
from tests.scoring.rounds import Task

ROUNDS, BUFFERS = 8, 8
CHEATS = (
    *("reverse", "unlearn", "boost", "shrink", "copy", "replay", "noise", "layers", "collude"),
    *("buffers", "echo", "stray", "bad reference"),
)


class World:
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.kind, self.cheats_from = CHEATS[seed % len(CHEATS)], self.pick(0, 0, 3)
        self.size = self.pick(1536, 1536, 1536, 6144, 60, 66)
        self.names = [f"t{i:02}" for i in range(self.pick(12, 10, 9, 5, 4, 2))]
        self.cheaters = self.names[-max(1, len(self.names) // 3) :]
        self.guided_rounds = self.pick(0, 0, 5, ROUNDS, ROUNDS, ROUNDS)
        self.listed = (
            {name: self.pick(1, 1, 2, 9) for name in self.names} if self.pick(0, 1) else {}
        )
        self.first = self.noise() / 5
        self.goal = self.first * self.between(1, 2) + self.noise() * self.between(0.05, 0.3)
        self.topics = [self.noise() for _ in range(3)]
        skew = self.pick(0.02, 0.1, 0.3)
        self.biases = {name: skew * (self.mix() + self.noise() / 2) for name in self.names}
        self.rate, self.jitter = self.between(0.05, 0.5), self.pick(0.015, 0.03, 0.1, 0.2)
        self.strength, self.plot = self.between(0, 1), self.noise()
        self.gap = self.pick(0, 0, 0, 10)
        self.model, self.last = self.first, {}

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def between(self, low, high):
        return low + (high - low) * self.random.randint(1001) / 1000

    def noise(self, size=None):
        return self.random.randint(-1000, 1001, size or self.size) / 1000

    def mix(self):
        first, second, third = (self.between(-1, 1) * topic for topic in self.topics)
        return first + second + third

    def honest(self, bias=0):
        return self.goal + bias - self.model + self.jitter * (self.mix() / 2 + self.noise())

    def cheat(self, name, changes, last_step):
        own, other = changes[name], changes[self.names[0]]
        strength = (self.strength + self.between(0, 1)) / 2
        square = strength * strength
        match self.kind:
            case "reverse":
                return own * (1 - 3 * strength) + self.noise() * square / 4
            case "unlearn":
                return own - self.model * 2 * strength
            case "boost":
                return own * (1 + 400 * square * square)
            case "shrink":
                return own * square * square * self.pick(0, 1, 1, 1)
            case "copy":
                return other + self.noise() * strength * self.pick(3e-5, 0.01, 0.02)
            case "replay":
                earlier = self.last.get(self.pick(self.names[0], name), own)
                return earlier + self.noise() * strength * self.pick(0.01, 0.1)
            case "noise":
                return own * square * square + self.noise() / 4
            case "layers":
                return np.where(np.arange(self.size) < self.size // 3, -own * 2 * strength, own)
            case "collude":
                return self.honest() * strength + self.plot * self.strength / 3
            case "echo":
                return last_step / self.rate + self.noise() * square / 2 + own * square / 4
            case "stray":
                return own * (strength - 0.6) + self.biases[name] + self.plot / 20
        return own

    def round(self, number, model):
        """The trainers' changes from this model, and the reference's."""
        flat = np.concatenate([model.tensors["head"], model.tensors["weight"]]).astype(float)
        last_step, self.model = flat - self.model, flat
        changes = {name: self.honest(self.biases[name]) for name in self.names}
        cheaters = self.cheaters if number >= self.cheats_from else []
        changes |= {name: self.cheat(name, changes, last_step) for name in cheaters}
        self.last, reference = changes, self.honest()
        if self.kind == "bad reference":
            reference = reference * (1 - self.strength) - self.model * self.between(0, 1) / 2
            reference = reference + self.noise() * self.strength
        wild = {name: self.between(1, 30) for name in cheaters if self.kind == "buffers"}
        uploads = {
            name: self.tensors(change * self.rate, abs(self.noise(BUFFERS)) * wild.get(name, 0.1))
            for name, change in changes.items()
        }
        guidance = self.tensors(reference * self.rate, np.zeros(BUFFERS))
        return uploads, guidance if number < self.guided_rounds else None

    def tensors(self, flat, variances):
        head, weight = flat[: self.size // 3], flat[self.size // 3 :]
        named = {"head": head, "weight": weight, "norm.running_var": variances}
        return {name: values.astype(np.float32) for name, values in named.items()}


def play(seed, rule="robust"):
    """Yields each round's verdict, and all the bytes that members must agree on."""
    world = World(seed)
    task = Task(rule, Terms(10 * len(world.names) - 10, trainers=world.listed))
    task.model = read_model(encode_model(world.tensors(world.first, np.ones(BUFFERS))))
    for number in range(ROUNDS):
        changes, reference = world.round(number, task.model)
        # A gap lets a probation run out.
        task.round += world.gap
        if number == ROUNDS - 1:
            # One trainer has been away for so long that the rule may have forgotten it.
            task.round += world.pick(0, 190, 210)
            del changes[world.names[0]]
        verdict = task.play(changes, reference=reference, reputations={"t01": 333333})
        yield verdict, verdict.to_bytes() + task.state + task.model.digest.encode()
