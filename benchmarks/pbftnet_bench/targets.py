"""Measure everything that the project sets a target for: `python -m pbftnet_bench.targets`."""

import sys
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet.signals import interrupt_on_termination
from pbftnet_bench.harness.faults import FAULTS, WAN_DELAY_S
from pbftnet_bench.harness.raft_peer import run_pysyncobj
from pbftnet_bench.harness.results import PEAK_P99_MS, Result
from pbftnet_bench.harness.run import run
from pbftnet_bench.harness.settings import Settings
from pbftnet_bench.harness.sweep import repeated
from pbftnet_bench.reports.files import make_folder, write_report
from pbftnet_bench.reports.tables import figure, markdown

Results = Mapping[str, Result]

_PEER = "pysyncobj-"
_BRIEF = Settings(duration=2, warm_up=0.5)
_LONE = replace(_BRIEF, clients=1, inflight=1)
_FAULTY = Settings(inflight=2048, duration=8, warm_up=1)
_PASSING_FAULTS = [name for name in FAULTS if name not in ("wan", "stingy-primary")]
_IN_TURN = Settings(inflight=1, duration=4, warm_up=1)
_SHARED = replace(_IN_TURN, clients=1, inflight=32)
_ORDINARY = {
    "200-clients": replace(_IN_TURN, clients=200),
    "16-clients": replace(_IN_TURN, clients=16),
    "reads": replace(_IN_TURN, clients=200, reads=1),
    "gather": Settings(clients=1, inflight=10_000, via="gather", duration=4, warm_up=0.5),
    "lone-memory": replace(_LONE, folder="/dev/shm"),
    "lone-disk": _LONE,
    "peak": Settings(),
    "4k": Settings(size=4096, duration=4),
}

RUNS: dict[str, Settings] = {
    **_ORDINARY,
    "n7": Settings(nodes=7, inflight=1024, duration=4),
    "n10": Settings(nodes=10, inflight=1024, duration=4),
    **{f"32-{via}": replace(_SHARED, via=via) for via in ("tasks", "threads", "gateway")},
    "watchers": Settings(clients=1, rate=1000, watchers=100),
    **{
        f"{fault}-{name}": replace(settings, faults=(f"{fault}@0",))
        for fault in ("crash-backup", "slow-backup")
        for name, settings in _ORDINARY.items()
    },
    **{f"curve-{calls}": replace(_BRIEF, clients=1, inflight=calls) for calls in (32, 256, 8192)},
    f"{_PEER}peak": replace(_BRIEF, duration=3),
    f"{_PEER}4k": replace(_BRIEF, size=4096),
    f"{_PEER}lone": _LONE,
    f"{_PEER}curve-256": replace(_BRIEF, clients=1, inflight=256),
    **{f"fault-{name}": replace(_FAULTY, faults=(name,)) for name in _PASSING_FAULTS},
    # A slow primary takes the longest to be noticed.
    "fault-slow-primary": replace(_FAULTY, faults=("slow-primary@2",), duration=12),
    "wan-lone": replace(_LONE, faults=("wan",), duration=3),
    "wan-peak": Settings(faults=("wan",), inflight=6000, duration=4),
    "keys-thousand": Settings(keys=1000, inflight=2048),
    # Long enough to take in its share of the snapshots, which come seldom with a large state.
    "keys-million": Settings(keys=1_000_000, inflight=2048, duration=60),
    "n31": Settings(nodes=31, clients=1, inflight=1024, duration=4),
    "minute": Settings(duration=60),
    "stingy-minute": Settings(duration=60, faults=("stingy-primary@0.1",)),
}
_CURVES = ("peak", "lone-disk", "curve-*", f"{_PEER}peak", f"{_PEER}lone", f"{_PEER}curve-*")


@dataclass(frozen=True)
class Target:
    measure: str
    run: str
    field: str
    unit: str
    least: float | None = None
    most: float | None = None
    relative_to: tuple[str, str] | None = None
    """The run and field that the figure is a percentage of."""
    peer_run: str = ""

    def value(self, results: Results) -> float | None:
        value = _field(results, self.run, self.field)
        if self.relative_to is None or value is None:
            return value
        base = _field(results, *self.relative_to)
        return 100 * value / base if base else None

    def is_met(self, results: Results) -> bool:
        value = self.value(results)
        return (
            value is not None
            and not results[self.run].problems
            and (self.least is None or value >= self.least)
            and (self.most is None or value <= self.most)
        )

    def row(self, results: Results) -> list[str]:
        def shown(value: float | None) -> str:
            return "" if value is None else f"{figure(value)}{self.unit}"

        return [
            self.measure,
            f"≤ {shown(self.most)}" if self.least is None else f"≥ {shown(self.least)}",
            shown(self.value(results)),
            "yes" if self.is_met(results) else "no",
            shown(_field(results, self.peer_run, self.field)),
        ]


def _field(results: Results, name: str, field: str) -> float | None:
    return getattr(results.get(name), field, None)


def _rate(measure: str, name: str, least: float) -> Target:
    return Target(measure, name, "ops_per_second", " ops/s", least, peer_run=_PEER + name)


def _share(measure: str, name: str, least: float, of: str) -> Target:
    return Target(measure, name, "ops_per_second", "%", least, relative_to=(of, "ops_per_second"))


def _lone(measure: str, name: str, most: float, peer_run: str = "") -> Target:
    return Target(
        f"Lone request, p50, {measure}", name, "p50_ms", " ms", None, most, None, peer_run
    )


def _stall(fault: str, most: float) -> Target:
    return Target(f"Longest stall, {fault}", f"fault-{fault}", "longest_stall_ms", " ms", most=most)


