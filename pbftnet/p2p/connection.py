"""One TCP connection, upgraded to Noise and then to yamux."""

import asyncio
import logging
import socket
import time
from collections import Counter
from enum import IntEnum
from typing import Protocol, cast

from pbftnet.errors import ProtocolError
from pbftnet.forks import keep_from_forks
from pbftnet.p2p import multistream, noise, yamux
from pbftnet.p2p.addresses import Address
from pbftnet.p2p.framing import Steps
from pbftnet.p2p.identity import Identity

HANDSHAKE_TIMEOUT_S = 10.0
DEAD_PEER_TIMEOUT_S = 6
GRACE_S = 1.0
MAX_UNSENT_BYTES = 1 << 20
TURN_BYTES = 1 << 20
NO_ROOM = b"\0\0too many handshakes\n"
"""Sent in the clear in mid-handshake, where hanging up alone would pass for refusing the key."""

# Each platform has some of these: TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE.
TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 2,
    "TCP_KEEPALIVE": 2,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": DEAD_PEER_TIMEOUT_S - 2,
    "TCP_USER_TIMEOUT": DEAD_PEER_TIMEOUT_S * 1000,
}

log = logging.getLogger(__name__)


class Overload(IntEnum):
    """Why a listener has no room for a key that it allows. It is sent as yamux's go-away code."""

    DESCRIPTORS = 0x7001
    KEY = 0x7002
    HANDSHAKES = 0x7003

    @property
    def reason(self) -> str:
        if self is Overload.KEY:
            return "one key has too many connections to it. Share clients, or use more keys"
        if self is Overload.HANDSHAKES:
            return "too many others are connecting to it at once, or its `ulimit -n` is too low"
        return "it has too many connections for its limit on open files. Raise its `ulimit -n`"


class Owner(Protocol):
    """The listener or dialer that a connection reports to."""

    def connected(self, connection: Connection) -> None: ...
    def admit(self, connection: Connection, peer: bytes) -> bool: ...
    def upgraded(self, connection: Connection) -> None: ...
    def channel_opened(self, connection: Connection, channel: yamux.Channel) -> None: ...
    def lost(self, connection: Connection) -> None: ...


