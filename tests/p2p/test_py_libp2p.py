import random

import pytest

from pbftnet import Key
from pbftnet.p2p.framing import length_prefix
from tests.p2p.peers import PROTOCOL, Inbox, echo, hosts, until
from tests.p2p.stock_host import StockError, stock_host

MESSAGES = [b"hello", b"", random.Random(0).randbytes(1_000_000), b"bye"]


async def test_a_stock_host_dials_identifies_pings_and_exchanges_messages():
    async with hosts(echo) as pair, stock_host(pair.client_key) as stock:
        await stock.connect(pair.address, pair.server_key.public_key)

        identity = await stock.identify()
        assert identity["public_key"] == pair.server_key.public_key
        assert identity["addresses"] == [pair.address]
        assert PROTOCOL in identity["protocols"]
        assert len(await stock.ping(3)) == 3

        await stock.open(PROTOCOL)
        for message in MESSAGES:
            await stock.send(message)
        assert [await stock.receive() for _ in MESSAGES] == MESSAGES
        assert pair.server.counters == {"accepted": 1}


async def test_we_dial_a_stock_host():
    key = Key.generate()
    async with hosts() as pair, stock_host(key, echo_protocol=PROTOCOL) as stock:
        stream = await pair.client.dial(await stock.address(), key.public_key, PROTOCOL)
        inbox = Inbox(stream)
        for message in MESSAGES:
            stream.send(message)
        assert await inbox.first(len(MESSAGES)) == MESSAGES

        # It has no address for us, so these use the connection that we made.
        await stock.connect(pair.address, pair.client_key.public_key)
        assert (await stock.identify())["agent"].startswith("pbftnet/")
        assert len(await stock.ping(2)) == 2


async def test_a_stock_host_with_a_strangers_key_cannot_connect():
    async with hosts() as pair, stock_host(Key.generate()) as stock:
        with pytest.raises(StockError, match=r"^Swarm\w*(Exception|Error)"):
            await stock.connect(pair.address, pair.server_key.public_key)
        await until(lambda: pair.server.counters["refused"])
        assert "accepted" not in pair.server.counters


async def test_lengths_are_written_as_py_libp2p_writes_them():
    async with stock_host(Key.generate()) as stock:
        for size in (0, 1, *(2**bits + step for bits in (7, 14, 21) for step in (-1, 0, 1))):
            assert length_prefix(size) == await stock.length_prefix(size)
