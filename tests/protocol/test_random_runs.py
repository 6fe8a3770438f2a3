"""Random schedules find nothing in the real code, and find every bug that is planted in it."""

import subprocess
import sys

import pytest

from pbftnet.simulation import run_seed
from tests.protocol.seeded_bugs import BUGS

SEEDS_TO_CATCH_A_BUG = 400


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_runs_break_no_promise(first):
    runs = [run_seed(seed) for seed in range(first, first + 50)]
    assert [(run.seed, run.violation) for run in runs if run.violation] == []
    assert all(run.stable for run in runs)
    assert sum(run.views > 0 for run in runs) > len(runs) / 3


@pytest.mark.parametrize("name", BUGS)
def test_random_runs_catch_a_planted_bug(name, monkeypatch):
    BUGS[name].plant(monkeypatch)
    assert any(run_seed(seed).violation for seed in range(SEEDS_TO_CATCH_A_BUG))


def test_a_seed_replays_exactly_in_another_process():
    trace = []
    run_seed(7, trace=trace.append)
    command = [sys.executable, "-m", "pbftnet_cli", "simulate", "--first-seed", "7", "--trace"]
    printed = subprocess.check_output(command, text=True).splitlines()
    assert printed[:-1] == trace
    assert any("PrePrepare epoch 0 view 0 sequence 1" in line for line in trace)
