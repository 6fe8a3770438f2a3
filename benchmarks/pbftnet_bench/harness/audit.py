"""Whether the committee ran exactly what it acknowledged, and whether its replicas agree."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pbftnet
from pbftnet_bench.harness.cluster import Cluster, Reports
from pbftnet_bench.harness.load.loops import WriteCounts
from pbftnet_bench.harness.settings import Traffic
from pbftnet_bench.harness.workloads import by_tag

_POLL_S = 0.05
_ANY = b""


@dataclass(frozen=True)
class AuditOutcome:
    lost: int
    duplicated: int
    replicas_agree: bool


def compare(
    ran: Counter[Any], acknowledged: Counter[Any], unknown: Counter[Any]
) -> tuple[int, int]:
    """How many were lost, and how many ran twice. A call that timed out may have run once."""
    return (acknowledged - ran).total(), (ran - acknowledged - unknown).total()


def agree(reports: Reports) -> bool:
    """`history` is a digest of every batch and every reply so far."""
    return len({(each.executed, each.requests, each.history) for each in reports.values()}) == 1


class Audit:
    """Call `begin` before the load, and `conclude` after it."""

    def __init__(self, cluster: Cluster, traffic: Traffic) -> None:
        self._cluster = cluster
        self._traffic = traffic
        self._before: Counter[bytes] = Counter()

    async def begin(self) -> None:
        self._before = await self._runs((await self._settle())[0])

    async def conclude(self, writes: Sequence[WriteCounts]) -> AuditOutcome:
        reports, replicas_agree = await self._settle()
        acknowledged = self._grouped(sum((each.acknowledged for each in writes), Counter()))
        unknown = self._grouped(sum((each.unknown for each in writes), Counter()))
        lost, duplicated = compare(await self._runs(reports), acknowledged + self._before, unknown)
        return AuditOutcome(lost, duplicated, replicas_agree)

    def _grouped(self, counts: Counter[int]) -> Counter[bytes]:
        if self._traffic.is_tallied:
            return by_tag(self._traffic.pool, counts)
        return Counter({_ANY: counts.total()})

    async def _runs(self, reports: Reports) -> Counter[bytes]:
        if self._traffic.is_tallied:
            return Counter(await self._cluster.clients[0].query(None))
        return Counter({_ANY: max(report.requests for report in reports.values())})

    async def _settle(self) -> tuple[Reports, bool]:
        """Wait for every honest node that is running to reach the same point."""
        cluster = self._cluster
        expected = cluster.nodes.keys() - cluster.harmed - cluster.byzantine
        deadline = time.monotonic() + cluster.settings.timeout
        while True:
            cluster.check_nodes()
            reports, committee = await cluster.reports(), cluster.clients[0].committee
            if len(reports.keys() | cluster.byzantine) < committee.quorum and (
                not cluster.nodes or time.monotonic() > deadline or expected <= reports.keys()
            ):
                raise pbftnet.PbftnetError(
                    f"only {len(reports)} of {len(committee.members)} members answer, and "
                    f"{committee.quorum} are needed. "
                    + ("Give fewer faults." if cluster.nodes else "See `pbftnet status`.")
                )
            is_settled = expected <= reports.keys() and agree(reports)
            if is_settled or time.monotonic() > deadline:
                return reports, is_settled
            await asyncio.sleep(_POLL_S)
