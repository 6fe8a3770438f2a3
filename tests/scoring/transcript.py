"""Prints a digest of every verdict, state and model of a few rounds: `transcript.py ORDER_SEED`."""

import hashlib
import random
import sys

from tests.scoring.rounds import Task, honest, scaled


def digest(order_seed):
    transcript = hashlib.sha256()
    for rule in ("robust", "paper"):
        task = Task(rule)
        for round in range(1, 8):
            changes = honest(12, round)
            changes["t001"] = scaled(changes["t001"], -3)
            changes["t002"] = scaled(changes["t002"], 2.5)
            changes["t003"] = changes["t004"]
            order = random.Random(order_seed).sample(sorted(changes), len(changes))
            verdict = task.play({name: changes[name] for name in order}, reputations={"t005": 3333})
            transcript.update(verdict.to_bytes() + task.state + task.model.digest.encode())
    return transcript.hexdigest()


if __name__ == "__main__":
    print(digest(int(sys.argv[1])), "torch" in sys.modules)
