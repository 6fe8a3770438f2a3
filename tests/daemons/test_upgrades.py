"""Daemons whose code changes, with and without a new version."""

import asyncio
import itertools
import re
import shutil
import time
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import pbftnet
from pbftnet.admin.status import survey
from pbftnet.local.supervisor import Supervisor
from tests.daemons import banks
from tests.daemons.banks import Bank, reference
from tests.daemons.commands import cli, fetch, succeed, until

ROOT = Path(__file__).parents[2]


class Site:
    def __init__(self, config, supervisor, client):
        self.config, self.supervisor, self.client = config, supervisor, client
        self.nodes, self.replies, self.longest_wait_s = {}, [], 0

    async def start(self, application, *ids):
        for id in ids:
            if id in self.nodes:
                await self.nodes[id].stop()
            log = self.config.folder / f"{id}.log"
            self.nodes[id] = await self.supervisor.start_node(
                self.config, id, "--app", reference(application), cwd=ROOT, log=log
            )
        await self.supervisor.wait_until_serving(self.config)

    @asynccontextmanager
    async def under_load(self):
        numbers, is_over = itertools.count(1), asyncio.Event()

        async def pay():
            while not is_over.is_set():
                started = time.monotonic()
                self.replies.append(await self.client.submit(next(numbers), timeout=90))
                self.longest_wait_s = max(self.longest_wait_s, time.monotonic() - started)
                await asyncio.sleep(0.02)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(4):
                tasks.create_task(pay())
            yield
            is_over.set()

    async def progress(self, step):
        """With `pytest -s`, shows how long the step stalled clients."""
        wanted = len(self.replies) + 20
        await until(lambda: len(self.replies) >= wanted)
        print(f"{step}: the longest wait was {self.longest_wait_s:.2f} s")
        self.longest_wait_s = 0

    async def is_whole(self):
        found = await survey(self.client)
        return found.is_whole and len({each.history for each in found.reports.values()}) == 1


@pytest.fixture
async def site(config):
    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        yield Site(config, supervisor, client)


