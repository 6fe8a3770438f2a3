"""A devnet and a committee of real processes, in a temporary folder."""

import asyncio
import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pbftnet
from pbftnet.local.supervisor import COMMAND, Child, Supervisor
from pbftnet_chain import (
    ChainKey,
    Meta,
    ModelStore,
    Role,
    Task,
    TaskSettings,
    cid_of,
    deploy,
    local_member_keys,
    open_meta,
    open_store,
)
from pbftnet_chain.settings import OVERRIDES
from pbftnet_learner.formats.sealed import REFERENCE
from pbftnet_learner.publisher.guide import Guide, MetricsByRound
from pbftnet_learner.publisher.publishing import publish
from pbftnet_learner.trainer.journal import open_journal
from pbftnet_learner.trainer.learners import Learner
from pbftnet_learner.trainer.participant import Participant
from pbftnet_learner.trainer.trainer import Trainer
from pbftnet_learner.watching import Watch

APP = "pbftnet_learner:Referee"
NODES = 4
# Rounds close when everyone is in, so no outcome depends on the machine's speed.
_WINDOW_S = 86_400
_GLANCE_S = 0.05


@dataclass(frozen=True)
class LocalTrainer:
    name: str
    learner: Learner
    bid: int

    @property
    def key(self) -> ChainKey:
        """Fit only for a devnet. Ties go by address, so fixed keys make runs repeatable."""
        return ChainKey(hashlib.sha256(self.name.encode()).digest())


@dataclass(frozen=True)
class Deployment:
    config: pbftnet.Config
    nodes: dict[int, Child]
    meta: Meta
    store: ModelStore
    publisher: ChainKey

    async def publish(
        self,
        weights: bytes,
        trainers: Sequence[LocalTrainer],
        *,
        rounds: int,
        budget: int,
        rule: str,
    ) -> Task:
        """Admit and fund a publisher and the trainers, and publish a task for them."""
        meta, publisher = self.meta, self.publisher
        members, addresses = local_member_keys(self.config), [t.key.address for t in trainers]
        for address in (publisher.address, *addresses):
            await meta.chain.fund(address)
        await meta.admit(members, Role.PUBLISHER, [publisher.address])
        await meta.admit(members, Role.TRAINER, addresses)
        settings = TaskSettings(
            initial_model=cid_of(weights),
            rounds=rounds,
            budget=budget,
            bid_cap=max(trainer.bid for trainer in trainers),
            first_roster=len(trainers),
            upload_seconds=_WINDOW_S,
            publish_seconds=_WINDOW_S,
            rule=rule,
        )
        return await publish(meta, self.store, publisher, settings, weights)

    async def train(
        self, watch: Watch, trainers: Sequence[LocalTrainer], worker: ThreadPoolExecutor
    ) -> dict[str, int]:
        """Run the trainers as trainers until the task ends. Gives what each has claimed."""

        async def take_part(trainer: LocalTrainer) -> int:
            key = trainer.key
            async with self._participant(watch, trainer.learner, key, key.address, worker) as part:
                return (await Trainer(part, bid=trainer.bid, on_outcome=_ignore).run()).claimed

        async with asyncio.TaskGroup() as group:
            runs = {trainer.name: group.create_task(take_part(trainer)) for trainer in trainers}
        return {name: run.result() for name, run in runs.items()}

    async def guide(
        self, watch: Watch, learner: Learner, worker: ThreadPoolExecutor
    ) -> MetricsByRound:
        """Run the publisher's guide until the task ends."""
        async with self._participant(watch, learner, self.publisher, REFERENCE, worker) as part:
            return await Guide(part, on_metrics=_ignore).run()

    @contextlib.asynccontextmanager
    async def _participant(
        self, watch: Watch, learner: Learner, key: ChainKey, author: str, worker: ThreadPoolExecutor
    ) -> AsyncIterator[Participant]:
        """All share one connection to the chain and one poll of the task."""
        async with open_store(self.config, user=key.address) as store:
            with open_journal(
                self.config.folder / "trainer", watch.task.address, author
            ) as journal:
                yield Participant(
                    self.meta,
                    watch,
                    store,
                    journal,
                    learner,
                    key=key,
                    author=author,
                    executor=worker,
                )

    async def reports(self) -> list[pbftnet.Report]:
        """Those of all nodes that are running."""
        running = [id for id, child in self.nodes.items() if not child.was_stopped]
        async with pbftnet.connect(self.config) as client:
            while True:
                reports = [report for report in (await client.status()).values() if report]
                if len(reports) >= len(running):
                    return reports
                await asyncio.sleep(_GLANCE_S)


@contextlib.asynccontextmanager
async def open_deployment(logs: Path, tell: Callable[[str], object]) -> AsyncIterator[Deployment]:
    """The nodes may still be starting. If a process exits unasked, the block ends in an error."""
    # These would lead the deployment to the user's own chain and store.
    for variable in OVERRIDES.values():
        os.environ.pop(variable, None)
    # Threads that spin would take the cores from the other processes.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pbftnet-")))
        supervisor = await stack.enter_async_context(Supervisor())
        group = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(group.create_task(_raise_on_exit(supervisor)).cancel)

        log = _fresh(logs / "devnet.log")
        await supervisor.start("the devnet", [*COMMAND, "devnet", "--port", "0"], log=log)
        while not (found := re.search(r"(http://\S+)\n", log.read_text())):
            await asyncio.sleep(_GLANCE_S)
        config = await deploy(pbftnet.found_committee(folder, NODES, app=APP), rpc=found[1])
        meta = await stack.enter_async_context(open_meta(config))
        tell(f"A devnet runs at {found[1]}, with the meta contract at {meta.address}.")

        nodes = {
            id: await supervisor.start_node(
                config, id, "--metrics", "off", log=_fresh(logs / f"node-{id}.log"), env=environment
            )
            for id in config.committee.by_id
        }
        pids = ", ".join(str(child.pid) for child in nodes.values())
        tell(f"The committee is {NODES} `pbftnet node` processes: {pids}.")
        publisher = ChainKey.generate()
        store = await stack.enter_async_context(open_store(config, user=publisher.address))
        yield Deployment(config, nodes, meta, store, publisher)


def _ignore(*_: object) -> None:
    """The figures are read back from the chain instead."""


async def _raise_on_exit(supervisor: Supervisor) -> None:
    while True:
        for child in supervisor.children:
            if child.returncode is not None and not child.was_stopped:
                raise child.failure()
        await asyncio.sleep(_GLANCE_S)


def _fresh(log: Path) -> Path:
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
    except OSError as error:
        raise pbftnet.ConfigError(f"cannot write {log}: {error.strerror}.") from error
    return log
