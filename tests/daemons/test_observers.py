"""Observers, from their operators' side."""

import pbftnet
from pbftnet.local.supervisor import Supervisor
from tests.daemons.commands import cli, fetch, succeed, until
from tests.daemons.test_members import keygen


async def observers():
    return (await succeed("status", "--json")).json["observers"]


async def test_a_newcomer_catches_up_with_no_vote_and_is_then_promoted(config, members, tmp_path):
    folder = tmp_path / "newcomer"
    async with members(config, 0, 1, 2) as nodes, Supervisor() as supervisor:
        await succeed("kv", "put", "before", "kept")
        await succeed("member", "add", await keygen(folder, 4), "--observer")
        assert (await cli("member", "promote", 4)).is_one_line_error(1, "not connected")
        assert (await cli("member", "promote", 5)).is_one_line_error(2, "no observer 5")

        await succeed("member", "export", folder / "pbftnet.toml")
        own = pbftnet.load_config(folder)
        daemon = await supervisor.start_node(own, 4, log=folder / "log")

        async def has_caught_up():
            return [each["lag"] for each in await observers()] == [0]

        await until(has_caught_up)
        assert await fetch(own, 4, "/health") == (200, "ok\n")
        assert len(nodes[0].committee.members) == 4
        refused = await cli("member", "remove", 0, "--config", folder)
        assert refused.is_one_line_error(2, "no member's key")

        await daemon.kill()
        await succeed("kv", "put", "meanwhile", "too")
        daemon = await supervisor.start_node(own, 4, log=folder / "log")

        async def is_promoted():
            return (await cli("member", "promote", 4)).code == 0

        await until(is_promoted)
        # Node 3 is down, so the quorum of four needs the newcomer's vote.
        await succeed("kv", "put", "after", "all")
        assert await observers() == []
        assert list(pbftnet.load_config(config.path).committee.by_id) == [0, 1, 2, 3, 4]
        assert await daemon.stop() == 0
    shown = await succeed("inspect", own.data_path(4), "--no-requests")
    assert '{"before": "kept", "meanwhile": "too", "after": "all"}' in shown.out


async def test_an_observer_follows_a_change_of_members_until_it_is_replaced(config, members):
    async with members(config, 0, 1, 2, 3) as nodes:
        await succeed("member", "add", await keygen(config.folder, 4), "--observer")
        async with members(config.path, 4) as (observer,):
            await succeed("member", "remove", 3)
            await succeed("kv", "put", "a", "1")
            await until(lambda: observer.app.items == {"a": "1"})
            assert (observer.report().role, observer.committee.epoch) == ("observer", 1)

            card = await keygen(config.folder, 5)
            for _ in range(2):  # The second is an operator who comes after the quorum.
                await succeed("member", "replace", 4, card)
            await until(lambda: not observer.report().connected)
            await succeed("kv", "put", "b", "2")
            async with members(config.path, 5) as (successor,):
                await until(lambda: successor.app.items == nodes[0].app.items != {"a": "1"})
            assert observer.app.items == {"a": "1"}
        await succeed("member", "remove", 5)
        assert await observers() == []
        assert pbftnet.load_config(config.path).observers == ()
