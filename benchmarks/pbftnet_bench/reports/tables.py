"""Results as text that reads well in a terminal and is also Markdown."""

from collections.abc import Callable, Sequence

from pbftnet_bench.harness.results import Result


def figure(value: float | None) -> str:
    """Three significant digits, or a whole number."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |"
        for row in (rows[0], ["-" * width for width in widths], *rows[1:])
    ]
    return "\n".join(lines)


def describe_load(result: Result) -> str:
    if result.rate:
        return f"{figure(result.rate)}/s"
    return f"{result.clients} × {result.inflight:,}"


def _with_spread(name: str) -> Callable[[Result], str]:
    def cell(result: Result) -> str:
        text = figure(getattr(result, name))
        if spread := result.spread.get(name):
            text += f" ({figure(spread[0])}–{figure(spread[1])})"
        return text

    return cell


def _check(result: Result) -> str:
    return "FAILED" if result.problems else "" if result.lost is None else "passed"


_FIELDS: dict[str, Callable[[Result], str]] = {
    "system": lambda result: result.system,
    "nodes": lambda result: str(result.nodes),
    "bytes": lambda result: figure(result.size),
    "load": describe_load,
    "via": lambda result: "" if result.via == "tasks" else result.via,
    "reads": lambda result: f"{result.reads:.0%}" if result.reads else "",
    "faults": lambda result: " ".join(result.faults),
    "ops/s": _with_spread("ops_per_second"),
    "p50 ms": _with_spread("p50_ms"),
    "p99 ms": _with_spread("p99_ms"),
    "max ms": lambda result: figure(result.max_ms if result.faults else None),
    "stall ms": _with_spread("longest_stall_ms"),
    "ops/s before": lambda result: figure(result.ops_before_fault),
    "ops/s after": lambda result: figure(result.ops_after_recovery),
    "watchers": lambda result: figure(result.watchers or None),
    "notices/s each": lambda result: figure(result.notices_per_second),
    "notice p99 ms": lambda result: figure(result.notice_p99_ms),
    "view changes": lambda result: figure(result.view_changes),
    "snapshots": lambda result: figure(result.snapshots or None),
    "rejected": lambda result: figure(result.rejected or None),
    "timed out": lambda result: figure(result.timed_out or None),
    "unsent": lambda result: figure(result.unsent or None),
    "check": _check,
}
_FIELDS_OF_ONE: dict[str, Callable[[Result], str]] = {
    "lost": lambda result: figure(result.lost),
    "duplicated": lambda result: figure(result.duplicated),
    "start-up s": lambda result: figure(result.startup_s),
    "idle MB": lambda result: figure(result.idle_rss_mb),
    "peak MB": lambda result: figure(result.peak_rss_mb),
}


def results_table(results: Sequence[Result]) -> str:
    """A column for each of one or two results; for more, a row for each."""
    is_few = len(results) <= 2
    fields = _FIELDS | _FIELDS_OF_ONE if is_few else _FIELDS
    lines = [[name, *map(cell, results)] for name, cell in fields.items()]
    lines = [line for line in lines if any(line[1:])]
    return markdown(lines if is_few else [list(row) for row in zip(*lines, strict=True)])
