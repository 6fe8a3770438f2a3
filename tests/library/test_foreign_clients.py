"""Clients that are not pbftnet's own: a stock libp2p host, and ones that send rubbish."""

import asyncio
import os

import msgpack
import pytest
from blake3 import blake3
from msgspec.structs import replace

import pbftnet
from pbftnet.keys import signer_of
from pbftnet.p2p import Host
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode
from pbftnet.protocol.wire.encoding import encode
from tests.library.apps import Counter, until
from tests.p2p.stock_host import stock_host

SESSION = b"0123456789abcdef"


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(Counter) as cluster:
        cluster.key = pbftnet.Key.load(cluster.config.client_key_path("client"))
        yield cluster


async def test_a_stock_host_that_follows_the_format_document_gets_a_request_executed(cluster):
    committee, key = cluster.config.committee, cluster.key
    header = [key.public_key, SESSION, 0, 1, 0, 0, 0, {}, None]
    body = msgpack.packb([5])
    digest = blake3(msgpack.packb(header) + body).digest()
    signature = key.sign(b"pbftnet/bundle/1" + committee.id + digest)
    replies = []
    async with stock_host(key) as host:
        for member in committee.members[1:3]:
            await host.connect(member.address, member.public_key)
            assert "/pbftnet/client/2.0.0" in (await host.identify())["protocols"]
            await host.ping()
            await host.open("/pbftnet/client/2.0.0")
            await host.send(msgpack.packb([21, committee.id, 0, SESSION, os.urandom(32)]))
            await host.send(msgpack.packb([20, *header, body, signature, b""]))
            while (message := msgpack.unpackb(await host.receive()))[0] != 23:
                pass
            replies.append(message)
    assert replies == [[23, 0, [1, msgpack.packb([5]), {}], False]] * 2
    assert await cluster.client.query(None) == 5


class RawClient:
    def __init__(self, cluster, key=None):
        self.committee, self.key = cluster.config.committee, key or cluster.key
        self.host, self.received, self.closed = Host(self.key), [], asyncio.Event()

    async def open(self, id, protocol=m.CLIENT_PROTOCOL):
        member = self.committee.by_id[id]
        self.stream = await self.host.dial(member.address, member.public_key, protocol)
        self.stream.start(self.received.append, self.closed.set)
        self.stream.send(encode(m.Open(self.committee.id, 0, SESSION, os.urandom(32))))

    def bundle(self, body, first=0, count=1):
        bundle = Bundle(
            self.key.public_key, SESSION, first, count, 0, 0, Mode.EXECUTE, {}, None, body
        )
        return bundle.signed(self.committee.id, signer_of(self.key))


@pytest.mark.parametrize("rubbish", [b"\xc1", b"\x91" * 100_000, b"\x92\x14\xdd\xff\xff\xff\xff"])
async def test_a_malformed_message_closes_that_stream_alone_and_is_counted(cluster, rubbish):
    raw = RawClient(cluster)
    await raw.open(0)
    raw.stream.send(rubbish)
    await until(raw.closed.is_set)
    assert (await cluster.client.status(60))[0].counters["malformed"] == 1
    assert await cluster.client.submit(1) == 1
    await raw.host.close()


async def test_a_forged_bundle_closes_its_stream_and_never_runs(cluster):
    raw = RawClient(cluster)
    await raw.open(0)
    raw.stream.send(encode(replace(raw.bundle(b"\x91\x05"), body=b"\x91\x07")))
    await until(raw.closed.is_set)
    assert await cluster.client.submit(1) == 1
    await raw.host.close()


@pytest.mark.parametrize(
    "body", [b"", b"\x92\x01\x02", b"\x91" * 5000, b"\x91\xdd\x7f\xff\xff\xff"]
)
async def test_a_signed_bundle_that_holds_no_values_is_refused_by_all_alike(cluster, body):
    raw = RawClient(cluster)
    await raw.open(1)  # A backup, since the primary leaves the replying to them.
    raw.stream.send(encode(raw.bundle(body)))
    await until(lambda: len(raw.received) > 1)
    assert m.decode_to_client(raw.received[1]).results.failures[0].cause is m.Cause.REFUSED
    assert await cluster.client.submit(1) == 1
    await raw.host.close()


async def test_a_client_s_key_cannot_speak_as_a_replica(cluster):
    raw = RawClient(cluster)
    await raw.open(0, m.REPLICA_PROTOCOL)
    await until(raw.closed.is_set)
    assert raw.received == []
    await raw.host.close()


async def test_a_flood_from_one_client_is_paused_and_bounded_while_others_are_served(cluster):
    raw = RawClient(cluster, pbftnet.Key.load(cluster.config.node_key_path(3)))
    await raw.open(0)
    out_of_turn = [encode(raw.bundle(b"\x91\x01", first)) for first in range(1, 501)]
    for message in out_of_turn * 400:
        raw.stream.send(message)
    for total in range(1, 11):
        assert await cluster.client.submit(1) == total
    node = cluster.nodes[0]
    assert node.report().counters["client_pauses"] > 0
    assert node.report().gauges["waiting_bundles"] <= 65
    await raw.host.close()
