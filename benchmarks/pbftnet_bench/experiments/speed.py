"""CPU time of a round's verdict and model beside Flower's Multi-Krum, and of selection.

OMP_NUM_THREADS=1 python -m pbftnet_bench.experiments.speed    (needs flwr)
"""

import json
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
from flwr.server.strategy.aggregate import aggregate_krum

from pbftnet_bench.experiments.roster import BUDGET, ROSTER
from pbftnet_learner.formats.model import read_model
from pbftnet_learner.formats.update import encode_update, read_update
from pbftnet_learner.models import build_model
from pbftnet_learner.rules import Robust
from pbftnet_learner.selection import Offer
from pbftnet_learner.verdict import ONE, Terms, next_model, reach_verdict
from pbftnet_learner.weights import encode_weights

_REPEATS = 7


def cpu_milliseconds(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median for each job. They take turns, so that they meet the same conditions."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(_REPEATS):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            times[name].append(1000 * (time.process_time() - start))
    return {name: round(median(values), 1) for name, values in times.items()}


def scoring() -> dict[str, float]:
    """20 updates of a WideResNet-16-4, each side starting from the form it has them in."""
    base = read_model(encode_weights(build_model("wrn-16-4", (3, 32, 32), 10)))
    noise = np.random.default_rng(0)
    trained = {
        user.name: {
            name: base.tensors[name] + noise.random(base.tensors[name].shape, np.float32) / 100
            for name in base.updated
        }
        for user in ROSTER
    }
    files = {
        name: encode_update(base, weights, author=name, task="speed", round=1)
        for name, weights in trained.items()
    }
    arrays = [(list(weights.values()), 1) for weights in trained.values()]

    def pbftnet_round() -> bytes:
        updates = {
            name: read_update(file, base, author=name, task="speed", round=1)
            for name, file in files.items()
        }
        verdict, _ = reach_verdict(
            rule=Robust(),
            terms=Terms(BUDGET),
            round=1,
            base=base,
            updates=updates,
            refused={},
            bids={user.name: user.bid for user in ROSTER},
            reputations={},
            state=b"",
        )
        assert len(verdict.winners) >= 14, "both sides must aggregate at least as much"
        return next_model(rule=Robust(), base=base, updates=updates, verdict=verdict)

    times = cpu_milliseconds(
        {"pbftnet_ms": pbftnet_round, "flower_ms": partial(aggregate_krum, arrays, 6, 14)}
    )
    parameters = sum(base.tensors[name].size for name in base.parameters)
    speedup = round(times["flower_ms"] / times["pbftnet_ms"], 2)
    return {"parameters": parameters, **times, "speedup": speedup}


def selection() -> dict[str, float]:
    """256 bids in wei: at random, and with score ∝ bid, which makes it a subset-sum problem."""
    draw = random.Random(0)
    bids = [draw.randrange(10**17, 10**18) for _ in range(256)]
    usual = [Offer(str(i), bid, draw.randrange(ONE)) for i, bid in enumerate(bids)]
    hard = [Offer(str(i), bid, ONE * bid // 10**18) for i, bid in enumerate(bids)]
    return cpu_milliseconds(
        {
            "selection_ms": partial(Robust().select, usual, sum(bids) // 2, 1),
            "hard_selection_ms": partial(Robust().select, hard, sum(bids) // 2, 1),
        }
    )


if __name__ == "__main__":
    print(json.dumps(scoring() | selection()))
