import pbftnet
from pbftnet_bench.harness.workloads import TALLY
from pbftnet_bench.operations import open_drill, upgrade


async def test_daemons_change_version_under_load_and_one_that_was_down_catches_up(tmp_path):
    async with open_drill(pbftnet.found_committee(tmp_path, app=TALLY)) as drill:
        async with drill.under_load(rate=200):
            await upgrade(drill)
        assert await drill.audit() > 0
        assert [report.version for report in (await drill.client.status()).values()] == [2] * 4
