"""Runs too long or too large for the tests: `python -m pbftnet_bench.endurance catch-up|soak`."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
import uvloop

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.messages import CertifiedSnapshot, Chunk, Decisions
from pbftnet.signals import interrupt_on_termination
from pbftnet_bench.harness.cluster import Cluster
from pbftnet_bench.harness.faulty_node import filtered_counter
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.results import Mark, Result
from pbftnet_bench.harness.run import prepared
from pbftnet_bench.harness.settings import DEFAULT_FOLDER, Settings
from pbftnet_bench.reports.files import make_folder, write_json
lazy from pbftnet_bench.reports.plots import plot_timelines, plot_usage

FolderOption = Annotated[str, typer.Option(help="Where the nodes keep their data.")]
OutOption = Annotated[Path | None, typer.Option(help="A folder for the JSON and a plot.")]

_LIAR, _LAGGARD = 1, 3
_VALUE_BYTES = 1000
_POLL_S = 0.25
_SAMPLE_S = 0.5
_TOLERATED_GROWTH = 1.1

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command()
def catch_up(
    megabytes: Annotated[int, typer.Option(min=1, max=10_000, help="The state's size.")] = 500,
    source: Annotated[
        Literal["lies", "stalls"], typer.Option(help="What its first source does.")
    ] = "lies",
    rate: Annotated[float, typer.Option(help="Writes a second meanwhile; 0 is full load.")] = 5000,
    patience: Annotated[float, typer.Option(help="Seconds before giving up.")] = 300,
    folder: FolderOption = DEFAULT_FOLDER,
    out: OutOption = None,
) -> None:
    """A node that missed the whole state catches up while the rest serve."""
    settings = Settings(
        size=_VALUE_BYTES,
        keys=megabytes * 10**6 // _VALUE_BYTES,
        rate=rate or None,
        duration=patience,
        folder=folder,
        takes_orders=True,
    )
    if out:
        make_folder(out)
    figures, result = uvloop.run(run_catch_up(settings, megabytes, stalls=source == "stalls"))
    problems = {
        "the node did not catch up in time": figures["caught_up_s"] is None,
        "the node was not sent the whole state": figures["snapshot_mb"] < megabytes,
        "some calls timed out meanwhile": result.timed_out > 0,
    }
    if out:
        plot_timelines([result], out / f"catch-up-{source}.png")
    _conclude(figures, result, problems, out and out / f"catch-up-{source}.json")


async def run_catch_up(
    settings: Settings, megabytes: int, stalls: bool
) -> tuple[dict[str, Any], Result]:
    figures: dict[str, Any] = {"caught_up_s": None}

    async def scenario(recorder: Recorder) -> None:
        # The others are kept from it until it has turned to the faulty one.
        cluster.isolate(_LAGGARD, but=[_LIAR])
        await cluster.start(_LAGGARD)
        trial.marks.append(Mark(started := recorder.elapsed_s, "fault", "the node is back"))
        while recorder.elapsed_s < settings.duration and not await _faulty_answers(cluster):
            await asyncio.sleep(_POLL_S)
        cluster.rejoin(_LAGGARD)
        level = float("inf")
        while recorder.elapsed_s < settings.duration:
            reports = await cluster.reports()
            # Under load the others are always a moment ahead, so take where they last were.
            if _LAGGARD in reports and reports[_LAGGARD].executed >= level:
                figures["caught_up_s"] = round(recorder.elapsed_s - started, 2)
                trial.marks.append(Mark(recorder.elapsed_s, "end", "caught up"))
                break
            level = max((r.executed for id, r in reports.items() if id != _LAGGARD), default=level)
            await asyncio.sleep(_POLL_S)
        figures["snapshot_mb"] = round(max(_snapshots_mb(cluster, _LAGGARD), default=0))
        figures["faulty_answers"] = await _faulty_answers(cluster)
        await asyncio.sleep(1)

    async with prepared(settings) as trial:
        cluster = trial.cluster
        await cluster.kill(_LAGGARD)
        # Until a snapshot holds all of it and the log's start is gone, less would be sent.
        while len(sizes := _snapshots_mb(cluster, 0)) < 2 or max(sizes) < megabytes:
            await trial.fill()
        cluster.misbehave(_LIAR, "lie-in-catch-up", stalls=float(stalls))
        return figures, await trial.measure(scenario)


def _snapshots_mb(cluster: Cluster, id: int) -> list[float]:
    return [size for name, size in cluster.files_mb(id).items() if name.startswith("snapshot")]


async def _faulty_answers(cluster: Cluster) -> int:
    """How many answers to the returning node the faulty source has had the chance to spoil."""
    report = (await cluster.clients[0].status())[_LIAR]
    counters = report.counters if report else {}
    kinds = (CertifiedSnapshot, Chunk, Decisions)
    return sum(counters.get(filtered_counter(kind, _LAGGARD), 0) for kind in kinds)


@app.command()
def soak(
    seconds: Annotated[float, typer.Option(min=4, help="How long the load lasts.")] = 600,
    folder: FolderOption = DEFAULT_FOLDER,
    out: OutOption = None,
) -> None:
    """Full load on a bounded application. Memory and disk use must stay flat."""
    if out:
        make_folder(out)
    samples, result = uvloop.run(run_soak(Settings(duration=seconds, folder=folder)))
    times, memory, disk = zip(*samples, strict=True)
    figures: dict[str, Any] = {
        "rss_mb_by_quarter": peaks_by_quarter(memory),
        "disk_mb_by_quarter": peaks_by_quarter(disk),
    }
    problems = {
        "memory grew": has_grown(memory),
        # The log goes a whole segment at a time.
        "disk use grew": has_grown(disk, allowance=Limits().segment_bytes / 1e6),
    }
    if out:
        plot_usage(times, {"memory, MB": memory, "disk, MB": disk}, out / "soak.png")
    _conclude(figures, result, problems, out and out / "soak.json")


async def run_soak(settings: Settings) -> tuple[list[tuple[float, float, float]], Result]:
    """Each sample is the time, and the most memory and disk that any node then used."""
    samples: list[tuple[float, float, float]] = []

    async def scenario(recorder: Recorder) -> None:
        cluster = trial.cluster
        while recorder.elapsed_s < settings.duration:
            disk = max(sum(cluster.files_mb(id).values()) for id in cluster.nodes)
            samples.append((recorder.elapsed_s, max(cluster.memory_mb().values()), disk))
            await asyncio.sleep(_SAMPLE_S)

    async with prepared(settings) as trial:
        return samples, await trial.measure(scenario)


def peaks_by_quarter(values: Sequence[float]) -> list[float]:
    cuts = [len(values) * quarter // 4 for quarter in range(5)]
    return [round(max(values[a:b], default=0), 1) for a, b in pairwise(cuts)]


def has_grown(values: Sequence[float], allowance: float = 0.0) -> bool:
    """The last quarter's peak against the first half's, by when every buffer has filled."""
    first, second, _, last = peaks_by_quarter(values)
    return last > _TOLERATED_GROWTH * max(first, second) + allowance


def _conclude(
    figures: dict[str, Any], result: Result, problems: dict[str, bool], path: Path | None
) -> None:
    found = [text for text, is_so in problems.items() if is_so] + result.problems
    figures = figures | {"problems": found}
    print(json.dumps(figures | replace(result, timeline=()).as_json()))
    if path:
        write_json(path, figures | result.as_json())
    raise typer.Exit(1 if found else 0)


if __name__ == "__main__":
    interrupt_on_termination()
    app()
