"""The committee's part of the page, from asking every member once a second."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from statistics import median_low
from typing import Any

from pbftnet import Client, Member, PbftnetError, Report
from pbftnet.admin.status import CommitteeStatus, survey

_PERIOD_S = 1.0
_KEPT_SAMPLES = 300
_SHOWN_VIEW_CHANGES = 16
_REPORTED = ("role", "view", "executed", "connected", "application", "code_versions", "library")


class CommitteeFeed:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.latest: dict[str, Any] | None = None

    async def run(self) -> None:
        samples: deque[tuple[float, float | None]] = deque(maxlen=_KEPT_SAMPLES)
        earlier: Mapping[int, Report] = {}
        earlier_at = 0.0
        while True:
            asked_at, date = time.monotonic(), time.time()
            try:
                status = await survey(self._client)
            except PbftnetError as error:
                self.latest = {"error": str(error)}
            else:
                samples.append((date, throughput(earlier, status.reports, asked_at - earlier_at)))
                earlier, earlier_at = status.reports, asked_at
                self.latest = describe(status) | {"throughput": list(samples)}
            await asyncio.sleep(_PERIOD_S)


@asynccontextmanager
async def follow_committee(client: Client) -> AsyncIterator[CommitteeFeed]:
    feed = CommitteeFeed(client)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(feed.run())
        yield feed
        running.cancel()


def throughput(
    earlier: Mapping[int, Report], later: Mapping[int, Report], seconds: float
) -> float | None:
    """Requests a second. The median leaves out a member that catches up, or lies."""
    gains = [max(0, later[id].requests - earlier[id].requests) for id in later if id in earlier]
    return round(median_low(gains) / seconds, 1) if gains else None


def describe(status: CommitteeStatus) -> dict[str, Any]:
    committee, view = status.committee, status.view
    return {
        "id": committee.id.hex(),
        "epoch": committee.epoch,
        "view": view,
        "primary": None if view is None else committee.primary(view).id,
        "quorum": committee.quorum,
        "executed": status.executed,
        "version": status.version or None,
        "obstacle": status.obstacle,
        "problems": status.problems,
        "members": [_member(status, each) for each in committee.members],
        "observers": [_observer(status, each) for each in status.observers],
        "view_changes": _view_changes(status),
    }


def _member(status: CommitteeStatus, member: Member) -> dict[str, Any]:
    row = {"id": member.id, "address": member.address, "reachable": member.id in status.reports}
    if report := status.reports.get(member.id):
        row |= {name: getattr(report, name) for name in _REPORTED} | {"lag": status.lag(member.id)}
    return row


def _observer(status: CommitteeStatus, observer: Member) -> dict[str, Any]:
    executed = status.observers[observer]
    row = {"id": observer.id, "address": observer.address, "reachable": executed is not None}
    if executed is not None:
        row |= {"role": "observer", "executed": executed, "lag": max(0, status.executed - executed)}
    return row


def _view_changes(status: CommitteeStatus) -> list[dict[str, Any]]:
    """Newest first, with the members who give each reason."""
    told: defaultdict[tuple[int, int], dict[int, str]] = defaultdict(dict)
    for id, report in sorted(status.reports.items()):
        for epoch, view, reason in report.view_changes:
            told[epoch, view][id] = reason
    committee = status.committee
    # One member's inventions must not crowd out what f + 1 have seen.
    ranked = sorted(told, key=lambda place: (len(told[place]) > committee.f, place))
    changes = []
    for epoch, view in sorted(ranked[-_SHOWN_VIEW_CHANGES:], reverse=True):
        witnesses = defaultdict(list)
        for id, reason in told[epoch, view].items():
            witnesses[reason].append(id)
        primary = committee.primary(view).id if epoch == committee.epoch else None
        reasons = [{"text": text, "nodes": ids} for text, ids in witnesses.items()]
        changes.append({"epoch": epoch, "view": view, "primary": primary, "reasons": reasons})
    return changes
