"""Whatever befalls the committee or the chain, each round is settled exactly once."""

import asyncio
import signal
from pathlib import Path

import pytest

import pbftnet
from pbftnet.local.supervisor import Supervisor
from pbftnet_chain import Phase, Task
from tests.chain.providers import run_proxy
from tests.chain.services import run_anvil, run_swarm, until
from tests.platform.fragile import STANDSTILL, tombstone
from tests.platform.sites import Seeker, open_site, reach

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.timeout(900)
async def test_killing_the_primary_at_each_step_and_then_everyone(tmp_path, devnet):
    async with (
        open_site(tmp_path, devnet, app="tests.platform.fragile:Fragile") as site,
        Supervisor() as supervisor,
    ):
        config, nodes = site.config, {}

        async def start(*ids):
            for id in ids:
                log = tmp_path / f"node-{id}.log"
                nodes[id] = await supervisor.start_node(config, id, log=log, cwd=REPOSITORY)

        await start(0, 1, 2, 3)
        task = await site.publish(rounds=STANDSTILL, first_roster=2)
        runs, allow = await site.start_training(task, allowed=0)
        for round in range(1, STANDSTILL):
            allow(round)
            await until(tombstone(config, round).exists)
            dead = int(tombstone(config, round).read_text())
            assert await nodes[dead].wait() == -signal.SIGKILL
            await reach(task, round + 1)
            await start(dead)

        allow(STANDSTILL)
        async with pbftnet.connect(config) as client:

            async def has_verdict():
                record = (await client.query(None, timeout=None))[task.address]
                return record["round"] == STANDSTILL and record["verdict"]

            verdict = await until(has_verdict)
        for child in nodes.values():
            await child.kill()
        tombstone(config, STANDSTILL).touch()
        await start(0, 1, 2, 3)
        await site.check_settled_once(task, await asyncio.gather(*runs))
        assert (await task.status()).verdict == verdict


async def test_members_change_in_an_outage_and_all_founders_leave(idle_site, devnet, monkeypatch):
    site = idle_site
    async with run_proxy(devnet) as proxy:
        await site.start_all(rpc=proxy.url)
        task = await site.publish(rounds=3, first_roster=2)
        runs, allow = await site.start_training(task, allowed=1, rpc=proxy.url)
        await reach(task, 2)

        # The old members sign round 2, but nobody's settlement reaches the chain.
        settle = Task.settle

        async def cut_off(*arguments, **options):
            monkeypatch.setattr(Task, "settle", settle)
            proxy.down = True
            await settle(*arguments, **options)

        monkeypatch.setattr(Task, "settle", cut_off)
        allow(2)
        await until(lambda: proxy.down)
        await site.replace_member(0, rpc=proxy.url)
        status = await task.status()
        assert (status.round, status.phase, status.epoch) == (2, Phase.CLOSED, 0)
        proxy.down = False
        await reach(task, 3)

        for founder in (1, 2, 3):
            await site.replace_member(founder, rpc=proxy.url)
        allow(3)
        await site.check_settled_once(task, await asyncio.gather(*runs))
    assert list((await site.meta.view()).committee.by_id) == [4, 5, 6, 7]


async def test_a_reorg_that_undoes_a_settlement(tmp_path):
    with run_anvil(tmp_path) as url:
        async with open_site(tmp_path, url) as site:
            await site.start_all()
            task = await site.publish(rounds=2, first_roster=2)
            runs, allow = await site.start_training(task, allowed=1)
            await reach(task, 2)
            [undone], rpc = await task.history(), site.meta.chain.rpc
            old = await site.meta.chain.block(hex(undone.block))
            depth = await rpc.quantity("eth_blockNumber") - undone.block + 1
            await rpc.request("anvil_reorg", depth, [])
            new = await site.meta.chain.block(hex(undone.block))
            assert old["transactions"] and not new["transactions"]

            await reach(task, 2)
            allow(2)
            await site.check_settled_once(task, await asyncio.gather(*runs))
            redone = (await task.history())[0]
            assert redone.block > undone.block and redone[2:] == undone[2:]


async def test_a_whole_task_over_a_private_swarm_and_anvil(tmp_path):
    with run_anvil(tmp_path) as url, run_swarm(tmp_path, 4, 3) as (members, outside):
        publisher, *trainers = outside
        async with open_site(tmp_path, url) as site:
            for id, kubo in enumerate(members):
                await site.start(id, store=kubo.api)
            task = await site.publish(store=publisher.api, rounds=2, first_roster=2)
            keys = await site.new_trainers(2)
            runs = [site.train(task, keys[i], Seeker(i), store=trainers[i].api) for i in range(2)]
            await site.check_settled_once(task, await asyncio.gather(*runs), store=publisher.api)

            history = await task.history()
            kept = {task.settings.initial_model, *(file.cid for file in await task.key_files())}
            kept |= {cid for settled in history for cid in (settled.model, settled.verdict)}

            async def only_results_are_pinned():
                pins = await asyncio.gather(*(asyncio.to_thread(pinned, k) for k in members))
                return set().union(*pins) == kept

            await until(only_results_are_pinned)
            assert not any(map(pinned, trainers))
    assert not (tmp_path / "store").exists()


def pinned(kubo):
    """Without the empty folder that kubo pins for itself."""
    listed = kubo.ipfs("pin", "ls", "--type", "recursive", "--quiet").stdout.split()
    return {cid for cid in listed if not cid.startswith("Qm")}
