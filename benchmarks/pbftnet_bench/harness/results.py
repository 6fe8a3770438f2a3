"""What a run measured, and what several runs of one point come to."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any, Self

from pbftnet_bench.harness.load.recorder import STEP_S, Recorder

PEAK_P99_MS = 100.0
"""A throughput counts as the peak only with p99 under this."""

_SPREAD = ("ops_per_second", "p50_ms", "p99_ms", "longest_stall_ms")


@dataclass(frozen=True)
class Mark:
    at_s: float
    kind: str
    """fault, end or view."""
    label: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """None stands for what was not measured."""

    system: str = "pbftnet"
    nodes: int
    size: int
    clients: int
    inflight: int | None
    rate: float | None = None
    via: str = "tasks"
    reads: float = 0.0
    faults: tuple[str, ...] = ()
    duration_s: float = 0.0
    ops_per_second: float = 0.0
    p50_ms: float | None = None
    p99_ms: float | None = None
    max_ms: float | None = None
    longest_stall_ms: float = 0.0
    ops_before_fault: float | None = None
    ops_after_recovery: float | None = None
    watchers: int = 0
    notices_per_second: float | None = None
    """At each watcher."""
    notice_p50_ms: float | None = None
    notice_p99_ms: float | None = None
    wrong_notices: int | None = None
    view_changes: int | None = None
    snapshots: int | None = None
    lost: int | None = None
    duplicated: int | None = None
    replicas_agree: bool | None = None
    rejected: int = 0
    timed_out: int = 0
    unsent: int = 0
    startup_s: float | None = None
    idle_rss_mb: float | None = None
    peak_rss_mb: float | None = None
    runs: int = 1
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Over repeated runs, the least and the most."""
    marks: tuple[Mark, ...] = ()
    timeline_step_s: float = STEP_S
    timeline: tuple[int, ...] = ()

    def timed_by(self, recorder: Recorder) -> Self:
        return replace(
            self,
            duration_s=recorder.elapsed_s,
            ops_per_second=recorder.ops_per_second(),
            p50_ms=recorder.percentile_ms(50),
            p99_ms=recorder.percentile_ms(99),
            max_ms=1000 * recorder.slowest_s or None,
            longest_stall_ms=1000 * recorder.longest_stall_s,
            timeline=tuple(recorder.timeline()),
        )

    @property
    def problems(self) -> list[str]:
        found = {
            f"{self.lost} acknowledged requests were lost": self.lost,
            f"{self.duplicated} more requests ran than were sent": self.duplicated,
            "the honest replicas did not reach the same state": self.replicas_agree is False,
            f"{self.wrong_notices} notices were missing or out of place": self.wrong_notices,
            "no call was answered": self.p50_ms is None,
        }
        return [text for text, is_so in found.items() if is_so]

    def as_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda pairs: {k: _rounded(v) for k, v in pairs})


def combine(runs: Sequence[Result]) -> Result:
    """Medians of the figures, totals of what went wrong, and the timeline of the middle run."""
    middle = sorted(runs, key=lambda run: run.ops_per_second)[(len(runs) - 1) // 2]
    if len(runs) == 1:
        return middle
    changes: dict[str, Any] = {"runs": len(runs), "spread": {}}
    for names, merge in (
        ((*_SPREAD, "ops_before_fault", "ops_after_recovery", "startup_s", "idle_rss_mb"), median),
        (("notices_per_second", "notice_p50_ms", "notice_p99_ms"), median),
        (("max_ms", "peak_rss_mb", "view_changes", "snapshots"), max),
        (("lost", "duplicated", "rejected", "timed_out", "unsent", "wrong_notices"), sum),
        (("replicas_agree",), all),
    ):
        for name in names:
            if values := [value for run in runs if (value := getattr(run, name)) is not None]:
                changes[name] = merge(values)
                if name in _SPREAD:
                    changes["spread"][name] = (_rounded(min(values)), _rounded(max(values)))
    return replace(middle, **changes)


def peak(results: Sequence[Result]) -> Result:
    """The fastest with p99 under the limit, or failing that the fastest."""
    return max(results, key=lambda r: ((r.p99_ms or PEAK_P99_MS) < PEAK_P99_MS, r.ops_per_second))


def summary(results: Sequence[Result]) -> dict[str, Any]:
    """pbftnet's peak with the checks of all its points, then any other points and the peer's."""
    own = [result for result in results if result.system == "pbftnet"]
    document = peak(own).as_json() | {
        "lost": sum(result.lost or 0 for result in own),
        "duplicated": sum(result.duplicated or 0 for result in own),
        "replicas_agree": all(result.replicas_agree for result in own),
    }
    if len(own) > 1:
        document["points"] = [result.as_json() for result in own]
    if peers := [result.as_json() for result in results if result.system != "pbftnet"]:
        document["peers"] = peers
    return document


def _rounded(value: Any) -> Any:
    return round(value, 3) if isinstance(value, float) else value
