"""An unmodified py-libp2p host. It runs in `.venv-libp2p`, on Python 3.13, for `stock_host.py`.

Each line of standard input is a call, [name, *arguments], and is answered by a line of standard
output, [error, result]. Both are Python literals, so that they can hold bytes.
"""

import sys
from ast import literal_eval

import trio
from libp2p import create_yamux_muxer_option, new_host
from libp2p.crypto import ed25519, x25519
from libp2p.crypto.serialization import deserialize_public_key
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


class Calls:
    """`open`, `identify` and `ping` address the peer of the last `connect`."""

    def __init__(self, host):
        self.host, self.peer, self.stream = host, None, None

    async def address(self):
        return str(self.host.get_addrs()[0]).partition("/p2p/")[0]

    async def connect(self, address, public_key):
        self.peer = ID.from_pubkey(ed25519.Ed25519PublicKey.from_bytes(public_key))
        await self.host.connect(PeerInfo(self.peer, [Multiaddr(address)]))

    async def open(self, protocol):
        self.stream = await self.host.new_stream(self.peer, [protocol])

    async def send(self, message):
        await self.stream.write(encode_varint_prefixed(message))

    async def receive(self):
        return await read_message(self.stream)

    async def identify(self):
        stream = await self.host.new_stream(self.peer, ["/ipfs/id/1.0.0"])
        answer = Identify.FromString(await read_message(stream))
        return {
            "public_key": deserialize_public_key(answer.public_key).to_bytes(),
            "addresses": [str(Multiaddr(each)) for each in answer.listen_addrs],
            "protocols": list(answer.protocols),
            "agent": answer.agent_version,
        }

    async def ping(self, times=1):
        return await PingService(self.host).ping(self.peer, times)

    async def length_prefix(self, size):
        return encode_varint_prefixed(bytes(size))[: -size or None]


async def main():
    seed, echo_protocol = literal_eval(input())
    pair = ed25519.create_new_key_pair(seed)
    noise = NoiseTransport(pair, noise_privkey=x25519.create_new_key_pair().private_key)
    host = new_host(pair, sec_opt={NOISE: noise}, muxer_opt=create_yamux_muxer_option())
    if echo_protocol:
        host.set_stream_handler(echo_protocol, echo_messages)
    calls = Calls(host)
    async with host.run(listen_addrs=[Multiaddr("/ip4/127.0.0.1/tcp/0")]):
        while line := await trio.to_thread.run_sync(sys.stdin.readline):
            name, *arguments = literal_eval(line)
            try:
                with trio.fail_after(TIMEOUT_S):
                    answer = [None, await getattr(calls, name)(*arguments)]
            except Exception as error:
                answer = [f"{type(error).__name__}: {error}", None]
            print(ascii(answer), flush=True)


trio.run(main)
