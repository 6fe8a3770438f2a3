from dataclasses import replace

import pytest

import pbftnet
from pbftnet_bench.endurance import has_grown
from pbftnet_bench.harness.faults import plan_faults
from pbftnet_bench.harness.results import Result, combine, summary
from pbftnet_bench.harness.settings import Settings
from pbftnet_bench.targets import RUNS, TARGETS

CLEAN = Result(
    nodes=4, size=128, clients=1, inflight=1, p50_ms=1, lost=0, duplicated=0, replicas_agree=True
)


def test_repeats_give_medians_and_hide_no_failure():
    runs = [replace(CLEAN, ops_per_second=rate) for rate in (30, 10, 14)]
    result = combine([replace(runs[0], lost=2, replicas_agree=False), *runs[1:]])
    assert (result.ops_per_second, result.spread["ops_per_second"]) == (14, (10, 30))
    assert (result.lost, len(result.problems)) == (2, 2)


def test_a_sweep_leads_with_its_best_prompt_point_and_the_checks_of_all():
    prompt = replace(CLEAN, ops_per_second=50, p99_ms=20)
    swamped = replace(CLEAN, ops_per_second=60, p99_ms=300, duplicated=1)
    document = summary([swamped, prompt, replace(prompt, system="peer", ops_per_second=99)])
    assert (document["ops_per_second"], document["duplicated"]) == (50, 1)
    assert (len(document["points"]), len(document["peers"])) == (2, 1)


def test_a_target_is_met_only_by_a_run_that_passed_its_check():
    assert all(hasattr(CLEAN, each.field) and each.run in RUNS for each in TARGETS)
    target = next(each for each in TARGETS if each.measure.endswith("recovery, censor"))
    good = replace(CLEAN, ops_before_fault=200, ops_after_recovery=150)
    assert target.row({target.run: good})[1:4] == ["≥ 70%", "75%", "yes"]
    for bad in (replace(good, ops_after_recovery=130), replace(good, lost=1), CLEAN):
        assert not target.is_met({target.run: bad})


def test_a_leak_is_told_from_a_sawtooth():
    assert not has_grown([min(step, 10) * 10 + step % 7 * 10 for step in range(100)])
    assert has_grown([100 + step / 2 for step in range(100)])


def test_faults_are_timed_or_else_spread_over_the_run():
    planned = plan_faults(Settings(duration=16, faults=("restart", "wan", "censor", "flood@1.5-3")))
    times = [(each.start_s, each.end_s) for each in planned]
    assert times == [(4, 5), (0, None), (10, None), (1.5, 3)]


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"faults": ("crash",)}, "Choose from crash-primary"),
        ({"faults": ("wan@soon",)}, "Write NAME"),
        ({"faults": ("wan@9",)}, "--duration"),
        ({"faults": ("wan@3-2",)}, "start and then end"),
        ({"faults": ("crash-backup@1-2",)}, "use restart"),
        ({"faults": ("wan",), "config": "pbftnet.toml"}, "Give one of them"),
        ({"rate": 5, "inflight": 5}, "Give one of them"),
        ({"duration": float("nan")}, "--duration runs from"),
        ({"size": 2**25}, "--size runs from"),
        ({"size": 2**20, "inflight": 10_000}, "Lower --clients or --inflight"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(changes, advice):
    with pytest.raises(pbftnet.ConfigError, match=advice):
        plan_faults(Settings(**changes))
