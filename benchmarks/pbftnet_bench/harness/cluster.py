"""The committee under test: daemons that the benchmark starts, or one that is running already."""

import asyncio
import resource
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import psutil

import pbftnet
from pbftnet.local.supervisor import COMMAND, Child, Supervisor
from pbftnet.p2p.addresses import parse_address
from pbftnet_bench.harness.faulty_node import Orders, load_behaviour, orders_path
from pbftnet_bench.harness.load.loops import WriteCounts
from pbftnet_bench.harness.settings import Settings

FLOODER = "flooder"
"""A client key that the load does not use."""

Reports = Mapping[int, pbftnet.Report]

_POLL_S = 0.01
_START_TIMEOUT_S = 180.0
_SPARE_FILES = 256


def module_command(name: str) -> tuple[str, ...]:
    return (sys.executable, "-P", "-m", f"pbftnet_bench.harness.{name}")


class Cluster:
    """What a fault is given. For a committee that was running already, `nodes` is empty."""

    def __init__(self, settings: Settings, config: pbftnet.Config, supervisor: Supervisor) -> None:
        self.settings = settings
        self.config = config
        self.supervisor = supervisor
        self.nodes: dict[int, Child] = {}
        self.clients: list[pbftnet.Client] = []
        self.client_keys: list[str | None] = []
        self.watchers: list[pbftnet.Client] = []
        self.harmed: set[int] = set()
        """Killed, frozen, cut off or misbehaving now."""
        self.byzantine: set[int] = set()
        """Those that have ever misbehaved, and whose word is no longer taken."""
        self.other_writes: list[WriteCounts] = []
        """Of writes from the same pool that the benchmark's own load did not make."""
        self.startup_s: float | None = None
        self._orders: dict[int, Orders] = {}

    async def reports(self, timeout: float = 2.0) -> Reports:
        """From the honest members that answer in time."""
        status = await self.clients[0].status(timeout)
        return {id: each for id, each in status.items() if each and id not in self.byzantine}

    async def primary(self) -> int:
        while True:
            reports = [r for id, r in (await self.reports(0.1)).items() if id not in self.harmed]
            if reports:
                return max(reports, key=lambda report: report.view).primary
            if self.harmed >= self.nodes.keys():
                raise pbftnet.ConfigError("no node is left to harm. Give fewer faults.")
            await asyncio.sleep(_POLL_S)

    async def backup(self) -> int:
        """An unharmed one, and the last in line to lead."""
        primary, count = await self.primary(), len(self.nodes)
        if backups := self.nodes.keys() - self.harmed - {primary}:
            return max(backups, key=lambda id: (id - primary) % count)
        raise pbftnet.ConfigError("no backup is left to harm. Give more nodes or fewer faults.")

    async def start(self, id: int) -> float:
        """Start a node, or start it again. Returns the seconds until it listened."""
        # Without faults, what is measured is the very command that users run.
        takes_orders = self.settings.faults or self.settings.takes_orders
        command = module_command("faulty_node") if takes_orders else (*COMMAND, "node")
        self.order(id)
        started, log = time.perf_counter(), self.config.folder / f"node-{id}.log"
        node = await self.supervisor.start_node(self.config, id, command=command, log=log)
        self.nodes[id] = node
        address = parse_address(self.config.committee.by_id[id].address)
        while time.perf_counter() < started + _START_TIMEOUT_S:
            self.check_nodes()
            with suppress(ConnectionError):
                _, probe = await asyncio.open_connection(address.host, address.port)
                probe.close()
                self.harmed.discard(id)
                return time.perf_counter() - started
            await asyncio.sleep(_POLL_S)
        raise pbftnet.PbftnetError(f"node {id} did not listen within {_START_TIMEOUT_S:g} s")

    async def kill(self, id: int) -> None:
        self.harmed.add(id)
        await self.nodes[id].kill()

    def freeze(self, id: int) -> None:
        self.harmed.add(id)
        self.nodes[id].send_signal(signal.SIGSTOP)

    def thaw(self, id: int) -> None:
        self.harmed.discard(id)
        self.nodes[id].send_signal(signal.SIGCONT)

    def misbehave(self, id: int, behaviour: str, **arguments: Any) -> None:
        """`behaviour` is one of the simulator's by name, or a subclass as `module:Class`."""
        load_behaviour(behaviour)
        self.harmed.add(id)
        self.byzantine.add(id)
        self.order(id, behaviour=behaviour, arguments=arguments)

    def behave(self, id: int) -> None:
        self.harmed.discard(id)
        self.order(id, behaviour=None, arguments={})

    def isolate(self, id: int, but: Iterable[int] = ()) -> None:
        """Silently drop all messages to and from the node, except those of the members `but`."""
        self.harmed.add(id)
        self.order(id, cut_members=frozenset(self.nodes.keys() - but), cut_clients=True)

    def rejoin(self, id: int) -> None:
        self.harmed.discard(id)
        self.order(id, cut_members=frozenset(), cut_clients=False)

    def delay_links(self, delay_s: float, jitter_s: float = 0.0) -> None:
        for id in self.nodes:
            self.order(id, delay_s=delay_s, jitter_s=jitter_s)

    def order(self, id: int, **changes: Any) -> None:
        self._orders[id] = msgspec.structs.replace(self._orders.get(id, Orders()), **changes)
        path = orders_path(self.config, id)
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(self._orders[id]))
        draft.replace(path)

    def check_nodes(self) -> None:
        for node in self.nodes.values():
            if node.returncode is not None and not node.was_stopped:
                raise node.failure()

    def memory_mb(self) -> dict[int, float]:
        """The resident size of each running node."""
        sizes = {}
        for id, node in self.nodes.items():
            if node.returncode is None:
                with suppress(psutil.Error):
                    sizes[id] = psutil.Process(node.pid).memory_info().rss / 1e6
        return sizes

    def files_mb(self, id: int) -> dict[str, float]:
        """The size of each file in a node's data folder."""
        sizes = {}
        for path in self.config.data_path(id).iterdir():
            with suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size / 1e6
        return sizes

    async def _start_all(self) -> None:
        first, *others = self.config.committee.by_id
        self.startup_s = await self.start(first)  # Alone, so that it has a core to itself.
        async with asyncio.TaskGroup() as tasks:
            for id in others:
                tasks.create_task(self.start(id))

    async def _wait_until_linked(self) -> None:
        deadline, count = time.perf_counter() + _START_TIMEOUT_S, len(self.nodes)
        for client in self.clients:
            while not all(
                report and len(report.connected) == count - 1
                for report in (await client.status()).values()
            ):
                self.check_nodes()
                if time.perf_counter() > deadline:
                    raise pbftnet.PbftnetError("the nodes did not all connect to one another")
                await asyncio.sleep(_POLL_S * count)


