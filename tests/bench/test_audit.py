"""The check at the end of each run must be able to fail."""

from collections import Counter
from copy import replace

import pytest

import pbftnet
from pbftnet.local.supervisor import Supervisor
from pbftnet_bench.harness.audit import Audit, AuditOutcome
from pbftnet_bench.harness.cluster import Cluster
from pbftnet_bench.harness.load.loops import WriteCounts, submit_all
from pbftnet_bench.harness.settings import Settings, Traffic
from pbftnet_bench.harness.workloads import TALLY, Tally

POOL = [(False, b"aa"), (False, b"bb"), (False, b"cc")]


async def verdict(new_app, submitted, acknowledged, unknown=(), is_tallied=True):
    async with pbftnet.LocalCluster(new_app, nodes=4) as local:
        cluster = Cluster(Settings(timeout=60), local.config, Supervisor())
        cluster.clients.append(local.client)
        audit = Audit(cluster, Traffic(TALLY, POOL, 2, is_tallied=is_tallied))
        await local.client.submit(b"cc")
        await audit.begin()
        await submit_all(local.client, (POOL[at][1] for at in submitted), inflight=4)
        return await audit.conclude([WriteCounts(Counter(acknowledged), Counter(unknown))])


class Careless(Tally):
    def execute(self, request, context):
        for _ in range({b"aa": 0, b"bb": 2}.get(request, 1)):
            super().execute(request, context)


async def test_a_loss_and_a_repeat_are_both_seen_though_the_total_is_right():
    assert await verdict(Careless, [0, 1, 2], [0, 1, 2]) == AuditOutcome(1, 1, True)


@pytest.mark.parametrize(
    ("submitted", "acknowledged", "unknown", "lost", "duplicated"),
    [([0], [0, 1], [], 1, 0), ([0, 1, 1], [0], [1], 0, 1), ([0, 1], [0], [1, 2], 0, 0)],
)
async def test_any_application_is_checked_by_its_count(
    submitted, acknowledged, unknown, lost, duplicated
):
    found = await verdict(Tally, submitted, acknowledged, unknown, is_tallied=False)
    assert found == AuditOutcome(lost, duplicated, True)


async def test_a_replica_that_replied_differently_is_seen():
    # A real one would stop itself, sooner or later than the audit looks.
    class OneOdd(Cluster):
        async def reports(self):
            found = await super().reports(60)
            return found | {0: replace(found[0], history=bytes(32))}

    async with pbftnet.LocalCluster(Tally, nodes=4) as local:
        cluster = OneOdd(Settings(timeout=0.5), local.config, Supervisor())
        cluster.clients.append(local.client)
        await local.client.submit(b"aa")
        while {r and r.requests for r in (await local.client.status()).values()} != {1}:
            pass
        found = await Audit(cluster, Traffic(TALLY, POOL, 2)).conclude([WriteCounts(Counter([0]))])
    assert found == AuditOutcome(0, 0, False)
