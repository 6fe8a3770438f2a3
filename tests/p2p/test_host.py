import asyncio
import socket
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest

from pbftnet import Key
from pbftnet.p2p import Host, NotAllowed, Overloaded, Unreachable, Unsupported, WrongPeer
from pbftnet.p2p import connection as connection_module
from pbftnet.p2p import dialer as dialer_module
from pbftnet.p2p import listener as listener_module
from pbftnet.p2p.addresses import Address, parse_address
from tests.p2p.peers import PROTOCOL, Inbox, echo, hosts, on_both_loops, until


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


async def assert_echoes(stream):
    inbox = Inbox(stream)
    stream.send(b"hello")
    assert await inbox.first(1) == [b"hello"]


def test_a_client_imports_nothing_that_only_a_node_needs():
    check = "import sys, pbftnet; pbftnet.connect; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@on_both_loops
async def test_each_way_to_fail_a_dial_has_its_own_error():
    async with hosts(echo) as pair:
        key = pair.server_key.public_key
        with pytest.raises(WrongPeer, match=key.hex()):
            await pair.client.dial(pair.address, Key.generate().public_key, PROTOCOL)
        with pytest.raises(Unsupported):
            await pair.client.dial(pair.address, key, "/other/1.0.0")
        with pytest.raises(NotAllowed):
            await Host(Key.generate()).dial(pair.address, key, PROTOCOL)
        assert pair.server.counters["refused"] == 1
        with socket.socket() as not_listening:
            not_listening.bind(("127.0.0.1", 0))
            address = f"/ip4/127.0.0.1/tcp/{not_listening.getsockname()[1]}"
            with pytest.raises(Unreachable, match="refused"):
                await pair.client.dial(address, key, PROTOCOL)


