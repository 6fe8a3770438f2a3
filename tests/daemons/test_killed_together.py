"""Every daemon is killed the moment that a write has been acknowledged."""

import asyncio
from pathlib import Path

import pbftnet
from pbftnet.local.supervisor import Supervisor
from tests.daemons.banks import Bank
from tests.daemons.commands import cli

ROOT = Path(__file__).parents[2]
BALLAST = bytes(2 * 2**20)


class Large(Bank):
    def snapshot(self):
        return super().snapshot() | {"ballast": BALLAST}


class LargeWithAFee(Large):
    def fee(self, context):
        return 1


async def test_changed_code_cannot_redo_that_write(config):
    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        arguments = ("--app", f"{__name__}:Large")
        nodes = [await supervisor.start_node(config, id, *arguments, cwd=ROOT) for id in range(4)]
        await supervisor.wait_until_serving(config)
        await client.submit(1)
        await asyncio.gather(*(node.kill() for node in nodes))
    changed = f"{__name__}:LargeWithAFee"
    codes = [(await cli("replay", config.data_path(id), "--app", changed)).code for id in range(4)]
    assert codes.count(4) >= 2
