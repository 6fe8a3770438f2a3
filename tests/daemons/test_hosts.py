"""Daemons on ordinary hosts: few descriptors, slow DNS, forked workers and other users."""

import asyncio
import errno
import json
import os
import re
import shutil
import signal
import socket
import stat
from contextlib import AsyncExitStack

import pytest

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.local.supervisor import COMMAND, Supervisor
from pbftnet.p2p import Host, Overloaded, Unreachable
from pbftnet.protocol.wire.messages import CLIENT_PROTOCOL
from pbftnet.storage.disk import FolderDisk
from tests.daemons.commands import cli, fetch, fetch_from, until


async def test_a_daemon_short_of_descriptors_turns_a_crowd_away_and_serves_others(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1, clients=["crowd", "quiet"])
    [member], log = config.committee.members, tmp_path / "log"
    limited = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *COMMAND, "node")
    crowd = Host(pbftnet.Key.load(config.client_key_path("crowd")))
    async with Supervisor() as supervisor, AsyncExitStack() as stack:
        stack.push_async_callback(crowd.close)
        daemon = await supervisor.start_node(config, 0, command=limited, log=log)
        await supervisor.wait_until_serving(config)

        async def join():
            while True:
                try:
                    return await crowd.dial(member.address, member.public_key, CLIENT_PROTOCOL)
                except Overloaded as error:
                    if "at once" not in str(error):
                        return str(error)
                except Unreachable:  # On a loaded machine, a handshake may time out.
                    pass

        outcomes = await asyncio.gather(*(join() for _ in range(300)))
        reasons = [each for each in outcomes if isinstance(each, str)]
        assert 100 < len(reasons) < 200
        assert all("ulimit -n" in reason for reason in reasons)
        for key in (config.node_key_path(0), "quiet"):
            client = await stack.enter_async_context(pbftnet.connect(config, key))
            for _ in range(3):  # Enough for the log to need a new file.
                await client.submit(["put", "a", bytes(3 << 20)])
        await client.submit(["put", "a", 1])
        assert len(list(config.data_path(0).glob("log-*"))) > 1
        assert await fetch(config, 0, "/health") == (200, "ok\n")
        assert await daemon.stop() == 0
    assert "turning clients away" in log.read_text()


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
async def test_a_shortage_is_not_reported_as_damage(tmp_path, monkeypatch, number):
    def run_short(*_):
        raise OSError(number, os.strerror(number))

    config = pbftnet.found_committee(tmp_path, nodes=1)
    with pytest.raises(pbftnet.PbftnetError, match="Nothing is damaged") as caught:
        async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()) as node:
            monkeypatch.setattr(FolderDisk, "sync_names", run_short)
            await node.client.submit(["put", "a", 1])
            await asyncio.Event().wait()
    assert type(caught.value) is pbftnet.PbftnetError
    monkeypatch.undo()
    async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()) as node:
        await node.client.submit(["put", "a", 2])


SLOW_DNS = """
import pathlib, socket, pbftnet
from pbftnet.p2p.addresses import Address

async def resolve(address):
    if not pathlib.Path("resolves").exists():
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return [Address.of_ip("127.0.0.1", address.port)]

Address.resolve = resolve
App = pbftnet.KeyValue
"""


async def test_a_daemon_waits_for_its_name_to_resolve(tmp_path):
    config, log = pbftnet.found_committee(tmp_path, nodes=1), tmp_path / "log"
    (tmp_path / "slow_dns.py").write_text(SLOW_DNS)
    name = config.committee.members[0].address.replace("/ip4/127.0.0.1/", "/dns/app_node_1/")
    metrics = f"127.0.0.1:{free_addresses(1)[0].rpartition('/')[2]}"
    arguments = ("--app", "slow_dns:App", "--listen", name, "--metrics", metrics)
    async with Supervisor() as supervisor:
        await supervisor.start_node(config, 0, *arguments, cwd=tmp_path, log=log)
        await until(lambda: "waits for that name" in log.read_text())
        status, reason = await fetch_from(metrics, "/health")
        assert status == 503 and name in reason
        (tmp_path / "resolves").touch()
        await supervisor.wait_until_serving(config)


FORKING = """
import os, time, pbftnet

class App(pbftnet.KeyValue):
    def execute(self, request, context):
        if not os.path.exists("worker"):
            if (worker := os.fork()) == 0:
                time.sleep(300)
                os._exit(0)
            with open("worker", "w") as file:
                file.write(str(worker))
        return super().execute(request, context)
"""


async def test_a_forked_worker_keeps_no_port_lock_or_connection_of_a_killed_node(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1, app="forking:App")
    (tmp_path / "forking.py").write_text(FORKING)
    port = int(free_addresses(1)[0].rpartition("/")[2])
    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        daemon = await supervisor.start_node(
            config, 0, "--metrics", f"127.0.0.1:{port}", cwd=tmp_path, log=tmp_path / "log"
        )
        await client.submit(["put", "a", 1], timeout=90)
        await daemon.kill()
        await until(lambda: client.unreachable)
        socket.create_server(("127.0.0.1", port)).close()
        async with pbftnet.serve(config, id=0, app=pbftnet.KeyValue()):
            assert await client.query(["get", "a"]) == 1
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGTERM)


async def test_prometheus_finds_every_node_of_a_host_as_another_user(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=2)
    async with Supervisor() as supervisor:
        for id in (0, 1):
            await supervisor.start_node(config, id, log=tmp_path / "log")
        await supervisor.wait_until_serving(config)
        files = sorted((tmp_path / "metrics").glob("*.json"))
        for path in (tmp_path / "metrics", *files):
            assert path.stat().st_mode & stat.S_IROTH
        for id, path in zip("01", files, strict=True):
            [group] = json.loads(path.read_text())
            assert group["labels"]["node"] == id
            assert (await fetch_from(group["targets"][0], "/metrics"))[0] == 200


async def test_with_every_data_folder_gone_the_nodes_say_so_and_keep_still(config, members, caplog):
    shutil.rmtree(config.folder / "data")
    async with members(config, 0, 1, 2, 3) as nodes, pbftnet.connect(config) as client:
        with pytest.raises(pbftnet.OutcomeUnknown):
            await client.submit(["put", "a", 1], timeout=2 * config.timeout)
        assert all(node.report().view < 10 for node in nodes)
        status = await cli("status")
        assert status.code == 1 and "0 of the members that answer can vote" in status.out
        assert "init NEW --from" in status.out
        await until(lambda: "lost its promises" in caplog.text)


SLOW_CLOCK = """
import time, pbftnet

now = time.time
time.time = lambda: now() - 30
App = pbftnet.KeyValue
"""


async def test_a_slow_clock_fails_the_health_check_and_strict_status(config, members):
    (config.folder / "slow_clock.py").write_text(SLOW_CLOCK)
    async with Supervisor() as supervisor, members(config, 0, 1, 2):
        await supervisor.start_node(config, 3, "--app", "slow_clock:App", log=config.folder / "log")

        async def is_reported():
            status = await cli("status", "--strict")
            return status.code == 5 and re.search(r"Node 3: its clock is \d+ s behind", status.out)

        await until(is_reported)
        code, reason = await fetch(config, 3, "/health")
        assert code == 503 and "its clock is" in reason
