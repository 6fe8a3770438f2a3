"""yamux: many flow-controlled byte streams, here called channels, on one connection."""

import asyncio
from collections import deque
from collections.abc import Callable
from struct import Struct
from typing import Protocol

from pbftnet.errors import ProtocolError
from pbftnet.p2p.noise import MAX_PLAINTEXT_BYTES

PROTOCOL = "/yamux/1.0.0"
HEADER = Struct(">BBHII")  # version, type, flags, channel, length
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8

HEADER_BYTES = HEADER.size
INITIAL_WINDOW_BYTES = 256 * 1024
MAX_PAYLOAD_BYTES = MAX_PLAINTEXT_BYTES - HEADER_BYTES  # So that a frame is one Noise record.
MAX_CHANNELS = 32
MAX_REQUESTS_PER_S = 256
"""Of pings and new channels, each of which costs this side an answer."""
LINGER_S = 10.0
"""How long a closed channel waits for its peer to take the rest and close too."""


class Carrier(Protocol):
    """The connection under a session."""

    writable: bool

    def write(self, frame: bytes) -> None: ...
    def write_control(self, frame: bytes) -> None: ...
    def channel_opened(self, channel: Channel) -> None: ...
    def channel_removed(self, channel: Channel) -> None: ...
    def peer_goes_away(self, code: int) -> None: ...


def _ignore(*_: object) -> None:
    pass


class Session:
    def __init__(self, carrier: Carrier, *, initiator: bool) -> None:
        self.carrier = carrier
        self.channels: dict[int, Channel] = {}
        self._next_id = 1 if initiator else 2
        self._partial_header = b""
        self._second = self._requests = 0
        # The frame whose payload is still arriving: its channel, flags and missing bytes.
        self._frame: tuple[Channel | None, int, int] | None = None

    def open(self) -> Channel:
        channel = self.channels[self._next_id] = Channel(self, self._next_id)
        self._next_id += 2
        self.signal(WINDOW_UPDATE, SYN, channel.id)
        return channel

    def signal(self, kind: int, flags: int, id: int, value: int = 0) -> None:
        self.carrier.write_control(HEADER.pack(0, kind, flags, id, value))

    def receive(self, data: bytes) -> None:
        """Frames may be cut anywhere; payloads are passed on as they come."""
        if self._partial_header:
            data, self._partial_header = self._partial_header + data, b""
        at, end = 0, len(data)
        while at < end:
            if self._frame:
                channel, flags, length = self._frame
                self._frame = None
            elif end - at < HEADER_BYTES:
                self._partial_header = data[at:]
                return
            else:
                version, kind, flags, id, length = HEADER.unpack_from(data, at)
                at += HEADER_BYTES
                if version or kind > GO_AWAY:
                    raise ProtocolError("a yamux frame has an unknown version or type")
                if kind >= PING:
                    # After a go-away the channels finish as usual, and the peer hangs up.
                    if kind == GO_AWAY:
                        self.carrier.peer_goes_away(length)
                    elif flags & SYN:
                        self._count_request()
                        self.signal(PING, ACK, 0, length)
                    continue
                channel = self._accept(id) if flags & SYN else self.channels.get(id)
                if kind == WINDOW_UPDATE:
                    if channel:
                        channel.grant(length)
                    length = 0
                elif channel:
                    channel.receive_window -= length
                    if channel.receive_window < 0:
                        raise ProtocolError("the peer sent more than its yamux window")
            start, at = at, at + length
            if at > end:
                self._frame = (channel, flags, at - end)
            if channel:
                if length and start < end:
                    channel.on_data(data[start:at])
                if flags & (FIN | RST) and at <= end:
                    channel.peer_ended(clean=not flags & RST)

    def _count_request(self) -> None:
        if (second := int(asyncio.get_running_loop().time())) != self._second:
            self._second, self._requests = second, 0
        self._requests += 1
        if self._requests > MAX_REQUESTS_PER_S:
            raise ProtocolError("the peer floods the connection with pings or new streams")

    def _accept(self, id: int) -> Channel | None:
        self._count_request()
        if not id or id % 2 == self._next_id % 2 or id in self.channels:
            raise ProtocolError("the peer opened a yamux stream with a wrong id")
        if len(self.channels) >= MAX_CHANNELS:
            self.signal(WINDOW_UPDATE, RST, id)
            return None
        channel = self.channels[id] = Channel(self, id)
        self.signal(WINDOW_UPDATE, ACK, id)
        self.carrier.channel_opened(channel)
        return channel


