"""What a node measures, in Prometheus's terms. The library is loaded at the first scrape."""

import os
import shutil
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any

lazy from prometheus_client import ProcessCollector, generate_latest
lazy from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from pbftnet.node.node import Node

ROLES = ("primary", "backup", "changing view", "follower", "observer", "retired")
_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_NOT_QUEUES = ("snapshot_sequence", "snapshot_bytes", "state_checked_at", "notices")


class Durations:
    """A histogram that is cheap enough to feed at every batch and sync."""

    def __init__(self) -> None:
        self._counts = [0] * (len(_BUCKETS_S) + 1)
        self._total_s = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKETS_S, seconds)] += 1
        self._total_s += seconds

    def as_metric(self, name: str, meaning: str) -> Metric:
        bounds = [*map(str, _BUCKETS_S), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(f"pbftnet_{name}", meaning, buckets, self._total_s)


def exposition(
    node: Node | None, is_healthy: bool, latencies: Durations, syncs: Durations
) -> bytes:
    metrics = [
        _gauge("healthy", "1 while /health answers 200", is_healthy),
        latencies.as_metric("request_latency_seconds", "From a batch's proposal to its execution"),
        syncs.as_metric("sync_seconds", "Syncs of the log and snapshots"),
        *(() if node is None else _of_node(node)),
        *ProcessCollector(registry=None).collect(),
    ]
    collector: Any = SimpleNamespace(collect=lambda: metrics)
    return generate_latest(collector)


def _of_node(node: Node) -> Iterator[Metric]:
    report, committee = node.report(), node.committee
    yield _gauge("epoch", "Changes of members so far", report.epoch)
    yield _gauge("view", "The view within this epoch", report.view)
    yield _gauge("primary", "The primary's id", report.primary)
    yield _gauge("executed_sequence", "The last batch executed", report.executed)
    yield _gauge("stable_sequence", "The last certified checkpoint", report.stable)
    yield _gauge("members", "Members in this epoch", len(committee.members))
    yield _gauge("quorum", "Members that make a quorum", committee.quorum)
    yield _gauge("connected_peers", "Other members connected", len(report.connected))
    yield _gauge("equivocators", "Members caught signing two ways", len(report.evidence))
    yield _gauge("application_version", "The version that the committee agreed on", report.version)
    yield CounterMetricFamily("pbftnet_requests", "Requests executed", report.requests)
    snapshot, size, checked, notices = (report.gauges[name] for name in _NOT_QUEUES)
    yield _gauge("snapshot_sequence", "The batch before the last certified snapshot", snapshot)
    yield _gauge("snapshot_bytes", "The size of the last certified snapshot", size)
    yield _gauge("state_checked_sequence", "The batch before the last digest of the state", checked)
    yield CounterMetricFamily("pbftnet_notices", "Notices emitted", notices)
    queues = {name: size for name, size in report.gauges.items() if name not in _NOT_QUEUES}
    roles = {role: role == report.role for role in ROLES}
    for family, name, meaning, label, values in (
        (GaugeMetricFamily, "role", "1 for the node's role", "role", roles),
        (GaugeMetricFamily, "queue_size", "What waits or is open", "queue", queues),
        (CounterMetricFamily, "events", "Events since the start", "kind", report.counters),
    ):
        metric = family(f"pbftnet_{name}", meaning, labels=[label])
        for key, value in sorted(values.items()):
            metric.add_metric([key], value)
        yield metric
    with suppress(OSError):  # A file may be deleted between the listing and the look at it.
        yield from _of_disk(node.config.data_path(node.id))


def _of_disk(folder: Path) -> Iterator[Metric]:
    yield _gauge(
        "disk_free_bytes", "Room on the data folder's disk", shutil.disk_usage(folder).free
    )
    with os.scandir(folder) as entries:
        size = sum(each.stat().st_size for each in entries if each.is_file())
    yield _gauge("data_bytes", "The size of the data folder's files", size)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"pbftnet_{name}", meaning, value)
