"""Daemons under load, through signals and the loss of their disks."""

import asyncio
import shutil
import signal
import subprocess

import pytest

import pbftnet
from pbftnet_bench.harness.workloads import Tally
from pbftnet_bench.operations import open_drill, restart_in_turn
from tests.daemons.commands import cli, fetch, until

RATE = 50


async def test_nothing_is_lost_through_restarts_freezes_kills_and_a_wiped_folder(tally_config):
    config = tally_config
    async with open_drill(config) as drill:
        async with drill.under_load(RATE):
            await restart_in_turn(drill)
            logs = "".join(node.log.read_text() for node in drill.nodes.values())
            assert "the primary stepped down" in logs

            async with drill.step("freeze the primary"):
                view = (await drill.settle()).view
                frozen = drill.nodes[config.committee.primary(view).id]
                frozen.send_signal(signal.SIGSTOP)
                await drill.progress()
                frozen.send_signal(signal.SIGCONT)
            found = await drill.settle()
            assert found.view > view

            async with drill.step("kill the primary"):
                killed = config.committee.primary(found.view).id
                await drill.nodes[killed].kill()
                await drill.progress()
                await drill.start(killed)

            await drill.nodes[2].kill()
            shutil.rmtree(config.data_path(2))
            await drill.start(2)
            await drill.until(lambda found: 2 in found.reports)
            await drill.progress()
        assert await drill.audit() > 0

        status = await cli("status", "--strict", "--config", config.path)
        assert status.code == 5
        assert "follower" in status.out and "pbftnet member replace" in status.out
        code, reason = await fetch(config, 2, "/health")
        assert code == 503 and "its role is follower" in reason
        # It has every request again, but its word must not make up a quorum.
        await drill.nodes[3].kill()
        for call in (drill.client.submit, drill.client.query):
            with pytest.raises(pbftnet.OutcomeUnknown):
                await call(b"", timeout=0.5)


@pytest.fixture
def small_disk(tally_config, privileged):
    folder = tally_config.data_path(0)
    shutil.move(folder, saved := folder.with_name("saved"))
    folder.mkdir()
    privileged("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder)
    shutil.copytree(saved, folder, dirs_exist_ok=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


async def test_a_daemon_whose_disk_fills_says_so_and_resumes_by_itself(
    tally_config, small_disk, members
):
    config = tally_config
    async with members(config, 1, 2, 3, app=Tally), open_drill(config, start=False) as drill:
        await drill.start(0)
        await drill.settle()
        async with drill.under_load(RATE), drill.step("fill the disk"):
            with pytest.raises(OSError, match="No space"):
                (small_disk / "filler").write_bytes(bytes(16 << 20))
            await until(lambda: "is full, so node 0 has stopped" in drill.nodes[0].log.read_text())
            assert await fetch(config, 0, "/health") == (503, "node 0: its disk is full\n")
            await drill.progress()
            await asyncio.to_thread((small_disk / "filler").unlink)
        assert await drill.audit() > 0
        assert await fetch(config, 0, "/health") == (200, "ok\n")
        await drill.stop(0)