class Channel:
    """One yamux stream. Whoever reads it sets the `on_` callbacks and calls `consumed`."""

    def __init__(self, session: Session, id: int) -> None:
        self.id = id
        self.on_data: Callable[[bytes], None] = _ignore
        self.on_end: Callable[[bool], None] = lambda _: self.close()
        """Called with True when the peer has finished sending, and with False on a reset."""
        self.on_backlog: Callable[[], None] = _ignore
        """Called when `backlog` may have changed."""
        self.on_shutdown: Callable[[], None] = self.close
        """Called to close the channel because its connection is closing."""
        self.buffered = 0
        self.backlog = 0
        """What the last flush had to leave buffered."""
        self.closing = False
        self.receive_window = INITIAL_WINDOW_BYTES
        self._session = session
        self._carrier = session.carrier
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[bytes | memoryview] = deque()
        self._send_window = INITIAL_WINDOW_BYTES
        self._uncredited = 0
        self._credit_step = INITIAL_WINDOW_BYTES // 4
        self._flush_due = False
        self._sent_fin = self._received_fin = self._removed = False
        self._linger: asyncio.TimerHandle | None = None

    def write(self, data: bytes, prefix: bytes = b"") -> None:
        """Queue bytes, to leave together at the end of this turn of the loop."""
        self.queue(data, prefix)
        self.flush_soon()

    def queue(self, data: bytes, prefix: bytes) -> None:
        if not self.closing:
            self._outbox += (prefix, data)
            self.buffered += len(prefix) + len(data)

    def flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush_at_end_of_turn)

    def _flush_at_end_of_turn(self) -> None:
        self._flush_due = False
        if self.buffered:
            self.flush()

    def flush(self) -> None:
        """Encrypt only what the window and the socket take now; the rest stays uncopied."""
        carrier, outbox = self._carrier, self._outbox
        while self.buffered and self._send_window and carrier.writable:
            size = self.buffered
            if size <= self._send_window and size <= MAX_PAYLOAD_BYTES:
                frame = b"".join((HEADER.pack(0, DATA, 0, self.id, size), *outbox))
                outbox.clear()
            else:
                size = min(self._send_window, MAX_PAYLOAD_BYTES)
                frame = self._cut_frame(size)
            self.buffered -= size
            self._send_window -= size
            carrier.write(frame)
        if self.buffered or self.backlog:
            self.backlog = self.buffered
            self.on_backlog()
        if self.closing and not (self.buffered or self._sent_fin or self._removed):
            self._sent_fin = True
            self._session.signal(DATA, FIN, self.id)
            if self._received_fin:
                self._remove()

    def _cut_frame(self, size: int) -> bytes:
        pieces: list[bytes | memoryview] = [HEADER.pack(0, DATA, 0, self.id, size)]
        while size:
            piece = self._outbox.popleft()
            if len(piece) > size:
                view = memoryview(piece)
                self._outbox.appendleft(view[size:])
                piece = view[:size]
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def grant(self, size: int) -> None:
        self._send_window += size
        if self.buffered:
            self.flush()

    def consumed(self, size: int) -> None:
        """The reader is done with these bytes, so the peer may send as many more."""
        self._uncredited += size
        if self._uncredited >= self._credit_step and not self._removed:
            self.receive_window += self._uncredited
            self._session.signal(WINDOW_UPDATE, 0, self.id, self._uncredited)
            self._uncredited = 0

    def widen(self, window_bytes: int) -> None:
        """Raise the receive window from its initial size. Call it once."""
        self._credit_step = window_bytes // 8
        self.consumed(window_bytes - INITIAL_WINDOW_BYTES)

    def close(self) -> None:
        """Send what is queued and then the end of the stream; what still arrives is dropped."""
        if self.closing:
            return
        self.closing = True
        self.on_data = lambda data: self.consumed(len(data))
        self._linger = self._loop.call_later(LINGER_S, self.reset)
        self.flush()

    def reset(self) -> None:
        if not self._removed:
            self._session.signal(WINDOW_UPDATE, RST, self.id)
            self.peer_ended(clean=False)

    def peer_ended(self, *, clean: bool) -> None:
        if self._removed or (clean and self._received_fin):
            return
        self._received_fin = True
        self.on_data = _ignore
        on_end = self.on_end
        if self._sent_fin or not clean:
            self._remove()
        on_end(clean)

    def _remove(self) -> None:
        self._removed = self.closing = True
        self._outbox.clear()
        self.buffered = self.backlog = 0
        self.on_data = self.on_end = self.on_backlog = self.on_shutdown = _ignore
        if self._linger:
            self._linger.cancel()
        del self._session.channels[self.id]
        self._carrier.channel_removed(self)
