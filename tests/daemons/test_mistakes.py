"""Each gets one line that names the cause and the way out, and an exit code."""

import asyncio
import shutil
import socket
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import pbftnet
from pbftnet.config.file import write_config
from pbftnet.p2p import DialError, Host, Stream
from pbftnet.protocol.wire.messages import FORMER_REPLICA_PROTOCOL
from pbftnet_bench.harness.workloads import TALLY
from tests.daemons.commands import cli, run_daemon, until


def last_line(result):
    """A daemon that got as far as listening has logged that before."""
    assert "Traceback" not in result.err
    return result._replace(err=result.err.splitlines(keepends=True)[-1])


async def test_a_daemon_that_cannot_start_says_why(tmp_path, members):
    config = pbftnet.found_committee(tmp_path / "ours", nodes=6)
    other = pbftnet.found_committee(tmp_path / "theirs", nodes=2)
    shutil.rmtree(config.data_path(1))
    shutil.copytree(other.data_path(1), config.data_path(1))
    shutil.copy(other.node_key_path(0), config.node_key_path(2))
    config.node_key_path(3).write_text("not a key")
    port = int(config.committee.by_id[4].address.rpartition("/")[2])
    expected = {
        ("--id", 0): (3, "data/0 is in use", "running already"),
        ("--id", 1): (3, "another node or committee"),
        ("--id", 2): (2, "node-2.key is not the key"),
        ("--id", 3): (2, "node-3.key is not an unencrypted"),
        ("--id", 4): (2, f"port {port} is in use"),
        ("--id", 9): (2, "no member 9", "0, 1, 2, 3, 4, 5"),
        ("--id", 5, "--metrics", f"127.0.0.1:{port}"): (2, "--metrics"),
    }
    with socket.create_server(("127.0.0.1", port)):
        async with members(config, 0):
            results = await asyncio.gather(*(run_daemon(config.folder, *a) for a in expected))
    for result, error in zip(results, expected.values(), strict=True):
        assert result.is_one_line_error(*error)
    assert (config.data_path(1) / "mark.json").read_text() == (
        other.data_path(1) / "mark.json"
    ).read_text()


async def test_a_daemon_that_differs_from_the_rest_stops_and_can_be_put_right(config, members):
    wrong = replace(config, path=config.folder / "wrong.toml", clients={})
    write_config(wrong)
    async with members(config, 0, 1, 2) as nodes:
        await nodes[0].client.submit(["put", "a", 1])
        result = await run_daemon(config.folder, "--id", 3, "--config", "wrong.toml")
        assert last_line(result).is_one_line_error(2, "different committee files")
        result = await run_daemon(config.folder, "--id", 3, "--app", TALLY)
        assert last_line(result).is_one_line_error(2, "Tally", "KeyValue", "same --app")
        assert "same --app" in (await cli("status")).out

        async with members(config, 3) as (mended,):
            await until(lambda: mended.app.items == {"a": 1})


async def test_nodes_of_two_wire_versions_refuse_each_other_and_say_why(config, members, caplog):
    async with AsyncExitStack() as stack:
        former = {}
        for id in (0, 3):  # Node 1 dials the first, and is dialled by the second.
            key = pbftnet.Key.load(config.node_key_path(id))
            handlers = {FORMER_REPLICA_PROTOCOL: Stream.close}
            former[id] = Host(key, allow=lambda _: True, handlers=handlers)
            stack.push_async_callback(former[id].close)
            await former[id].listen(config.nodes[id].address)
        (node,) = await stack.enter_async_context(members(config, 1))
        own = config.nodes[1]
        with suppress(DialError):
            await former[3].dial(own.address, own.public_key, FORMER_REPLICA_PROTOCOL)
        await until(lambda: len(node.report().problems) == 2)
        status = await cli("status", "--key", "client", "--timeout", 30)
    assert status.out.count("another version of the wire") == 2
    assert status.out.count("runs another release") == 2
    assert caplog.text.count("Run one release on every node") == 2


async def test_without_a_quorum_every_command_says_so(config, members):
    async with members(config, 0, 1):
        put = await cli("kv", "put", "a", "b", "--timeout", 2)
        assert put.is_one_line_error(1, "no quorum", "of 4 members", "pbftnet status")
        assert (await cli("member", "remove", 3)).is_one_line_error(1, "no quorum")
        status = await cli("status")
        assert status.code == 1
        assert "There is no quorum: 2 of 4 members answer, and 3 are needed." in status.out
        assert "Connection refused" in status.out


async def test_a_misspelt_setting_gets_the_nearest_valid_one(config):
    config.path.write_text(config.path.read_text().replace("timeout =", "timout ="))
    assert (await cli("up")).is_one_line_error(2, "timout", "Did you mean timeout?")
    assert (await cli("status", "--config", "nowhere")).is_one_line_error(2, "pbftnet init")


async def test_up_starts_nothing_for_a_wrong_application_or_a_running_node(config, members):
    for app, words in {
        "json:loads": "Subclass pbftnet.Application",
        "pbftnet:Application": "lacks execute and restore and snapshot",
        "nowhere:App": "cannot import nowhere",
    }.items():
        assert (await cli("up", "--app", app)).is_one_line_error(2, words)
    async with members(config, 2):
        assert (await cli("up")).is_one_line_error(3, "data/2 is in use")
