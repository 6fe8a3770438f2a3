"""A whole committee in one process, on real sockets and a temporary folder."""

import asyncio
import logging
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from pbftnet.admin.bootstrap import found_committee
from pbftnet.client.client import Client, connect
from pbftnet.config.file import Config
from pbftnet.node.node import Node, serve
from pbftnet.protocol.execution.application import Application

log = logging.getLogger("pbftnet.node")


class LocalCluster:
    """`app` makes one node's application; a class does. A node's failure is raised on exit."""

    config: Config
    client: Client

    def __init__(self, app: Callable[[], Application], nodes: int = 4) -> None:
        if isinstance(app, Application):
            raise TypeError("each node needs its own application: pass the class, not an instance")
        self._make_app = app
        self._size = nodes
        self.nodes: dict[int, Node] = {}
        """Those that are running, by id."""
        self._running: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pbftnet-"))
            self.config = found_committee(Path(folder), self._size)
            stack.push_async_callback(self._stop_all)
            for id in self.config.committee.by_id:
                await self.start(id)
            self.client = await stack.enter_async_context(connect(self.config))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def start(self, id: int) -> Node:
        """Start a stopped node with a new application, from its data folder."""
        if id in self._running:
            raise ValueError(f"node {id} has not been stopped")
        started, stopping = asyncio.get_running_loop().create_future(), asyncio.Event()
        task = asyncio.create_task(self._run(id, started, stopping))
        self._running[id] = (task, stopping)
        await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            await self.stop(id)
        return self.nodes[id]

    async def stop(self, id: int) -> None:
        """Raises what the node failed with, if it did."""
        task, stopping = self._running.pop(id)
        stopping.set()
        await task

    async def _run(self, id: int, started: asyncio.Future[None], stopping: asyncio.Event) -> None:
        try:
            async with serve(self.config, id=id, app=self._make_app()) as node:
                self.nodes[id] = node
                started.set_result(None)
                await stopping.wait()
        except Exception as error:
            if started.done():
                log.error("node %d has stopped: %s", id, error)
            raise
        finally:
            self.nodes.pop(id, None)

    async def _stop_all(self) -> None:
        stops = [self.stop(id) for id in self._running]
        for outcome in await asyncio.gather(*stops, return_exceptions=True):
            if outcome is not None:
                raise outcome
