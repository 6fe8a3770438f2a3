import pbftnet
from pbftnet.local.supervisor import COMMAND, Supervisor
from pbftnet_bench.operations import open_drill, replace_everyone
from pbftnet_chain import deploy, open_meta
from tests.daemons.commands import cli, succeed, until


async def test_four_members_become_seven_and_then_four_others_under_load(tally_config, tmp_path):
    async with Supervisor() as supervisor:
        log = tmp_path / "devnet.log"
        await supervisor.start("devnet", [*COMMAND, "devnet", "--port", "0"], log=log)
        await until(lambda: "\n" in log.read_text())
        founding = await deploy(tally_config, rpc=log.read_text().splitlines()[0].split()[-1])
        stale = tmp_path / "stale.toml"
        stale.write_bytes(founding.path.read_bytes())

        async with open_drill(founding) as drill, open_meta(founding) as meta:
            async with drill.under_load(rate=25):
                await replace_everyone(drill)
            assert await drill.audit() > 0
            assert list(drill.client.committee.by_id) == [4, 5, 6, 7]

            async def chain_has_followed():
                return (await meta.view()).committee.members == drill.config.committee.members

            await until(chain_has_followed)
            chain = (await succeed("status", "--json", "--config", founding.path)).json["chain"]
            assert (chain["epoch"], chain["members"]) == (7, [4, 5, 6, 7])

            # A client that slept through it all knows nobody, and finds them on the chain.
            lost = await cli("status", "--config", stale, "--key", "client")
            assert lost.code == 1 and "get a newer file" in lost.out
            found = tmp_path / "found.toml"
            rpc = founding.chain["rpc"]
            await succeed("discover", meta.address, "--rpc", rpc, "--config", found)
            async with pbftnet.connect(found) as client:
                assert await client.query(None) == await drill.client.query(None)
