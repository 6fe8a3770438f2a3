"""How long clients stall while operators restart, upgrade or replace nodes under load.

python -m pbftnet_bench.operations
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import typer
import uvloop

import pbftnet
from pbftnet import Change, Member, PbftnetError
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.admin.cards import create_member, read_card
from pbftnet.admin.reconfigure import approve_change
from pbftnet.admin.status import CommitteeStatus, survey
from pbftnet.config.file import advance_config
from pbftnet.local.supervisor import COMMAND, Child, Supervisor
from pbftnet.signals import interrupt_on_termination
from pbftnet_bench.harness.audit import agree, compare
from pbftnet_bench.harness.cluster import temporary_folder
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.settings import DEFAULT_FOLDER
from pbftnet_bench.harness.workloads import TALLY, UPGRADED_TALLY, by_tag, payload_pool
lazy from pbftnet_chain import create_key, member_key_path, open_meta

_POLL_S = 0.05
_WARM_UP_S = 2.0
_PATIENCE_S = 120.0
_REQUEST_BYTES = 128
_INFLIGHT = 1000
_PROBE = b""


class Drill:
    """Daemons of the `Tally` application, whose keys are all in one folder. See `open_drill`."""

    def __init__(
        self, config: pbftnet.Config, supervisor: Supervisor, client: pbftnet.Client
    ) -> None:
        self.config = config
        self.client = client
        self.nodes: dict[int, Child] = {}
        self.stalls_s: dict[str, float] = {}
        """The longest wait for any reply, in each step."""
        self._supervisor = supervisor
        self._pool = payload_pool(_REQUEST_BYTES)
        self._load = Load([client], self._pool, _PATIENCE_S)
        self._recorder = Recorder()
        self._probes = 0

    async def start(self, *ids: int, command: Sequence[str] = (*COMMAND, "node")) -> None:
        for id in ids:
            log = self.config.folder / f"node-{id}.log"
            self.nodes[id] = await self._supervisor.start_node(
                self.config, id, log=log, command=command
            )

    async def run_command(self, *arguments: str) -> None:
        argv = [*COMMAND, *arguments, "--config", str(self.config.path)]
        log = self.config.folder / "command.log"
        child = await self._supervisor.start(f"pbftnet {arguments[0]}", argv, log=log)
        if await child.wait() != 0:
            raise child.failure()

    async def stop(self, id: int) -> None:
        if await self.nodes[id].stop() != 0:
            raise self.nodes[id].failure()

    async def until(self, condition: Callable[[CommitteeStatus], object]) -> CommitteeStatus:
        deadline = asyncio.get_running_loop().time() + _PATIENCE_S
        while not condition(found := await survey(self.client, timeout=0.5)):
            for node in self.nodes.values():
                if node.returncode is not None and not node.was_stopped:
                    raise node.failure()
            if asyncio.get_running_loop().time() > deadline:
                places = {id: f"{r.role} at {r.executed}" for id, r in found.reports.items()}
                raise PbftnetError(f"the committee has not settled: {places | found.causes}")
            await asyncio.sleep(_POLL_S)
        return found

    async def settle(self) -> CommitteeStatus:
        """Until every member works, reaches all the others, and has what was executed before."""
        target = (await self.until(lambda found: found.is_whole)).executed
        return await self.until(
            lambda found: (
                found.is_whole
                and all(
                    report.executed >= target and len(report.connected) == len(found.reports) - 1
                    for report in found.reports.values()
                )
            )
        )

    @asynccontextmanager
    async def under_load(self, rate: float | None = None) -> AsyncIterator[None]:
        """`rate` calls a second or, without it, as many as the committee takes."""
        load = self._load
        loop = load.open_loop(rate, _INFLIGHT) if rate else load.closed_loop(_INFLIGHT)
        async with loop as self._recorder:
            await self.progress()
            yield

    async def progress(self) -> int:
        """Until a new call has run, and so every call that the load made before it: its reply."""
        reply: int = await self.client.submit(_PROBE, _PATIENCE_S)
        self._probes += 1
        self._recorder.fold()
        return reply

    @asynccontextmanager
    async def step(self, name: str) -> AsyncIterator[None]:
        self._recorder.begin()
        yield
        await self.settle()
        await self.progress()
        self.stalls_s[name] = self._recorder.longest_stall_s

    async def audit(self) -> int:
        """After the load: raises unless each call ran exactly once. Returns the load's calls."""
        await self.until(lambda found: agree(found.reports))
        acknowledged = by_tag(self._pool, self._load.write_counts().acknowledged)
        acknowledged[_PROBE] += self._probes
        ran = Counter[bytes](await self.client.query(None, _PATIENCE_S))
        lost, repeated = compare(ran, acknowledged, Counter())
        if lost or repeated or self._load.timed_out:
            unanswered = self._load.timed_out
            raise PbftnetError(f"{lost} lost, {repeated} repeated, {unanswered} unanswered")
        return acknowledged.total() - self._probes

    async def change_members(self, add: int | None = None, remove: int | None = None) -> None:
        """What `pbftnet keygen`, `member` and `node` do."""
        config, account = self.config, ""
        if config.chain is not None and add is not None:
            account = create_key(member_key_path(config, add))
            async with open_meta(config) as meta:
                await meta.chain.fund(account)
        member = None if add is None else self._new_member(add, account)
        _, after = await approve_change(config, Change(member, remove), _PATIENCE_S)
        assert after is not None
        advance_config(after)
        self.config = after
        if add is not None:
            await self.start(add)
        if remove is not None:
            await self.stop(remove)
        await self.until(lambda found: found.committee.epoch == after.committee.epoch)

    def _new_member(self, id: int, account: str) -> Member:
        (address,) = free_addresses(1)
        card = read_card(create_member(self.config.folder, id, address, account))
        assert isinstance(card, Member)
        return card