async def test_dialling_a_silent_port_ends(monkeypatch):
    monkeypatch.setattr(connection_module, "HANDSHAKE_TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unreachable):
        address = f"/ip4/127.0.0.1/tcp/{silent.getsockname()[1]}"
        await Host(Key.generate()).dial(address, bytes(32), PROTOCOL)


@on_both_loops
async def test_a_cancelled_dial_leaves_no_connection():
    accepted = asyncio.Queue()
    async with await asyncio.start_server(lambda *e: accepted.put_nowait(e), "127.0.0.1") as server:
        address = f"/ip4/127.0.0.1/tcp/{server.sockets[0].getsockname()[1]}"
        dial = asyncio.create_task(Host(Key.generate()).dial(address, bytes(32), PROTOCOL))
        reader, writer = await accepted.get()
        await reader.readuntil(b"/noise\n")
        dial.cancel()
        assert await reader.read() == b""
        writer.close()


@pytest.mark.parametrize(
    "listen",
    [
        "/dns4/localhost/tcp/0",
        pytest.param("/ip6/::1/tcp/0", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")),
    ],
)
async def test_names_and_ipv6_work(listen):
    async with hosts(echo, listen) as pair:
        await assert_echoes(await pair.dial())


async def test_a_host_can_dial_itself():
    async with hosts(echo) as pair:
        key = pair.server_key.public_key
        pair.allowed.add(key)
        await assert_echoes(await pair.server.dial(pair.address, key, PROTOCOL))


@on_both_loops
async def test_a_port_is_never_shared_but_can_be_taken_again_at_once():
    async with hosts(echo) as pair:
        await assert_echoes(await pair.dial())
        with pytest.raises(OSError, match="in use"):
            await pair.client.listen(pair.address)
        await pair.server.close()
        assert await pair.client.listen(pair.address) == pair.address


@on_both_loops
async def test_a_removed_key_is_disconnected_and_heard_no_more():
    async with hosts() as pair:
        near, far = await pair.both_ends()
        ours, theirs = Inbox(near), Inbox(far)
        pair.server.disconnect_disallowed()
        near.send(b"allowed")
        await theirs.first(1)
        pair.allowed.clear()
        pair.server.disconnect_disallowed()
        near.send(b"removed")
        await until(lambda: ours.closes and theirs.closes)
        assert theirs.messages == [b"allowed"]


async def test_two_hundred_clients_dial_at_once():
    async with hosts(echo) as pair:
        streams = await asyncio.gather(*(pair.dial() for _ in range(200)))
        await asyncio.gather(*map(assert_echoes, streams))
        assert pair.server.counters == {"accepted": 200}


@on_both_loops
async def test_a_key_with_too_many_connections_is_told_so():
    async with hosts(echo) as pair:
        with patch.object(listener_module, "MAX_CONNECTIONS_PER_KEY", 2):
            first, _ = await pair.dial(), await pair.dial()
            with pytest.raises(Overloaded, match="one key has too many connections"):
                await pair.dial()
            assert pair.server.counters == {"accepted": 2, "overloaded": 1}
            first.close()
            for _ in range(1000):
                with suppress(Overloaded):
                    return await assert_echoes(await pair.dial())
                await asyncio.sleep(0.01)
        pytest.fail("the closed connection's place never came free")


@pytest.mark.parametrize("first", ["silent", "absent"])
async def test_a_dial_gets_past_a_name_s_first_address(first, monkeypatch):
    monkeypatch.setattr(dialer_module, "HANDSHAKE_TIMEOUT_S", 1000)
    monkeypatch.setattr(connection_module, "HANDSHAKE_TIMEOUT_S", 1000)
    async with hosts(echo) as pair:
        with socket.socket() as other:
            other.bind(("127.0.0.1", 0))
            if first == "silent":
                other.listen()

            async def resolve(_):
                return [Address.of_ip(*other.getsockname()), parse_address(pair.address)]

            monkeypatch.setattr(Address, "resolve", resolve)
            key = pair.server_key.public_key
            await assert_echoes(await pair.client.dial("/dns/a/tcp/1", key, PROTOCOL))


async def test_a_name_is_listened_on_wherever_it_is_this_host_s_own(monkeypatch):
    resolve = Address.resolve

    async def with_another_host(address):
        foreign = [Address.of_ip("192.0.2.1", 0)] if address.port == 0 else []
        return foreign + await resolve(address)

    monkeypatch.setattr(Address, "resolve", with_another_host)
    async with hosts(echo, "/dns/localhost/tcp/0") as pair:
        await assert_echoes(await pair.dial())


@pytest.mark.parametrize(
    "name", ["app_node_1", "node-0.pbft.default.svc.cluster.local.", "3f4a9c", "my--pod"]
)
def test_containers_names_are_addresses(name):
    assert parse_address(f"/dns/{name.upper()}/tcp/7400") == ("dns", name, 7400)


async def test_stalled_handshakes_make_way_for_a_member(monkeypatch):
    monkeypatch.setattr(listener_module, "MAX_HANDSHAKES", 4)
    async with hosts(echo) as pair:
        stalled = [await asyncio.open_connection("127.0.0.1", pair.port) for _ in range(10)]
        await assert_echoes(await pair.dial())
        assert pair.server.counters["evicted"] == 7
        await stalled[0][0].read()
        assert not stalled[-1][0].at_eof()
        for _, writer in stalled:
            writer.close()


async def test_an_evicted_dialer_is_not_told_that_its_key_is_refused(monkeypatch):
    monkeypatch.setattr(listener_module, "MAX_HANDSHAKES", 0)
    async with hosts(echo) as pair:
        with pytest.raises(Overloaded, match="too many others are connecting"):
            await pair.dial()


async def test_a_stalled_handshake_is_dropped_at_its_deadline(monkeypatch):
    monkeypatch.setattr(connection_module, "HANDSHAKE_TIMEOUT_S", 0.05)
    async with hosts(echo) as pair:
        reader, writer = await asyncio.open_connection("127.0.0.1", pair.port)
        assert await reader.read() == b"\x13/multistream/1.0.0\n"
        assert pair.server.counters["handshake_timeouts"] == 1
        writer.close()
