"""A peer that does the handshake properly, and then writes whatever it is told to."""

import asyncio
from contextlib import asynccontextmanager, suppress

from pbftnet.p2p import multistream, noise, yamux
from tests.p2p.peers import PROTOCOL

HELLO = b"\x13/multistream/1.0.0\n"
NOISE = HELLO + b"\x07/noise\n"
OPEN = HELLO + b"\x0c" + PROTOCOL.encode() + b"\n"


def frame(kind, flags, id, payload=b"", length=None):
    return yamux.HEADER.pack(0, kind, flags, id, length or len(payload)) + payload


class RawPeer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.records = None

    async def shake_hands(self, identity):
        inbox, write = bytearray(), self.writer.write

        def steps():
            yield from multistream.propose(inbox, write, noise.PROTOCOL)
            self.records = yield from noise.shake_hands(
                inbox, write, identity, initiator=True, admit=lambda _: True
            )

        for _ in steps():
            inbox += await self.reader.read(4096)

    def write(self, plaintext):
        for start in range(0, len(plaintext), 60000):
            self.writer.write(self.records.seal(plaintext[start : start + 60000]))

    async def rest(self):
        with suppress(ConnectionError):
            return await self.reader.read()
        return b""


@asynccontextmanager
async def raw_peer(pair, identity=None):
    peer = RawPeer(*await asyncio.open_connection("127.0.0.1", pair.port))
    try:
        if identity:
            await peer.shake_hands(identity)
            peer.write(HELLO + b"\x0d/yamux/1.0.0\n")
        yield peer
    finally:
        peer.writer.close()
