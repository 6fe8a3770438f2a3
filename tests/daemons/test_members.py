"""Separate operators, each in a folder of their own, through the commands."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.admin.cards import read_card
from tests.daemons.commands import cli, succeed, until
from tests.p2p.test_host import has_ipv6


def free_port():
    return free_addresses(1)[0].rpartition("/")[2]


async def keygen(folder, id, host="/ip4/127.0.0.1", port=None):
    address = f"{host}/tcp/{port or free_port()}"
    await succeed("keygen", "--folder", folder, "--id", id, "--address", address)
    return folder / f"node-{id}.card.toml"


async def client_card(folder, name):
    await succeed("keygen", "--folder", folder, "--client", name)
    return folder / f"{name}.card.toml"


async def found(root, hosts=("/ip4/127.0.0.1",) * 4):
    folders = [root / f"opérateur {id}" for id in range(4)]
    cards = [await keygen(folders[id], id, hosts[id]) for id in range(4)]
    cards.append(await client_card(root / "alice", "alice"))
    for turn, folder in enumerate([*folders, root / "alice"]):
        await succeed("assemble", *cards[turn:], *cards[:turn], "--config", folder / "pbftnet.toml")
    return folders, root / "alice"


async def start(stack, config, id):
    return await stack.enter_async_context(pbftnet.serve(config, id=id, app=pbftnet.KeyValue()))


async def approve(folders, *change):
    runs = [await succeed("member", *change, "--json", "--config", each) for each in folders]
    return [run.json["done"] for run in runs]


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
async def test_operators_found_a_committee_over_dns_ipv6_and_a_forwarded_port(tmp_path):
    hosts = ("/dns/localhost", "/ip6/::1", "/ip4/127.0.0.1", "/dns4/localhost")
    folders, alice = await found(tmp_path, hosts)
    assert len({(each / "pbftnet.toml").read_text() for each in (*folders, alice)}) == 1
    assert [path.name for path in (folders[1] / "keys").iterdir()] == ["node-1.key"]
    assert (folders[1] / "keys/node-1.key").stat().st_mode & 0o777 == 0o600

    inner, config = free_port(), pbftnet.load_config(folders[2])
    outer = config.committee.by_id[2].address.rpartition("/")[2]

    async def pipe(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        node_reader, node_writer = await asyncio.open_connection("127.0.0.1", inner)
        pipes = pipe(reader, node_writer), pipe(node_reader, writer)
        await asyncio.gather(*pipes, return_exceptions=True)

    async with AsyncExitStack() as stack:
        await start(stack, replace(config, listen={2: f"/ip4/127.0.0.1/tcp/{inner}"}), 2)
        stack.callback((await asyncio.start_server(forward, "127.0.0.1", outer)).close)
        nodes = [await start(stack, folders[id], id) for id in (0, 1, 3)]
        await succeed("kv", "put", "clé", "[red]é", "--config", alice)
        assert (await succeed("kv", "get", "clé", "--config", alice)).out == "[red]é\n"
        await succeed("kv", "delete", "clé", "--config", alice)
        assert (await cli("kv", "get", "clé", "--config", alice)).is_one_line_error(1, "clé")
        await until(lambda: all(len(node.report().connected) == 3 for node in nodes))
        await succeed("status", "--strict", "--config", alice)


async def test_a_quorum_of_operators_replaces_a_member_and_its_key_counts_for_nothing(tmp_path):
    folders, alice = await found(tmp_path)
    file = folders[2] / "pbftnet.toml"
    file.write_bytes(b"\xef\xbb\xbf# Ours.\r\n" + file.read_bytes().replace(b"\n", b"\r\n"))
    async with AsyncExitStack() as stack:
        for id, folder in enumerate(folders):
            await start(stack, folder, id)
        await succeed("kv", "put", "before", "kept", "--config", alice)

        card = await keygen(newcomer := tmp_path / "newcomer", 4)
        order = [folders[id] for id in (0, 0, 1, 2, 3)]
        assert await approve(order, "replace", 0, card) == [False, False, False, True, True]
        assert file.read_text().startswith("# Ours.")
        assert list(pbftnet.load_config(file).committee.by_id) == [1, 2, 3, 4]
        assert "member update" in (await cli("status", "--config", folders[1])).out
        await succeed("member", "update", "--config", folders[1])
        assert pbftnet.load_config(folders[1]).committee == pbftnet.load_config(file).committee

        await succeed("member", "export", newcomer / "pbftnet.toml", "--config", folders[1])
        node = await start(stack, newcomer, 4)
        await until(lambda: node.app.items == {"before": "kept"})
        await succeed("kv", "put", "after", "too", "--config", alice)
        await until(lambda: node.app.items.get("after") == "too")

        removed = ("--key", folders[0] / "keys/node-0.key", "--config", newcomer)
        assert (await cli("kv", "put", "a", "b", *removed)).is_one_line_error(1, "not admit")


async def test_an_operator_may_give_the_last_approval_of_its_own_removal(tmp_path):
    folders, alice = await found(tmp_path)
    async with AsyncExitStack() as stack:
        nodes = [await start(stack, folder, id) for id, folder in enumerate(folders)]
        assert await approve([folders[id] for id in (2, 1, 0)], "remove", 0) == [False, False, True]
        await until(lambda: nodes[0].report().role == "retired")
        listed = (await succeed("member", "list", "--json", "--config", alice)).json
        assert [member["id"] for member in listed["members"]] == [1, 2, 3]


async def test_client_keys_change_and_a_founder_may_still_start_late(config, members):
    async with members(config, 0, 1, 2):
        founding = config.path.read_text()
        await succeed("member", "add", await client_card(config.folder, "alice"))
        await succeed("kv", "put", "a", "1", "--key", "alice")

        rotated = await client_card(elsewhere := config.folder / "elsewhere", "alice")
        await succeed("member", "replace", "alice", rotated)
        await succeed("member", "remove", "client")
        await succeed("member", "export", elsewhere / "pbftnet.toml")
        assert (await succeed("kv", "get", "a", "--config", elsewhere)).out == "1\n"
        for key in ("alice", "client"):
            assert (await cli("kv", "get", "a", "--key", key)).is_one_line_error(1, "not admit")
        listed = (await succeed("member", "list", "--json")).json
        assert listed["clients"] == {"alice": read_card(rotated).public_key.hex()}

        assert config.path.read_text() == founding
        async with members(config.path, 3) as (late,):
            await until(lambda: late.app.items == {"a": "1"})


async def test_a_change_that_would_cost_the_quorum_is_refused(tmp_path, members):
    config = pbftnet.found_committee(tmp_path, nodes=6)
    async with members(config, 0, 1, 2, 3) as nodes:
        await until(lambda: len(nodes[0].report().connected) == 3)
        refused = await cli("member", "remove", 0, "--config", tmp_path)
        assert refused.is_one_line_error(1, "no quorum", "node 4")
        unknown = await cli("member", "remove", 9, "--config", tmp_path)
        assert unknown.is_one_line_error(1, "no member 9")
        assert await approve([tmp_path], "remove", 5) == [True]


async def test_keys_are_never_overwritten_and_a_mistake_leaves_nothing(config):
    before = {path: path.read_bytes() for path in config.folder.rglob("*") if path.is_file()}
    for words, command in {
        "never overwritten": ("init",),
        "node-0.key exists": ("keygen", "--id", 0, "--address", "/ip4/127.0.0.1/tcp/1"),
        "client.key exists": ("keygen", "--client", "client"),
        "cannot name a client": ("keygen", "--client", "../escape"),
        "not an address": ("keygen", "--id", 7, "--address", "example.org:7400"),
        "others cannot dial": ("init", "new", "--host", "0.0.0.0"),
        "65535": ("init", "new", "--base-port", 65535),
        "appears twice": ("init", "new", "--clients", "a,A"),
        "--id and --address": ("keygen",),
        "is not a setting": ("assemble", "pbftnet.toml", "--config", "other.toml"),
    }.items():
        assert (await cli(*command)).is_one_line_error(2, words)
    assert {p: p.read_bytes() for p in config.folder.rglob("*") if p.is_file()} == before


async def test_init_keeps_to_loopback_and_cards_with_one_id_are_refused(tmp_path):
    await succeed("init", tmp_path / "a", "--nodes", 2)
    addresses = [m.address for m in pbftnet.load_config(tmp_path / "a").committee.members]
    assert addresses == ["/ip4/127.0.0.1/tcp/7400", "/ip4/127.0.0.1/tcp/7401"]

    cards = [await keygen(tmp_path / name, 0) for name in "bc"]
    twice = await cli("assemble", *cards, "--config", tmp_path / "new.toml")
    assert twice.is_one_line_error(2, "id 0 appears twice")
    saved = shutil.copy(cards[0], tmp_path / "saved by Notepad.toml")
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    assert read_card(saved) == read_card(cards[0])
