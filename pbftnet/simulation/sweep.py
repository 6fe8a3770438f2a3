"""Many seeds over several processes, for the built-in application or a user's."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from pbftnet.errors import ConfigError
from pbftnet.key_value import KeyValue
from pbftnet.loading import load_object
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.changes import CLIENT_NAME_RULE, is_client_name
from pbftnet.simulation.cluster import CLIENT_NAMES
from pbftnet.simulation.schedule import Run, run_seed
from pbftnet.simulation.workloads import journal_workload, key_value_workload, small_integers

_SEEDS_RUN_TWICE = 5


def run_named(
    app: str | None,
    workload: str | None,
    clients: Sequence[str],
    seed: int,
    trace: Callable[[str], None] | None = None,
) -> Run:
    """`app` and `workload` are written `module:name`, so that another process can load them."""
    for name in clients:
        if not is_client_name(name):
            raise ConfigError(f"{name!r} cannot name a client. {CLIENT_NAME_RULE}")
    if app is None:
        return run_seed(seed, None, load_object(workload) if workload else journal_workload, trace)
    make_app = load_object(app)
    if not (isinstance(make_app, type) and issubclass(make_app, Application)):
        raise ConfigError(f"{app} is not a subclass of pbftnet.Application")
    default = key_value_workload if issubclass(make_app, KeyValue) else small_integers
    return run_seed(
        seed,
        make_app,
        load_object(workload) if workload else default,
        trace,
        clients or CLIENT_NAMES,
    )


def sweep(
    seeds: range, app: str | None, workload: str | None, clients: Sequence[str], jobs: int
) -> Iterator[Run]:
    """Yields the runs in order of seed."""
    run = partial(run_named, app, workload, clients)
    # Within one process, a set of strings has the same order at every replica.
    repeated = list(_in_processes(run, seeds[:_SEEDS_RUN_TWICE], 1, "1")) if app else []
    for position, result in enumerate(_in_processes(run, seeds, jobs, "2")):
        twin = repeated[position] if position < len(repeated) else result
        if result.violation is None and twin.fingerprint != result.fingerprint:
            violation = (
                "the application is not deterministic: two processes ended differently on one "
                "seed. Look for the order of a set, hash(), the clock or unseeded randomness."
            )
            result = replace(result, violation=violation)
        yield result


def _in_processes(
    run: Callable[[int], Run], seeds: range, jobs: int, hash_seed: str
) -> Iterator[Run]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        with patch.dict(os.environ, PYTHONHASHSEED=hash_seed):
            runs = pool.map(run, seeds, chunksize=5)
        yield from runs
    finally:
        pool.shutdown(cancel_futures=True)
