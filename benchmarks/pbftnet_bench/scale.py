"""One round with many trainers, and one with a large model, through four real nodes.

Run `python -m pbftnet_bench.scale`, on Linux. The updates are synthetic: one shared direction plus
each trainer's own noise, so that every one of them is scored, bought and aggregated.
"""

import asyncio
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from pbftnet_bench.demo.deployment import LocalTrainer, open_deployment
from pbftnet_chain import Phase
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.formats.model import encode_model
from pbftnet_learner.trainer.learners import Assignment, Learner
from pbftnet_learner.verdict_file import VerdictFile
from pbftnet_learner.watching import watch_task

_TENSORS = 10
_BID = 10**15


class _Synthetic(Learner):
    def __init__(self, direction: Tensors, seed: int) -> None:
        self._direction = direction
        self._random = np.random.default_rng(seed)

    def fit(self, assignment: Assignment) -> Tensors:
        return {
            name: values + self._direction[name] + _noise(self._random, values.size)
            for name, values in assignment.weights.items()
        }


async def measure_round(count: int, parameters: int) -> dict[str, object]:
    random = np.random.default_rng(0)
    direction = {f"layer{i}": _noise(random, parameters // _TENSORS) for i in range(_TENSORS)}
    weights = encode_model({name: _noise(random, each.size) for name, each in direction.items()})
    trainers = [
        LocalTrainer(str(i), _Synthetic(direction, i), _BID + i) for i in range(1, count + 1)
    ]
    budget = sum(trainer.bid for trainer in trainers)
    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor(1) as worker:
        async with open_deployment(Path(logs), partial(print, file=sys.stderr)) as deployment:
            await deployment.reports()
            members = [psutil.Process(child.pid) for child in deployment.nodes.values()]
            task = await deployment.publish(
                weights, trainers, rounds=1, budget=budget, rule="robust"
            )
            async with watch_task(task) as watch, asyncio.TaskGroup() as group:
                group.create_task(deployment.train(watch, trainers, worker))
                await watch.changed.until(lambda: watch.status.phase in (Phase.CLOSED, Phase.ENDED))
                closed, cpu_at_close = time.monotonic(), _cpu_s(members)
                await watch.changed.until(lambda: watch.status.phase is Phase.ENDED)
                settled, cpu_at_end = time.monotonic(), _cpu_s(members)
            verdict = (await VerdictFile.fetch(deployment.store, str(watch.status.verdict))).verdict
            return {
                "trainers": count,
                "parameters": parameters,
                "scored": len(verdict.scores),
                "bought": len(verdict.winners),
                "close_to_settlement_s": round(settled - closed, 1),
                "members_cpu_s": round(cpu_at_end - cpu_at_close, 1),
                "view_changes": max(report.view for report in await deployment.reports()),
                "peak_mb_by_member": [_peak_mb(child.pid) for child in deployment.nodes.values()],
            }


def _noise(random: np.random.Generator, size: int) -> np.typing.NDArray[np.float32]:
    return random.standard_normal(size, np.float32) * np.float32(0.01)


def _cpu_s(processes: list[psutil.Process]) -> float:
    return float(sum(sum(each.cpu_times()[:2]) for each in processes))


def _peak_mb(pid: int) -> int:
    """The kernel's high-water mark of resident memory, mapped files included."""
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return round(int(kibibytes) * 1024 / 1e6)


if __name__ == "__main__":
    for size in ((200, 1_000_000), (20, 11_000_000)):
        print(json.dumps(asyncio.run(measure_round(*size))), flush=True)
