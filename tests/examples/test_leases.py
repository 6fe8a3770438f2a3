"""The tutorial's leases, on daemons that nobody calls. With `-s`, it prints how late they end."""

import asyncio
import time

import pbftnet
from pbftnet_bench.operations import open_drill
from tests.examples.pages import save_tutorial_programs


async def test_a_lease_ends_on_an_idle_committee_even_if_the_primary_dies(tmp_path, monkeypatch):
    save_tutorial_programs(tmp_path)
    monkeypatch.chdir(tmp_path)
    config = pbftnet.found_committee(tmp_path, clients=["holder", "watcher"], app="locks:Locks")
    async with (
        open_drill(config) as drill,
        pbftnet.connect(config, "watcher") as watcher,
        watcher.watch() as notices,
    ):
        for lock in ("idle", "primary killed"):
            primary = (await drill.settle()).reports[0].primary
            await drill.client.submit({"lock": lock, "seconds": 1})
            # On a loaded machine it may have ended already.
            _, expiry = await drill.client.query(lock) or (None, time.time())
            if lock == "primary killed":
                await asyncio.sleep(expiry - time.time() - 0.05)
                await drill.nodes[primary].kill()
            [notice] = await notices.take(60)
            late_s = time.time() - expiry
            print(f"{lock}: the watcher heard {1000 * late_s:.0f} ms after the lease's end")
            assert (notice.value, late_s >= 0) == ({"expired": lock}, True)
            assert await watcher.query(lock) is None
