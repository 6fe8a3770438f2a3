"""Latency against throughput, and throughput over time. Slow to import, so import it late."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from pbftnet_bench.harness.results import PEAK_P99_MS, Result
from pbftnet_bench.reports.tables import describe_load

_MARK_STYLES = {"fault": ("tab:red", "-"), "end": ("tab:green", "-"), "view": ("tab:gray", "--")}
_MOST_TIMELINES = 12
_DPI = 120


def plot_latency(results: Sequence[Result], path: Path) -> None:
    """A curve for each system, committee size and request size, in order of load."""
    curves = defaultdict(list)
    for result in results:
        if result.p50_ms is not None:
            curves[f"{result.system}, {result.nodes} nodes, {result.size:,} B"].append(result)
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for number, (label, curve) in enumerate(curves.items()):
        curve.sort(key=lambda result: result.rate or result.clients * (result.inflight or 1))
        rates, colour = [result.ops_per_second for result in curve], f"C{number}"
        axes.plot(rates, [r.p50_ms or 0 for r in curve], "o-", color=colour, label=f"{label}: p50")
        axes.plot(rates, [r.p99_ms or 0 for r in curve], "^:", color=colour, label="p99")
    axes.axhline(PEAK_P99_MS, color="tab:gray", linewidth=0.8)
    axes.set(xlabel="requests a second", ylabel="latency, ms", yscale="log", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    if curves:
        axes.legend(fontsize="small")
    figure.savefig(path, dpi=_DPI)


def plot_timelines(results: Sequence[Result], path: Path) -> None:
    """A panel for each result, with its faults and view changes marked."""
    shown = results[:_MOST_TIMELINES]
    columns = 1 if len(shown) <= 3 else 2
    rows = -(-len(shown) // columns)
    figure = Figure(figsize=(4 + 4 * columns, 1 + 2 * rows), layout="constrained")
    for position, result in enumerate(shown, 1):
        _draw_timeline(figure.add_subplot(rows, columns, position), result)
    figure.supxlabel("seconds", fontsize="medium")
    figure.supylabel("requests a second", fontsize="medium")
    figure.savefig(path, dpi=_DPI)


def _draw_timeline(axes: Axes, result: Result) -> None:
    edges = [step * result.timeline_step_s for step in range(len(result.timeline) + 1)]
    axes.stairs(result.timeline, edges, fill=True, alpha=0.6)
    title = f"{result.system}, {result.nodes} nodes, {result.size:,} B, {describe_load(result)}"
    axes.set_title(", ".join([*result.faults, title]), fontsize="medium", parse_math=False)
    axes.set(xlim=(0, result.duration_s), ylim=(0, 1.45 * max([1, *result.timeline])))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    for number, mark in enumerate(result.marks):
        colour, style = _MARK_STYLES[mark.kind]
        axes.axvline(mark.at_s, color=colour, linestyle=style, linewidth=1.2)
        axes.annotate(
            mark.label,
            (mark.at_s, 0.9 - 0.09 * (number % 3)),
            xycoords=axes.get_xaxis_transform(),
            xytext=(3, 0),
            textcoords="offset points",
            color=colour,
            fontsize="small",
        )


def plot_usage(times_s: Sequence[float], series: Mapping[str, Sequence[float]], path: Path) -> None:
    """A panel for each series."""
    figure = Figure(figsize=(8, 1 + 2 * len(series)), layout="constrained")
    for position, (label, values) in enumerate(series.items(), 1):
        axes = figure.add_subplot(len(series), 1, position)
        axes.plot(times_s, values)
        axes.set(ylabel=label, ylim=(0, 1.1 * max([1, *values])))
        axes.grid(alpha=0.3)
    figure.supxlabel("seconds", fontsize="medium")
    figure.savefig(path, dpi=_DPI)
