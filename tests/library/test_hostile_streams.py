"""What a key can do to a node with its streams: come as a stranger, or open many."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

import pbftnet
from pbftnet.keys import signer_of
from pbftnet.node import shares, strangers
from pbftnet.node.preflight import load_node_key
from pbftnet.p2p import Host
from pbftnet.p2p.redial import Links
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary
from pbftnet.protocol.wire.committee import Member
from pbftnet.protocol.wire.encoding import encode
from tests.library.apps import Counter, until


def proof_of_handover(config, successor):
    state = m.CheckpointState(bytes(32), 0, b"", successor)
    notaries = (Notary(config.committee, signer_of(load_node_key(config, id))) for id in (1, 2, 3))
    votes = (notary.sign(m.Checkpoint, 0, 1, state.digest, state) for notary in notaries)
    signatures = tuple((vote.signer, vote.signature) for vote in votes)
    return m.StableCheckpoint(
        Certificate(Kind.CHECKPOINT, 0, 0, 1, state.digest, signatures), state
    )


async def test_a_stranger_that_proves_itself_a_member_is_then_spoken_to(monkeypatch):
    monkeypatch.setattr(strangers, "_ALONE_TIMEOUTS", 0)
    async with pbftnet.LocalCluster(Counter) as cluster, AsyncExitStack() as stack:
        for id in (1, 2, 3):
            await cluster.stop(id)
        key, sleeper, heard = pbftnet.Key.generate(), cluster.config.committee.by_id[0], []
        newcomer = Member(4, key.public_key, "/ip4/127.0.0.1/tcp/1")
        proof = proof_of_handover(cluster.config, (sleeper, newcomer))

        def show_proof(_, stream, on_closed):
            stream.start(heard.append, on_closed)
            stream.send(encode(proof))

        stack.push_async_callback((host := Host(key)).close)
        stack.push_async_callback((links := Links(host, m.REPLICA_PROTOCOL, show_proof, 0.1)).close)
        links.keep([sleeper])
        await until(lambda: heard)
        assert isinstance(m.decode_peer_message(heard[0]), m.Hello)
        assert list(cluster.nodes[0].committee.by_id) == [0, 4]


async def test_a_backup_is_charged_for_megabytes_unless_it_forwards_them(monkeypatch):
    charged, body = [], bytes(2 << 20)
    monkeypatch.setattr(
        shares.Shares, "for_unasked", staticmethod(lambda _: charged.append(1) or 0)
    )
    bundle = Bundle(bytes(32), bytes(16), 0, 1, 0, 0, Mode.QUERY, {}, None, body)
    async with pbftnet.LocalCluster(Counter) as cluster:
        await cluster.client.submit(1)
        await until(lambda: 0 in cluster.nodes[1]._streams.peers)
        to_primary, real = cluster.nodes[1]._streams.peers[0], m.decode_peer_message
        sizes = []
        monkeypatch.setattr(m, "decode_peer_message", lambda d: sizes.append(len(d)) or real(d))
        to_primary.send(encode(m.Forward(bundle)))
        to_primary.send(body)
        await until(lambda: len(body) in sizes)
        assert len(charged) == 1


@pytest.fixture
async def lone():
    async with (
        pbftnet.LocalCluster(Counter, nodes=1, clients=["good", "bad"]) as cluster,
        AsyncExitStack() as stack,
    ):
        committee = cluster.config.committee
        host = Host(pbftnet.Key.load(cluster.config.client_key_path("bad")))
        stack.push_async_callback(host.close)

        async def open_session(*messages):
            member, heard = committee.members[0], []
            stream = await host.dial(member.address, member.public_key, m.CLIENT_PROTOCOL)
            stream.start(lambda data: heard.append(m.decode_to_client(data)), lambda: None)
            for message in (m.Open(committee.id, 0, os.urandom(16), bytes(32)), *messages):
                stream.send(message if isinstance(message, bytes) else encode(message))
            return heard

        cluster.open_session = open_session
        yield cluster


def charge(monkeypatch, seconds_for):
    """Let each message of a key seem to have taken so long."""
    real = shares.Shares.charge_client

    def charge_client(self, stream, started, owed_bytes):
        real(self, stream, started - seconds_for(stream.peer), owed_bytes)

    monkeypatch.setattr(shares.Shares, "charge_client", charge_client)


@pytest.mark.parametrize("is_malformed", [False, True])
async def test_a_key_that_is_paused_gains_nothing_by_another_stream(
    lone, monkeypatch, is_malformed
):
    await lone.clients["bad"].close()
    await lone.clients["good"].query(None)
    await until(lambda: lone.nodes[0].report().gauges["connected_sessions"] == 1)
    bad, costs = lone.config.clients["bad"], [1000, 0]
    charge(monkeypatch, lambda key: costs.pop() if key == bad and costs else 0)
    await lone.open_session(b"\xc1" if is_malformed else m.AskReport())
    await until(lambda: not costs)
    heard = await lone.open_session()
    for number in range(1, 21):
        assert await lone.clients["good"].submit(1) == number
    assert heard == []


async def test_every_stream_of_a_key_that_is_often_paused_is_heard_in_order(lone, monkeypatch):
    charge(monkeypatch, lambda key: 0.005)
    watches = [m.Watch(id, None, 1) for id in range(3)]
    sessions = await asyncio.gather(*(lone.open_session(*watches) for _ in range(20)))
    await until(lambda: all(len(heard) == 4 for heard in sessions))
    assert [[each.id for each in heard[1:]] for heard in sessions] == [[0, 1, 2]] * 20
