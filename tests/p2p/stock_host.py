"""An unmodified py-libp2p host, run on trio in a thread and driven from asyncio.

async with stock_host(key) as host:
    await host.connect(address, public_key)
    stream = await host.open("/some/protocol/1.0.0")
    await stream.send(b"message")
    answer = await stream.receive()
"""

import asyncio
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import trio
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from libp2p import create_yamux_muxer_option, new_host
from libp2p.crypto import ed25519, x25519
from libp2p.host.ping import PingService
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.io.exceptions import IOException
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.security.noise.transport import PROTOCOL_ID as NOISE
from libp2p.security.noise.transport import Transport as NoiseTransport
from libp2p.utils.varint import decode_uvarint_from_stream, encode_varint_prefixed
from multiaddr import Multiaddr

TIMEOUT_S = 60


def peer_id(public_key):
    return ID.from_pubkey(ed25519.Ed25519PublicKey.from_bytes(public_key))


def seed_of(key):
    with tempfile.TemporaryDirectory() as folder:
        key.save(path := Path(folder, "key"))
        return load_pem_private_key(path.read_bytes(), None).private_bytes_raw()


async def read_message(stream):
    size = await decode_uvarint_from_stream(stream)
    message = bytearray()
    while len(message) < size:
        message += await stream.read(size - len(message))
    return bytes(message)


async def echo_messages(stream):
    try:
        while True:
            await stream.write(encode_varint_prefixed(await read_message(stream)))
    except IOException:
        await stream.close()


class StockStream:
    def __init__(self, call, stream):
        self._call = call
        self._stream = stream

    async def send(self, message):
        await self.send_unframed(encode_varint_prefixed(message))

    async def send_unframed(self, data):
        await self._call(self._stream.write, data)

    async def receive(self):
        """The next message. Raises one of py-libp2p's errors once the stream has ended."""
        return await self._call(read_message, self._stream)

    async def close(self):
        await self._call(self._stream.close)


class StockHost:
    """`open`, `identify` and `ping` address the peer of the last `connect`."""

    def __init__(self, host, token):
        self.address = str(host.get_addrs()[0]).partition("/p2p/")[0]
        self._host = host
        self._token = token
        self._peer = None

    async def _call(self, function, *arguments):
        async def bounded():
            with trio.fail_after(TIMEOUT_S):
                return await function(*arguments)

        return await asyncio.to_thread(trio.from_thread.run, bounded, trio_token=self._token)

    async def connect(self, address, public_key):
        self._peer = peer_id(public_key)
        await self._call(self._host.connect, PeerInfo(self._peer, [Multiaddr(address)]))

    async def open(self, protocol):
        stream = await self._call(self._host.new_stream, self._peer, [protocol])
        return StockStream(self._call, stream)

    async def identify(self):
        stream = await self.open("/ipfs/id/1.0.0")
        return Identify.FromString(await stream.receive())

    async def ping(self, times=1):
        return await self._call(PingService(self._host).ping, self._peer, times)


@asynccontextmanager
async def stock_host(key, echo_protocol=None):
    """Listens on loopback, and echoes the messages of `echo_protocol` if one is given."""
    pair = ed25519.create_new_key_pair(seed_of(key))
    started = Future()

    async def run():
        noise = NoiseTransport(pair, noise_privkey=x25519.create_new_key_pair().private_key)
        host = new_host(pair, sec_opt={NOISE: noise}, muxer_opt=create_yamux_muxer_option())
        if echo_protocol:
            host.set_stream_handler(echo_protocol, echo_messages)
        stop = trio.Event()
        async with host.run(listen_addrs=[Multiaddr("/ip4/127.0.0.1/tcp/0")]):
            started.set_result((host, trio.lowlevel.current_trio_token(), stop))
            await stop.wait()

    with ThreadPoolExecutor(1) as thread:
        running = asyncio.wrap_future(thread.submit(trio.run, run))
        await asyncio.wait([running, asyncio.wrap_future(started)], return_when="FIRST_COMPLETED")
        if running.done():
            running.result()
        host, token, stop = started.result()
        try:
            yield StockHost(host, token)
        finally:
            token.run_sync_soon(stop.set)
            await running