class Connection(asyncio.Protocol):
    address: Address
    """Of the other end."""
    descriptor: int
    _transport: asyncio.Transport
    _records: noise.Records
    _deadline: asyncio.TimerHandle

    def __init__(
        self, owner: Owner, identity: Identity, counters: Counter[str], *, initiator: bool
    ) -> None:
        self.peer = b""
        self.failure = ""
        """Why this side gave up on the connection, if it did."""
        self.overload: Overload | None = None
        """Set by a listener that is turning the dialer away, and at the dialer once it is told."""
        self.made_at = time.monotonic()
        self.session = yamux.Session(self, initiator=initiator)
        self.writable = True
        self.closed = asyncio.Event()
        self.sole_channel: yamux.Channel | None = None
        """The connection ends when this channel does."""
        self._owner = owner
        self._counters = counters
        self._initiator = initiator
        self._inbox = bytearray()
        self._upgrade: Steps[None] | None = self._upgrade_steps(identity)
        self._closing = False
        self._read_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(
            HANDSHAKE_TIMEOUT_S, self.fail, "handshake_timeouts", "the handshake timed out"
        )
        try:
            self._configure_socket()
        except OSError:  # The peer has gone already.
            self.abort()
            return
        self._owner.connected(self)
        self.data_received(b"")

    def _configure_socket(self) -> None:
        # With any higher mark, uvloop holds small writes until the end of the loop's turn.
        self._transport.set_write_buffer_limits(high=0)
        sock = self._transport.get_extra_info("socket")
        host, port, *_ = sock.getpeername()
        self.address = Address.of_ip(host.partition("%")[0], port)
        self.descriptor = sock.fileno()
        keep_from_forks(self.descriptor)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in TCP_OPTIONS.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        try:
            if self._upgrade is None:
                for plaintext in self._records.open(data):
                    self.session.receive(plaintext)
            elif self._initiator and data.endswith(NO_ROOM):
                self.peer_goes_away(Overload.HANDSHAKES)
            elif not self._transport.is_closing():
                self._inbox += data
                next(self._upgrade, None)
        except ProtocolError as error:
            self.fail("malformed", str(error))
        self._read_bytes += len(data)
        if self._read_bytes > TURN_BYTES:
            self._give_others_a_turn()

    def _give_others_a_turn(self) -> None:
        """uvloop would read 8 MB from a busy socket before it looked at the next one."""
        self._read_bytes = 0
        if not self._transport.is_closing():
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_again)

    def _read_again(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _upgrade_steps(self, identity: Identity) -> Steps[None]:
        inbox, write = self._inbox, self._write_unencrypted
        yield from self._agree(inbox, write, noise.PROTOCOL)
        records = yield from noise.shake_hands(
            inbox, write, identity, initiator=self._initiator, admit=self._admit
        )
        if records is None:
            self.abort()
            return
        self._records = records
        decrypted = bytearray()
        for _ in self._agree(decrypted, self.write, yamux.PROTOCOL):
            while not inbox:
                yield
            decrypted += b"".join(records.open(bytes(inbox)))
            inbox.clear()
        self._upgrade = None
        self._deadline.cancel()
        self._owner.upgraded(self)
        if self.overload:
            self._turn_away(self.overload)
        self.session.receive(bytes(decrypted))

    def _turn_away(self, overload: Overload) -> None:
        """The dialer hangs up. If this side did, the reset could overtake the reason."""
        self._closing = True
        self.session.signal(yamux.GO_AWAY, 0, 0, overload)
        self._abort_after_grace()

    def peer_goes_away(self, code: int) -> None:
        if self._initiator and code in Overload:
            self.overload = Overload(code)
            self.abort()

    def _agree(self, inbox: bytearray, write: multistream.Write, protocol: str) -> Steps[None]:
        if not self._initiator:
            yield from multistream.choose(inbox, write, {protocol})
        elif not (yield from multistream.propose(inbox, write, protocol)):
            raise ProtocolError(f"the peer does not speak {protocol}")

    def _admit(self, peer: bytes) -> bool:
        self.peer = peer
        return self._owner.admit(self, peer)

    def _write_unencrypted(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def write(self, frame: bytes) -> None:
        if self._transport.is_closing():
            self.writable = False
        else:
            self._transport.write(self._records.seal(frame))

    def write_control(self, frame: bytes) -> None:
        """Control frames cannot wait for room, so a peer that only provokes them is cut off."""
        self.write(frame)
        if not self.writable and self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            self.fail("overloaded", "the peer does not read its answers")

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        # asyncio's own transport cannot be closed from inside this callback.
        asyncio.get_running_loop().call_soon(self._flush_channels)

    def _flush_channels(self) -> None:
        for channel in sorted(self.session.channels.values(), key=lambda each: each.buffered):
            channel.flush()

    def channel_opened(self, channel: yamux.Channel) -> None:
        if self._closing:
            channel.reset()
        else:
            self._owner.channel_opened(self, channel)

    def channel_removed(self, channel: yamux.Channel) -> None:
        if channel is self.sole_channel or (self._closing and not self.session.channels):
            self._hang_up()

    def close(self) -> None:
        """End each channel in good order, and then the connection; after GRACE_S, by force."""
        self._closing = True
        if self._upgrade is not None:
            self.abort()
            return
        self._abort_after_grace()
        if not self.session.channels:
            self._hang_up()
        for channel in list(self.session.channels.values()):
            channel.on_shutdown()

    def _hang_up(self) -> None:
        if not (self._transport.is_closing() or self.overload):
            self.session.signal(yamux.GO_AWAY, 0, 0)
            self._transport.close()
            self._abort_after_grace()

    def _abort_after_grace(self) -> None:
        if self._deadline.cancelled() and not self.closed.is_set():
            self._deadline = asyncio.get_running_loop().call_later(GRACE_S, self.abort)

    def evict(self) -> None:
        if self._upgrade is not None:
            self._write_unencrypted(NO_ROOM)
        self.fail("evicted", Overload.HANDSHAKES.reason)

    def fail(self, counter: str, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._counters[counter] += 1
            log.debug("dropped the connection with %s: %s", self.address, reason)
        self.abort()

    def abort(self) -> None:
        self._closing = True
        if not self.closed.is_set():
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self.writable = False
        self.closed.set()
        self._owner.lost(self)
        for channel in list(self.session.channels.values()):
            channel.peer_ended(clean=False)
