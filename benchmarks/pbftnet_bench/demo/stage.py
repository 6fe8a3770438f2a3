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
from pbftnet.local.supervisor import COMMAND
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
    publish_task,
)
from pbftnet_chain.settings import OVERRIDES
from pbftnet_learner.trainer.journal import open_journal
from pbftnet_learner.trainer.learners import Learner
from pbftnet_learner.trainer.trainer import Trainer
from pbftnet_learner.watching import Watch

APP = "pbftnet_learner:Referee"
NODES = 4
# Rounds close when everyone is in, so no outcome depends on the machine's speed.
_WINDOW_S = 86_400
_GLANCE_S = 0.05


@dataclass(frozen=True)
class Entrant:
    name: str
    learner: Learner
    bid: int

    @property
    def key(self) -> ChainKey:
        """Fit only for a devnet. Ties go by address, so fixed keys make runs repeatable."""
        return ChainKey(hashlib.sha256(self.name.encode()).digest())


@dataclass(frozen=True)
class Stage:
    config: pbftnet.Config
    nodes: dict[int, pbftnet.Child]
    meta: Meta
    store: ModelStore

    async def publish(
        self, weights: bytes, entrants: Sequence[Entrant], *, rounds: int, budget: int, rule: str
    ) -> Task:
        """Admit and fund a publisher and the entrants, and publish a task for them."""
        meta, publisher = self.meta, ChainKey.generate()
        members, trainers = local_member_keys(self.config), [e.key.address for e in entrants]
        for address in (publisher.address, *trainers):
            await meta.chain.fund(address)
        await meta.admit(members, Role.PUBLISHER, [publisher.address])
        await meta.admit(members, Role.TRAINER, trainers)
        settings = TaskSettings(
            initial_model=cid_of(weights),
            rounds=rounds,
            budget=budget,
            bid_cap=max(entrant.bid for entrant in entrants),
            first_roster=len(entrants),
            upload_seconds=_WINDOW_S,
            publish_seconds=_WINDOW_S,
            rule=rule,
        )
        return await publish_task(meta, self.store, publisher, settings, weights)

    async def train(
        self, watch: Watch, entrants: Sequence[Entrant], worker: ThreadPoolExecutor
    ) -> dict[str, int]:
        """Run the entrants as trainers until the task ends. Gives what each has claimed."""

        async def take_part(entrant: Entrant) -> int:
            key, folder = entrant.key, self.config.folder / "trainer"
            async with open_store(self.config, user=key.address) as store:
                with open_journal(folder, watch.task.address, key.address) as journal:
                    trainer = Trainer(
                        watch,
                        store,
                        journal,
                        entrant.learner,
                        key=key,
                        bid=entrant.bid,
                        executor=worker,
                        on_outcome=lambda _: None,
                    )
                    return (await trainer.run()).claimed

        async with asyncio.TaskGroup() as group:
            runs = {entrant.name: group.create_task(take_part(entrant)) for entrant in entrants}
        return {name: run.result() for name, run in runs.items()}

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
async def open_stage(logs: Path, tell: Callable[[str], object]) -> AsyncIterator[Stage]:
    """The nodes may still be starting. If a process exits unasked, the block ends in an error."""
    # These would lead the stage to the user's own chain and store.
    for variable in OVERRIDES.values():
        os.environ.pop(variable, None)
    # Threads that spin would take the cores from the other processes.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pbftnet-")))
        supervisor = await stack.enter_async_context(pbftnet.Supervisor())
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
        store = await stack.enter_async_context(open_store(config, user="publisher"))
        yield Stage(config, nodes, meta, store)


async def _raise_on_exit(supervisor: pbftnet.Supervisor) -> None:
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
