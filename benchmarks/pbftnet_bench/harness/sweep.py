"""Running many points, each several times, with a peer beside them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import uvloop

from pbftnet_bench.harness.faults import plan_faults
from pbftnet_bench.harness.results import Result, combine
from pbftnet_bench.harness.run import run
from pbftnet_bench.harness.settings import Settings
lazy from pbftnet_bench.harness.raft_peer import run_pysyncobj

Runner = Callable[[Settings], Coroutine[Any, Any, Result]]


def points(base: Callable[..., Settings], **axes: Sequence[Any]) -> list[Settings]:
    """Every combination of the axes that have values."""
    given = {name: values for name, values in axes.items() if values}
    return [base(**dict(zip(given, each, strict=True))) for each in product(*given.values())]


def sweep(settings: Sequence[Settings], repeat: int = 1, peer: bool = False) -> Iterator[Result]:
    for point in settings:
        plan_faults(point)
    jobs: list[tuple[Runner, Settings]] = [(run, point) for point in settings]
    if peer:
        plain = dict.fromkeys(
            replace(point, rate=None, faults=(), via="tasks") for point in settings
        )
        jobs += [(run_pysyncobj, point) for point in plain]
    for runner, point in jobs:
        yield repeated(runner, point, repeat)


def repeated(runner: Runner, point: Settings, repeat: int) -> Result:
    """Each run has a fresh committee and a fresh loop: for `gather`, asyncio's own."""
    run_loop = asyncio.run if point.via == "gather" else uvloop.run
    return combine([run_loop(runner(point)) for _ in range(repeat)])