@pytest.mark.parametrize("down", [None, 3])
async def test_daemons_go_from_version_1_to_2_under_load(site, down):
    running = [id for id in range(4) if id != down]
    await site.start(Bank, 0, 1, 2, 3)
    await site.client.submit(0)
    if down:
        await site.nodes[down].kill()
    async with site.under_load():
        await site.progress("before")
        for id in running:
            await site.start(banks.WithBothVersions, id)
            await site.progress(f"restart node {id}")
        status = (await succeed("status")).out
        assert "Bank 1-2" in status and "runs version 1" in status
        await succeed("upgrade", 2)
        await site.progress("upgrade")

    indexes, versions = zip(*sorted(site.replies), strict=True)
    calls = len(indexes)
    assert indexes == tuple(range(2, calls + 2))
    assert list(versions) == sorted(versions) and set(versions) == {1, 2}
    due = {"payments": calls + 1, "numbers": calls * (calls + 1) // 2, "fees": versions.count(2)}
    assert await site.client.query(None) == due

    await site.start(banks.WithOnlyTheNew, 3)
    await until(site.is_whole)
    summary = (await succeed("status", "--json")).json
    assert (summary["version"], summary["nodes"][3]["code_versions"]) == (2, [2, 2])
    await site.nodes[0].stop()
    assert await site.client.query(None) == due


async def test_code_with_only_the_new_version_takes_over_at_the_switch(config, members):
    async with pbftnet.connect(config) as client:
        async with members(config, 0, 1, 2, 3, app=Bank) as nodes:
            assert await client.submit(1) == [1, 1]
            await until(lambda: all(node.executed for node in nodes))
        async with members(config, 0, 1, 2, 3, app=banks.WithOnlyTheNew):
            too_early = await cli("upgrade", 2)
            assert too_early.is_one_line_error(1, "no quorum", "oldest_version = 1")
        async with members(config, 0, 1, 2, 3, app=Bank) as nodes:
            assert "0, 1, 2, 3. No request runs until 3" in (await succeed("upgrade", 2)).out
            await until(lambda: all(node.report().problems for node in nodes))
            status = await cli("status", "--strict")
            assert status.code and "waits for newer code" in status.out
        async with members(config, 0, 1, 2, 3, app=banks.WithOnlyTheNew):
            assert await client.submit(2) == [2, 2]
            assert await client.query(None) == {"payments": 2, "numbers": 3, "fees": 1}


async def test_the_odd_node_stops_and_rejoins_with_mended_code(site, members):
    async with members(site.config, 0, 1, 2, app=Bank):
        await site.start(banks.WithAnUndeclaredFee, 3)
        await site.client.submit(1)
        assert await asyncio.wait_for(site.nodes[3].wait(), 90) == 4
        assert "after sequence number 0, by 1" in str(site.nodes[3].failure())
        await site.start(Bank, 3)
        await until(site.is_whole)
        await site.nodes[3].stop()
    shown = await succeed("inspect", site.config.data_path(3), "--no-requests")
    assert '"fees": 0' in shown.out and "differed" not in shown.out


async def test_with_no_majority_every_node_says_so(site, members):
    config = site.config
    await site.start(banks.WithAnUndeclaredFee, 3)
    async with members(config, 0, 1, app=Bank), members(config, 2, app=banks.WithAnUndeclaredFee):
        await site.client.submit(1)

        async def all_say_so():
            status = await cli("status")
            return status.code == 1 and status.out.count("its state differs") == 4

        await until(all_say_so)
        status, reason = await fetch(config, 3, "/health")
        assert status == 503 and "differs from that of nodes 0, 1" in reason
        assert (await cli("backup", "a.backup")).is_one_line_error(1, "no quorum", "--data data/3")
        await site.nodes[3].stop()

    # `replay` tells which side the intended code is on, and a wrong node's log still has the truth.
    for id, code in ((0, 0), (3, 4)):
        assert (await cli("replay", f"data/{id}", "--app", reference(Bank))).code == code
    shown = await succeed("inspect", "data/3", "--app", reference(Bank))
    assert (
        "differed from others'" in shown.out
        and '"payments": 1, "numbers": 1, "fees": 0' in shown.out
    )
    async with members(config, 0, 1, 2, 3, app=Bank):
        await site.client.submit(2)
        await until(site.is_whole)
        assert await site.client.query(None) == {"payments": 2, "numbers": 3, "fees": 0}


async def test_an_undeclared_change_cannot_rewrite_a_killed_node_s_history(site, members):
    async with members(site.config, 0, 1, app=Bank):
        await site.start(Bank, 2)
        await site.client.submit(1)
        folder, changed = site.config.data_path(2), reference(banks.WithAnUndeclaredFee)

        async def replay_objects():
            return (await cli("replay", folder, "--app", changed)).code == 4

        await until(replay_objects)
        await site.nodes[2].kill()
        with pytest.raises(pbftnet.PbftnetError, match="code 4: this code does not reproduce"):
            await site.start(banks.WithAnUndeclaredFee, 2)


async def test_an_undeclared_change_after_a_clean_stop_leaves_the_past_as_it_was(config, members):
    async with pbftnet.connect(config) as client:
        async with members(config, 0, 1, 2, 3, app=Bank) as nodes:
            for number in (1, 2):
                await client.submit(number)
            await until(lambda: all(node.app.payments == 2 for node in nodes))
        async with members(config, 0, 1, 2, 3, app=banks.WithAnUndeclaredFee):
            await client.submit(4)
            assert await client.query(None) == {"payments": 3, "numbers": 7, "fees": 1}


async def test_a_long_replay_tells_of_its_progress_and_ends_at_sigterm(tmp_path, members):
    config, log = pbftnet.found_committee(tmp_path / "lone", nodes=1), tmp_path / "log"
    async with members(config, 0, app=Bank) as (node,):
        for number in range(200):
            await node.client.submit(number)
        await until(lambda: node.store.synced == node.store.appended)
        killed = pbftnet.load_config(shutil.copytree(config.folder, tmp_path / "killed"))
    async with Supervisor() as supervisor:
        arguments = ("--app", reference(banks.Slow))
        daemon = await supervisor.start_node(killed, 0, *arguments, cwd=ROOT, log=log)
        await until(lambda: re.search(r"replaying its log: at \d+ of 200", log.read_text()))
        assert await daemon.stop() == 0
    assert "listens" not in log.read_text()
    async with members(killed, 0, app=Bank) as (node,):
        assert node.app.payments == 200
