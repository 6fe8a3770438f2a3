"""A whole committee in one process, on real sockets and a temporary folder."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self

from pbftnet.admin.bootstrap import found_committee
from pbftnet.client.client import Client, connect
from pbftnet.config.file import Config
from pbftnet.errors import ConfigError, PbftnetError
from pbftnet.local.state_check import StateCheck
from pbftnet.node.node import Node, serve
from pbftnet.protocol.execution.application import Application

log = logging.getLogger("pbftnet.node")


class LocalCluster:
    """A whole committee in this process, for tests. Use it in an `async with` block.

    `app` makes one node's application, as a class does. `clients` are the callers' names. Once a
    request leaves a state that cannot be saved, their calls fail and say so. A node's failure is
    raised on exit.
    """

    config: Config
    """Of a temporary folder, which is removed on exit."""
    client: Client
    """The first of `clients`."""
    clients: dict[str, Client]
    """By name."""
    nodes: dict[int, Node]
    """Those that are running, by id."""

    def __init__(
        self,
        app: Callable[[], Application],
        nodes: int = 4,
        *,
        clients: Sequence[str] = ("client",),
    ) -> None:
        if isinstance(clients, str) or not clients:
            raise ConfigError('clients is a list of one or more names, like ["acme", "bolt"]')
        if isinstance(app, Application):
            raise TypeError("each node needs its own application: pass the class, not an instance")
        self._make_app = app
        self._size = nodes
        self._names = list(clients)
        self._state_check = StateCheck(self._on_unsavable)
        self._unreported: PbftnetError | None = None
        self.clients, self.nodes = {}, {}
        self._running: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pbftnet-"))
            self.config = found_committee(Path(folder), self._size, clients=self._names)
            stack.push_async_callback(self._stop_all)
            for id in self.config.committee.by_id:
                await self.start(id)
            for name in self._names:
                self.clients[name] = await stack.enter_async_context(connect(self.config, name))
            self.client = self.clients[self._names[0]]
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            self._state_check.check()
        if self._unreported is not None:
            raise self._unreported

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
        """Stop a node cleanly. Raises what the node failed with, if it did."""
        self._state_check.check()
        task, stopping = self._running.pop(id)
        stopping.set()
        await task

    async def _run(self, id: int, started: asyncio.Future[None], stopping: asyncio.Event) -> None:
        try:
            app = self._state_check.attach(self._make_app())
            async with serve(self.config, id=id, app=app) as node:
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
            # A node that met the same state when it came to save it has nothing to add.
            if outcome is not None and not self._state_check.has_failed:
                raise outcome

    def _on_unsavable(self, error: PbftnetError) -> None:
        def report() -> PbftnetError:
            self._unreported = None
            return PbftnetError(*error.args)

        self._unreported = error
        log.error("%s", error)
        for client in self.clients.values():
            client.abort(report)