def _recovery(fault: str) -> Target:
    name, least = f"fault-{fault}", 50 if fault == "flood" else 70
    measure, base = f"Throughput after recovery, {fault}", (name, "ops_before_fault")
    return Target(measure, name, "ops_after_recovery", "%", least, relative_to=base)


TARGETS = [
    _rate("Peak throughput", "peak", 100_000),
    Target("p99 at that peak", "peak", "p99_ms", " ms", most=PEAK_P99_MS, peer_run=f"{_PEER}peak"),
    _rate("4 KiB requests", "4k", 20_000),
    _rate("7 nodes", "n7", 37_000),
    _rate("10 nodes", "n10", 26_000),
    _rate("31 nodes", "n31", 1),
    _rate("200 clients, one call at a time each", "200-clients", 7_400),
    _rate("16 such clients", "16-clients", 3_150),
    _share("Reads by 200 such clients, against their writes", "reads", 200, "200-clients"),
    _rate("`gather` over 10,000 calls", "gather", 80_000),
    _share("32 threads, against 32 tasks", "32-threads", 70, "32-tasks"),
    _share("32 connections to the gateway, against 32 tasks", "32-gateway", 70, "32-tasks"),
    Target("Notices to each of 100 watchers", "watchers", "notices_per_second", " a second", 990),
    Target("p99 from a put to its notice", "watchers", "notice_p99_ms", " ms", most=100),
    _lone("data in memory", "lone-memory", 1.45, f"{_PEER}lone"),
    _lone("data on disk", "lone-disk", 2.2),
    _stall("crash-primary", 500),
    _stall("freeze-primary", 2_500),
    _stall("equivocate", 2_500),
    *map(_recovery, _PASSING_FAULTS),
    _lone("wan", "wan-lone", 1.1 * 5 * 1000 * WAN_DELAY_S),
    _rate("Throughput, wan", "wan-peak", 20_000),
    Target("View changes, wan, lone requests", "wan-lone", "view_changes", "", most=0),
    Target("View changes, wan, full load", "wan-peak", "view_changes", "", most=0),
    _share("Throughput at a million keys, against a thousand", "keys-million", 70, "keys-thousand"),
    Target("Longest stall, a million keys", "keys-million", "longest_stall_ms", " ms", most=200),
    Target("Snapshots saved in that run", "keys-million", "snapshots", "", least=1),
    Target("Longest wait, stingy-primary", "stingy-minute", "max_ms", " ms", most=3000),
    _share("Throughput in that minute, against none faulty", "stingy-minute", 70, "minute"),
    Target("View changes in a minute at full load", "minute", "view_changes", "", most=0),
    Target("Node start-up", "peak", "startup_s", " s", most=1.5),
    Target("Memory of an idle node", "peak", "idle_rss_mb", " MB", most=70),
    Target("Memory at peak, over that minute", "minute", "peak_rss_mb", " MB", most=400),
]


def chosen_runs(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in RUNS):
            raise typer.BadParameter(f"no run matches {pattern!r}. They are: {', '.join(RUNS)}")
    return [name for name in RUNS if any(fnmatch(name, each) for each in patterns)]


def write_targets(out: Path, results: Results, failures: Mapping[str, str]) -> str:
    """Returns the table."""
    targets = [target for target in TARGETS if target.run in results or target.run in failures]
    heading = ["Measure", "Target", "pbftnet", "Met", "PySyncObj"]
    table = markdown([heading, *(target.row(results) for target in targets)])
    document = {
        "targets": [
            asdict(target) | {"value": target.value(results), "met": target.is_met(results)}
            for target in targets
        ],
        "runs": {name: result.as_json() for name, result in results.items()},
        "failures": failures,
    }

    def matching(*patterns: str) -> list[Result]:
        return [results[name] for name in chosen_runs([*patterns]) if name in results]

    write_report(out, document, table, matching(*_CURVES), matching("fault-*"))
    return table


def main(
    out: Annotated[Path, typer.Option(help="A folder for the JSON, the table and the plots.")],
    only: Annotated[
        list[str] | None, typer.Option(help=f"Repeatable; * is a wildcard: {', '.join(RUNS)}.")
    ] = None,
    repeat: Annotated[int, typer.Option(min=1, help="Take the median of this many runs.")] = 1,
) -> None:
    """Exits 1 if a run failed or did not pass its check. A missed target is only reported."""
    names = chosen_runs(only or ["*"])
    make_folder(out)
    results: dict[str, Result] = {}
    failures: dict[str, str] = {}
    try:
        for name in names:
            runner, started = run_pysyncobj if name.startswith(_PEER) else run, time.monotonic()
            try:
                results[name] = repeated(runner, RUNS[name], repeat)
                if problems := results[name].problems:
                    failures[name] = "; ".join(problems)
            except* pbftnet.PbftnetError as errors:
                failures[name] = repr(errors.exceptions[0])
            outcome = failures.get(name) or _in_brief(results[name])
            print(f"{name} ({time.monotonic() - started:.0f} s): {outcome}", file=sys.stderr)
    finally:
        print(write_targets(out, results, failures))
    raise typer.Exit(1 if failures else 0)


def _in_brief(result: Result) -> str:
    figures = {
        "ops/s": result.ops_per_second,
        "ms p50": result.p50_ms,
        "ms p99": result.p99_ms,
        "ms stall": result.longest_stall_ms,
        "view changes": result.view_changes,
    }
    return ", ".join(f"{figure(v)} {unit}" for unit, v in figures.items() if v is not None)


if __name__ == "__main__":
    interrupt_on_termination()
    typer.run(main)
