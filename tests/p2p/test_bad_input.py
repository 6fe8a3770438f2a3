"""A peer that breaks the wire's rules loses its connection or stream, and nothing else happens."""

import pytest

from pbftnet import Key
from pbftnet.p2p import MAX_MESSAGE_BYTES, yamux
from pbftnet.p2p.framing import length_prefix
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.yamux import DATA, PING, SYN, WINDOW_UPDATE
from tests.p2p.peers import Inbox, echo, hosts, until
from tests.p2p.raw_peer import HELLO, NOISE, OPEN, frame, raw_peer


async def assert_still_serves(pair):
    stream = await pair.dial()
    inbox = Inbox(stream)
    stream.send(b"alive")
    assert await inbox.first(1) == [b"alive"]


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\n" * 10,
        b"\xff" * 16,
        HELLO + b"\x11/plaintext/2.0.0\n" * 20,
        NOISE + b"\xff\xff",
        NOISE + b"\x00\x05short",
        NOISE + b"\x00\x20" + bytes(32),
        NOISE + b"\x00\x20" + bytes(range(32)) + b"\x00\x60" + bytes(96),
    ],
    ids=["http", "varint", "plaintext", "huge", "short key", "zero key", "bad tag"],
)
async def test_a_malformed_opening_is_counted_and_dropped(opening):
    async with hosts(echo) as pair, raw_peer(pair) as peer:
        peer.writer.write(opening)
        await peer.rest()
        assert pair.server.counters == {"malformed": 1}
        await assert_still_serves(pair)


async def test_a_stranger_gets_not_one_byte_after_the_handshake():
    async with hosts() as pair, raw_peer(pair, Identity(Key.generate())) as peer:
        peer.write(frame(DATA, SYN, 1, OPEN + b"\x02hi"))
        assert await peer.rest() == b""
        assert (pair.server.counters, pair.accepted) == ({"refused": 1}, [])


async def test_a_members_handshake_payload_cannot_be_replayed_by_a_stranger():
    async with hosts() as pair:
        impostor = Identity(Key.generate())
        impostor.handshake_payload = Identity(pair.client_key).handshake_payload
        async with raw_peer(pair, impostor) as peer:
            assert await peer.rest() == b""
        assert pair.server.counters == {"malformed": 1}


@pytest.mark.parametrize(
    "frames",
    [
        b"\x01" + bytes(11),
        frame(9, 0, 1),
        frame(DATA, SYN, 2),
        frame(DATA, SYN, 1) * 2,
        frame(DATA, SYN, 1, length=yamux.INITIAL_WINDOW_BYTES + 1),
        frame(PING, SYN, 0) * 10_000,
    ],
    ids=["version", "type", "parity", "reopened", "past the window", "ping flood"],
)
async def test_a_bad_frame_ends_the_connection(frames):
    async with hosts(echo) as pair, raw_peer(pair, Identity(pair.client_key)) as peer:
        peer.write(frames)
        await peer.rest()
        assert pair.server.counters["malformed"] == 1
        await assert_still_serves(pair)


async def test_an_oversized_message_ends_its_stream_and_not_the_connection():
    inboxes = []
    async with (
        hosts(lambda stream: inboxes.append(Inbox(stream))) as pair,
        raw_peer(pair, Identity(pair.client_key)) as peer,
    ):
        peer.write(frame(DATA, SYN, 1, OPEN + length_prefix(MAX_MESSAGE_BYTES + 1)))
        await until(lambda: inboxes and inboxes[0].closes)
        peer.write(frame(DATA, SYN, 3, OPEN + b"\x02hi"))
        await until(lambda: len(inboxes) == 2)
        assert await inboxes[1].first(1) == [b"hi"]
        assert pair.server.counters["malformed"] == 1


async def test_streams_per_connection_are_bounded():
    async with hosts() as pair, raw_peer(pair, Identity(pair.client_key)) as peer:
        opens = (frame(DATA, SYN, 2 * i + 1, OPEN) for i in range(2 * yamux.MAX_CHANNELS))
        peer.write(b"".join(opens) + frame(9, 0, 0))
        await peer.rest()
        assert len(pair.accepted) == yamux.MAX_CHANNELS


async def test_a_peer_that_vanishes_mid_message_closes_the_stream_and_delivers_nothing():
    async with hosts() as pair, raw_peer(pair, Identity(pair.client_key)) as peer:
        peer.write(frame(DATA, SYN, 1, OPEN + b"\x09half"))
        await until(lambda: pair.accepted)
        inbox = Inbox(pair.accepted[0])
        peer.writer.transport.abort()
        await until(lambda: inbox.closes)
        assert inbox.messages == []


async def test_a_huge_window_does_not_move_the_backlog_out_of_sight():
    async with hosts() as pair, raw_peer(pair, Identity(pair.client_key)) as peer:
        peer.writer.transport.pause_reading()
        peer.write(frame(WINDOW_UPDATE, SYN, 1, length=2**31) + frame(DATA, 0, 1, OPEN))
        await until(lambda: pair.accepted)
        stream, message, accepted = pair.accepted[0], bytes(1 << 20), 0
        while accepted < 200 and stream.send(message):
            stream.flush()
            accepted += 1
        assert accepted < 100
