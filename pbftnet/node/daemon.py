"""A node as a process of its own: signals, metrics, and waiting out what its host lacks."""

import asyncio
import gc
import inspect
import logging
import resource
import shutil
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

import uvloop

from pbftnet.config.file import Config
from pbftnet.errors import ConfigError, DiskFull
from pbftnet.key_value import KeyValue
from pbftnet.loading import load_object
from pbftnet.node.metrics import DEFAULT_METRICS, STARTING, MetricsServer
from pbftnet.node.node import Node, serve
from pbftnet.node.preflight import NameNotReady, leads_elsewhere
from pbftnet.node.validation import VetApproval
from pbftnet.p2p.addresses import parse_address
from pbftnet.p2p.sockets import bind
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.limits import MIB
from pbftnet.signals import until_signalled

log = logging.getLogger("pbftnet.daemon")

Companion = Callable[[Node], Coroutine[Any, Any, None]]

_ROOM_BYTES = 1 * MIB
_COLLECTION_S = 1.0
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0


def load_application(reference: str | None) -> type[Application]:
    """The class that `module:Class` names, or the key-value store for None."""
    found = KeyValue if reference is None else load_object(reference)
    if not (isinstance(found, type) and issubclass(found, Application)):
        raise ConfigError(f"{reference} is not an application. Subclass pbftnet.Application.")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"{reference} lacks {' and '.join(missing)}. Define what is missing.")
    try:
        inspect.signature(found).bind()
    except TypeError:
        raise ConfigError(f"{reference} is called with no arguments. Give it defaults.") from None
    return found


@dataclass(frozen=True)
class Daemon:
    """What `pbftnet node` runs."""

    config: Config
    id: int
    new_app: Callable[[], Application]
    beside: Sequence[Companion] = ()
    """Run with the node, like the application's own `run(node)`. A failure stops the daemon."""
    vet_approval: VetApproval | None = None
    metrics: str | None = DEFAULT_METRICS
    """HOST:PORT for metrics and the health check, where port 0 takes a free one; None for none."""
    driver_class: Callable[..., Driver] = Driver

    def run(self) -> None:
        """Take over this process until SIGTERM or SIGINT."""
        # A busy node makes millions of short-lived objects, and hardly any cycles.
        gc.freeze()
        gc.set_threshold(100_000, 50, 100)
        _allow_most_open_files()
        try:
            uvloop.run(until_signalled(self._serve()))
        finally:
            gc.unfreeze()  # Or some extension modules report leaks at exit.
        log.info("node %d has stopped", self.id)

    async def _serve(self) -> None:
        _keep_collecting()
        async with AsyncExitStack() as stack:
            metrics = MetricsServer(self.config, self.id)
            if self.metrics is not None:
                stack.enter_context(metrics.listen(self.metrics))
            clock, pause = asyncio.get_running_loop().time, _FIRST_PAUSE_S
            while True:
                started = clock()
                try:
                    await self._serve_once(metrics)
                except NameNotReady as error:
                    log.warning("%s It waits for that name meanwhile.", error)
                    metrics.absence = f"it waits for {error.address} to lead to this host"
                    mended = _name_leads_here(error.address)
                except DiskFull:
                    log.error(
                        "the disk of %s is full, so node %d has stopped. Nothing is lost: it "
                        "resumes when there is room.",
                        *(self.config.data_path(self.id), self.id),
                    )
                    metrics.absence = "its disk is full"
                    # Free space proves nothing under a quota, or where a large write is due.
                    pause = pause if clock() - started < _LONGEST_PAUSE_S else _FIRST_PAUSE_S
                    mended = self._wait_for_room(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_S)
                gc.collect()  # The old state must go before a new one is built.
                await mended
                metrics.absence = STARTING

    async def _serve_once(self, metrics: MetricsServer) -> None:
        app = self.new_app()
        companions = [*self.beside, app.run]
        async with serve(
            self.config,
            id=self.id,
            app=app,
            vet_approval=self.vet_approval,
            driver_class=self.driver_class,
        ) as node:
            with metrics.watch(node):
                async with asyncio.TaskGroup() as tasks:
                    for companion in companions:
                        tasks.create_task(companion(node))
                    await asyncio.Event().wait()

    async def _wait_for_room(self, pause: float) -> None:
        await asyncio.sleep(pause)
        folder = self.config.data_path(self.id)
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        while shutil.disk_usage(existing).free < _ROOM_BYTES:
            await asyncio.sleep(_FIRST_PAUSE_S)


async def _name_leads_here(address: str) -> None:
    while True:
        await asyncio.sleep(_FIRST_PAUSE_S)
        try:
            for server in await bind(parse_address(address)._replace(port=0)):
                server.close()
        except OSError as error:
            if leads_elsewhere(error):
                continue
        return


def _keep_collecting() -> None:
    """The collector counts objects, not bytes, and an application's few cycles may hold many."""
    gc.collect(1)
    asyncio.get_running_loop().call_later(_COLLECTION_S, _keep_collecting)


def _allow_most_open_files() -> None:
    """Each client takes one, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS has no hard limit, but refuses a soft one above 10,240.
    with suppress(ValueError, OSError):
        most = 10_240 if hard == resource.RLIM_INFINITY else hard
        if most > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
