"""What the page is told, in cases that are slow to bring about."""

import asyncio
from types import SimpleNamespace

import pytest

from pbftnet_cli.dashboard import readings
from pbftnet_cli.dashboard.committee import throughput
from pbftnet_cli.dashboard.readings import Reading
from pbftnet_cli.dashboard.tasks import describe_metrics, describe_round
from pbftnet_learner import Outcome, RoundReport


def reports(*requests):
    return {id: SimpleNamespace(requests=count) for id, count in enumerate(requests)}


def test_throughput_leaves_out_one_member_that_lies_or_restarts():
    for odd in (2**60, 0):
        assert throughput(reports(50, 50, 50, 50), reports(250, 250, 250, odd), 2.0) == 100
    assert throughput({}, reports(250, 250), 2.0) is None


@pytest.mark.parametrize(
    ("asked", "shown", "strip"),
    [
        (None, 45, (26, 45)),
        (26, 26, (26, 45)),
        (25, 25, (6, 25)),
        (0, 1, (1, 5)),
        (99, 45, (26, 45)),
    ],
)
def test_a_long_task_is_shown_a_strip_at_a_time(asked, shown, strip):
    rounds = [
        RoundReport(n, "", 10, {}, {"a": Outcome(n, 1.0, 10, False, "")}, {"a": n / 100})
        for n in range(1, 46)
    ]
    found = describe_round(rounds, asked, ["newcomer"])
    veteran, newcomer = found["trainers"]
    assert found["round"]["number"] == shown
    assert found["round"]["strip"] == list(range(strip[0], strip[1] + 1))
    assert (veteran["earned"], veteran["reputation"]) == (f"{10 * shown} wei", shown / 100)
    assert (newcomer["earned"], any(newcomer["outcomes"])) == ("0 wei", False)


def test_new_names_in_every_round_do_not_crowd_out_the_steady_metric():
    charts = describe_metrics({n: {f"once {n}": 0.0, "loss": 1 / (n + 1)} for n in range(500)})
    assert len(charts) == 6
    assert (charts[0]["name"], len(charts[0]["points"])) == ("loss", 500)


async def test_a_silent_chain_is_asked_once_and_its_silence_is_told(monkeypatch):
    monkeypatch.setattr(readings, "SLOW_S", 0)
    calls, answer = [], asyncio.Event()

    async def read():
        calls.append(None)
        await answer.wait()
        raise ValueError("https://provider.example/v3/secret")

    async with asyncio.TaskGroup() as group:
        reading = Reading(read, 0, group)
        await asyncio.gather(reading.refresh(), reading.refresh())
        silence = reading.error
        answer.set()
    assert len(calls) == 1 and "no full answer" in silence
    assert reading.error == "the chain's answer cannot be read (ValueError)."
