"""A greedy client, as a process of its own. It loads the nodes from SIGUSR1 to SIGTERM."""

import asyncio
import math
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import msgspec
import uvloop

import pbftnet
from pbftnet.signals import until_signalled
from pbftnet_bench.harness.cluster import FLOODER
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.settings import Settings, most_waiting, plan_traffic

SESSIONS = 4
INFLIGHT = 8192
_SPARE_S = 10.0


async def flood(config: str, settings: Settings, report: Path) -> None:
    """Creates `report` once it is ready for SIGUSR1, and fills it in at the end."""
    traffic, started = plan_traffic(settings), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, started.set)
    # The load is not cancelled, since its last calls must end for the audit.
    stopped = asyncio.create_task(until_signalled(asyncio.sleep(math.inf)), eager_start=True)
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(pbftnet.connect(config, FLOODER))
            for _ in range(SESSIONS)
        ]
        load = Load(clients, traffic.pool, settings.timeout)
        longest_s = settings.warm_up + settings.duration + _SPARE_S
        report.touch()
        await started.wait()
        async with load.closed_loop(min(INFLIGHT, most_waiting(4 * SESSIONS * traffic.size))):
            await asyncio.wait([stopped], timeout=longest_s)
    outcome = load.write_counts()
    report.write_bytes(msgspec.json.encode([dict(outcome.acknowledged), dict(outcome.unknown)]))


if __name__ == "__main__":
    _, config, settings, report = sys.argv
    uvloop.run(flood(config, msgspec.json.decode(settings, type=Settings), Path(report)))
