"""The load for each value of `--via`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pbftnet
from pbftnet_bench.harness.cluster import Cluster, temporary_folder
from pbftnet_bench.harness.load.bursts import BurstLoad
from pbftnet_bench.harness.load.gateway import start_gateway
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.load.threads import ThreadLoad
from pbftnet_bench.harness.load.watchers import WatchedLoad, Watchers
from pbftnet_bench.harness.workloads import Pool


@asynccontextmanager
async def open_load(cluster: Cluster, pool: Pool) -> AsyncIterator[Load]:
    settings, config = cluster.settings, cluster.config
    async with AsyncExitStack() as stack:
        match settings.via:
            case "tasks" if settings.watchers:
                watchers = Watchers(cluster.clients[0], cluster.watchers)
                yield WatchedLoad(watchers, pool, settings.timeout)
            case "tasks":
                yield Load(cluster.clients, pool, settings.timeout)
            case "gather":
                yield BurstLoad(cluster.clients, pool, settings.timeout)
            case "threads":
                blocking = [
                    stack.enter_context(await asyncio.to_thread(pbftnet.connect_sync, config, key))
                    for key in cluster.client_keys
                ]
                yield ThreadLoad(blocking, pool, settings.timeout)
            case "gateway":
                callers = []
                for key in cluster.client_keys:
                    folder = Path(stack.enter_context(temporary_folder(settings.folder)))
                    gateway = start_gateway(cluster.supervisor, config, key, folder)
                    callers.append(await stack.enter_async_context(gateway))
                    callers[-1].prepare(pool, settings.timeout)
                yield Load(callers, pool, settings.timeout)
