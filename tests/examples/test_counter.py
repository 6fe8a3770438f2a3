import asyncio
import shutil
import signal
import sys
from pathlib import Path

import pbftnet
from pbftnet.local.supervisor import Supervisor
from tests.daemons.commands import run_process

EXAMPLE = Path(__file__).parents[2] / "examples" / "counter"


async def test_the_counter_runs_in_one_process():
    result = await run_process(sys.executable, EXAMPLE / "counter.py")
    assert (result.code, result.out.split()) == (0, ["5", "10005"])


async def test_the_counter_outlives_one_daemon_and_the_death_of_all_four(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "mon dépôt")
    config = pbftnet.found_committee(folder, app="counter:Counter")

    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        nodes = {}

        async def start(*ids):
            for id in ids:
                nodes[id] = await supervisor.start_node(config, id, cwd=folder)
            await supervisor.wait_until_serving(config)

        await start(0, 1, 2, 3)
        assert (await run_process(sys.executable, "add.py", "5", cwd=folder)).out == "5\n"
        totals = await asyncio.gather(*(client.submit(1) for _ in range(10_000)))
        await nodes[0].kill()  # The primary.
        totals.append(await client.submit(1))
        await start(0)
        await nodes[3].kill()  # A backup.
        totals.append(await client.submit(1))

        in_flight = [asyncio.create_task(client.submit(1, timeout=120)) for _ in range(20_000)]
        await in_flight[0]
        for node in nodes.values():
            node.send_signal(signal.SIGKILL)
        await asyncio.gather(*(node.kill() for node in nodes.values()))
        await start(0, 1, 2, 3)
        totals += await asyncio.gather(*in_flight)

        assert totals == list(range(6, 30_008))
        assert await client.query(None) == 30_007