@asynccontextmanager
async def open_cluster(settings: Settings, app: str) -> AsyncIterator[Cluster]:
    """With its clients connected. What is started or written here is gone after the block."""
    watchers = [f"watcher-{number}" for number in range(settings.watchers)]
    async with AsyncExitStack() as stack:
        if settings.config:
            config = pbftnet.load_config(settings.config)
            keys = [settings.key] * settings.clients
        else:
            folder = Path(stack.enter_context(temporary_folder(settings.folder)))
            names = [f"client-{number}" for number in range(settings.clients)]
            config = pbftnet.found_committee(
                folder, settings.nodes, clients=[*names, *watchers, FLOODER], app=app
            )
            keys = [*names]
        links = (settings.clients + settings.watchers) * len(config.committee.members)
        if settings.via in ("threads", "gateway"):
            links = 2 * links + settings.calls_in_flight
        _allow_open_files(links + _SPARE_FILES)
        cluster = Cluster(settings, config, await stack.enter_async_context(Supervisor()))
        if not settings.config:
            await cluster._start_all()
        cluster.client_keys = keys
        for key in keys:
            cluster.clients.append(await stack.enter_async_context(pbftnet.connect(config, key)))
        for key in watchers:
            cluster.watchers.append(await stack.enter_async_context(pbftnet.connect(config, key)))
        if not settings.config:
            await cluster._wait_until_linked()
        try:
            yield cluster
        finally:
            # Their data is thrown away, so an orderly stop would only take time.
            await asyncio.gather(*(child.kill() for child in cluster.supervisor.children))


def temporary_folder(parent: str) -> TemporaryDirectory[str]:
    try:
        return TemporaryDirectory(prefix="pbftnet-bench-", dir=parent)
    except OSError as error:
        raise pbftnet.ConfigError(
            f"cannot keep the nodes' data in {parent}: {error.strerror}. Name another --folder."
        ) from None


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
        except ValueError:
            raise pbftnet.ConfigError(
                f"this run needs {count} open files, and `ulimit -Hn` is {hard}. Lower --clients."
            ) from None
