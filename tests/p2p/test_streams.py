import asyncio
import os
import random
import select

from pbftnet.errors import ProtocolError
from pbftnet.p2p import MAX_BUFFERED_BYTES, MAX_MESSAGE_BYTES
from pbftnet.p2p import stream as stream_module
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.stream import WINDOW_BYTES
from pbftnet.p2p.yamux import DATA, SYN
from tests.p2p.peers import Inbox, echo, hosts, on_both_loops, until
from tests.p2p.raw_peer import OPEN, frame, raw_peer

MIB = 1 << 20


@on_both_loops
async def test_messages_of_every_size_arrive_whole_and_in_order():
    sizes = [0, 1, 127, 128, 16383, 16384, *range(65500, 65525), MIB, 0, 5]
    messages = [random.Random(size).randbytes(size) for size in sizes]
    async with hosts(echo) as pair:
        stream = await pair.dial()
        inbox = Inbox(stream)
        assert all(map(stream.send, messages))
        assert await inbox.first(len(messages)) == messages
        assert stream.peer == pair.server_key.public_key


@on_both_loops
async def test_close_sends_the_largest_message_first_and_a_larger_one_is_dropped():
    largest = bytes(range(256)) * (MAX_MESSAGE_BYTES // 256)
    async with hosts() as pair:
        near, far = await pair.both_ends()
        ours, theirs = Inbox(near), Inbox(far)
        assert not near.send(largest + b"!")
        assert near.send(largest)
        near.close()
        assert ours.closes == 0
        assert not near.send(b"late")
        await until(lambda: theirs.closes)
        assert theirs.messages == [largest]
        assert pair.client.counters["dropped"] == 2
    assert (ours.closes, theirs.closes) == (1, 1)


@on_both_loops
async def test_flush_puts_small_messages_on_the_socket_as_one_record_before_the_loop_turns():
    async with hosts() as pair, raw_peer(pair, Identity(pair.client_key)) as peer:
        peer.writer.transport.pause_reading()
        peer.write(frame(DATA, SYN, 1, OPEN))
        await until(lambda: pair.accepted)
        stream = pair.accepted[0]
        stream.flush()
        stream.send(b"one")
        stream.send(b"two")
        stream.flush()
        # Blocking reads, so that the loop cannot help.
        descriptor = peer.writer.get_extra_info("socket").fileno()
        records = []
        while frame(DATA, 0, 1, b"\x03one\x03two") not in records:
            assert select.select([descriptor], [], [], 20)[0]
            records += peer.records.open(os.read(descriptor, 4096))


@on_both_loops
async def test_what_came_before_start_is_delivered_before_the_close():
    async with hosts() as pair:
        near, far = await pair.both_ends()
        near.send(b"one")
        near.send(b"two")
        await pair.client.close()
        inbox = Inbox(far)
        assert inbox.messages == []
        await until(lambda: inbox.closes)
        assert inbox.messages == [b"one", b"two"]


@on_both_loops
async def test_pause_stops_delivery_between_messages_of_one_read():
    async with hosts() as pair:
        near, far = await pair.both_ends()
        received = []
        far.start(lambda message: (received.append(message), far.pause_reading()), lambda: None)
        for message in (b"a", b"b", b"c"):
            near.send(message)
        await until(lambda: received)
        for expected in ([b"a"], [b"a", b"b"], [b"a", b"b", b"c"]):
            await asyncio.sleep(0.01)
            assert received == expected
            far.resume_reading()


@on_both_loops
async def test_a_paused_reader_holds_the_sender_back_and_then_loses_nothing():
    async with hosts() as pair:
        near, far = await pair.both_ends()
        sizes = []
        far.start(lambda message: sizes.append(len(message)), lambda: None)
        far.pause_reading()
        message, accepted = bytes(MIB), 0
        while near.send(message):
            accepted += 1
        assert accepted == MAX_BUFFERED_BYTES // MIB
        waiting = near.buffered - WINDOW_BYTES
        await until(lambda: near.buffered <= waiting)
        await asyncio.sleep(0.05)
        assert (near.buffered, sizes) == (waiting, [])

        replies = Inbox(near)
        far.send(b"the other direction still flows")
        await replies.first(1)

        far.resume_reading()
        await until(lambda: len(sizes) == accepted)
        assert set(sizes) == {MIB}


@on_both_loops
async def test_closing_a_host_closes_even_a_paused_stream_once():
    async with hosts() as pair:
        near, far = await pair.both_ends()
        ours, theirs = Inbox(near), Inbox(far)
        far.pause_reading()
        near.send(b"never read")
        await asyncio.sleep(0.01)
        await pair.server.close()
        assert (theirs.closes, theirs.messages) == (1, [])
        await until(lambda: ours.closes)
        near.close()
        far.close()
    assert (ours.closes, theirs.closes) == (1, 1)


@on_both_loops
async def test_a_message_that_the_handler_rejects_ends_that_stream_only():
    def strict(stream):
        def on_message(message):
            if message == b"bad":
                raise ProtocolError("bad")
            stream.send(message)

        stream.start(on_message, lambda: None)

    async with hosts(strict) as pair:
        bad, good = await pair.dial(), await pair.dial()
        bad_inbox, good_inbox = Inbox(bad), Inbox(good)
        bad.send(b"bad")
        bad.send(b"after")
        await until(lambda: bad_inbox.closes)
        good.send(b"fine")
        assert await good_inbox.first(1) == [b"fine"]
        assert bad_inbox.messages == []
        assert pair.server.counters["malformed"] == 1


async def test_one_key_cannot_tie_up_more_than_its_allowance(monkeypatch):
    monkeypatch.setattr(stream_module, "MAX_HELD_BYTES_PER_KEY", 5 * MIB)
    async with hosts() as pair:
        ends = [await pair.both_ends() for _ in range(3)]
        inboxes = [Inbox(far) for _, far in ends]
        for near, far in ends:
            far.pause_reading()
            near.send(bytes(2 * MIB))
            await until(lambda near=near: not near.buffered)
        await until(lambda: any(inbox.closes for inbox in inboxes))
        for _, far in ends:
            far.resume_reading()
        await until(lambda: sum(len(inbox.messages) for inbox in inboxes) == 2)
        assert pair.server.counters["overloaded"] == 1

        # All of the allowance has come back.
        near, far = await pair.both_ends()
        inbox = Inbox(far)
        near.send(bytes(5 * MIB))
        await inbox.first(1)