@asynccontextmanager
async def open_drill(config: pbftnet.Config, start: bool = True) -> AsyncIterator[Drill]:
    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        drill = Drill(config, supervisor, client)
        if start:
            await drill.start(*config.committee.by_id)
            await drill.settle()
        yield drill


async def restart_in_turn(drill: Drill) -> None:
    """In rising order of id, so that each node is the primary when it is stopped."""
    for id in drill.config.committee.by_id:
        async with drill.step(f"restart node {id}"):
            await drill.stop(id)
            await drill.progress()
            await drill.start(id)


async def upgrade(drill: Drill) -> None:
    """Nodes 0 to 2 get the new code in turn. Node 3 is down for the switch, and then gets it."""
    new_code = (*COMMAND, "node", "--app", UPGRADED_TALLY)
    for id in (0, 1, 2):
        async with drill.step(f"new code at node {id}"):
            await drill.stop(id)
            await drill.start(id, command=new_code)
    async with drill.step("switch, node 3 down"):
        await drill.stop(3)
        before = await drill.progress()
        await drill.run_command("upgrade", "2")
        if not before > 0 > await drill.progress():
            raise PbftnetError("a call ran under the wrong version's rules")
        await drill.start(3, command=new_code)


async def replace_everyone(drill: Drill) -> None:
    """From members 0 to 3, by way of seven, to members 4 to 7."""
    for id in (4, 5, 6):
        async with drill.step(f"add node {id}"):
            await drill.change_members(add=id)
    async with drill.step("replace node 0 by 7"):
        await drill.change_members(add=7, remove=0)
    for id in (1, 2, 3):
        async with drill.step(f"remove node {id}"):
            await drill.change_members(remove=id)


async def measure(
    scenario: Callable[[Drill], Awaitable[None]], parent: str, rate: float | None
) -> None:
    with temporary_folder(parent) as folder:
        async with open_drill(pbftnet.found_committee(Path(folder), app=TALLY)) as drill:
            async with drill.under_load(rate):
                await asyncio.sleep(_WARM_UP_S)
                await scenario(drill)
            calls = await drill.audit()
    for name, seconds in drill.stalls_s.items():
        print(f"{name:22}{1000 * seconds:7.0f} ms")
    longest = max(drill.stalls_s.values())
    print(f"{'longest stall':22}{1000 * longest:7.0f} ms; {calls:,} calls each ran once\n")


def main(
    rate: Annotated[
        float | None, typer.Option(min=1, help="Calls a second. Default: as many as it takes.")
    ] = None,
    folder: Annotated[str, typer.Option(help="Where the nodes keep their data.")] = DEFAULT_FOLDER,
) -> None:
    """Restart every node in turn; upgrade; then go from 4 to 7 to 4 members, all of them new."""
    for scenario in (restart_in_turn, upgrade, replace_everyone):
        uvloop.run(measure(scenario, folder, rate))


if __name__ == "__main__":
    interrupt_on_termination()
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command()(main)
    command()
