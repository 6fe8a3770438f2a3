"""Hosts on loopback for the transport's tests."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import uvloop

from pbftnet import Key
from pbftnet.p2p import Host

PROTOCOL = "/test/1.0.0"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class Inbox:
    """Starts a stream, and records what it delivers."""

    def __init__(self, stream):
        self.messages = []
        self.closes = 0
        stream.start(self.messages.append, self._closed)

    def _closed(self):
        self.closes += 1

    async def first(self, count):
        await until(lambda: len(self.messages) >= count)
        return self.messages[:count]


def echo(stream):
    stream.start(stream.send, lambda: None)


class Pair:
    """A listening host, and a client host whose key it allows."""

    def __init__(self, handler):
        self.server_key, self.client_key = Key.generate(), Key.generate()
        self.allowed = {self.client_key.public_key}
        self.accepted = []
        self.server = Host(
            self.server_key,
            allow=self.allowed.__contains__,
            handlers={PROTOCOL: handler or self.accepted.append},
        )
        self.client = Host(self.client_key)
        self.address = None

    @property
    def port(self):
        return int(self.address.rpartition("/")[2])

    async def dial(self):
        return await self.client.dial(self.address, self.server_key.public_key, PROTOCOL)

    async def both_ends(self):
        stream = await self.dial()
        return stream, self.accepted[-1]


@asynccontextmanager
async def hosts(handler=None, listen="/ip4/127.0.0.1/tcp/0"):
    """Fails the test if anything reaches the loop's exception handler meanwhile."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    pair = Pair(handler)
    try:
        pair.address = await pair.server.listen(listen)
        yield pair
    finally:
        await pair.client.close()
        await pair.server.close()
    assert errors == []


def on_both_loops(test):
    """Runs an async test without fixtures of its own on asyncio's loop and on uvloop."""

    @pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
    def run_test(run):
        run(test())

    return run_test
