"""A stream of whole messages to and from one authenticated peer."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable

from pbftnet.errors import ProtocolError
from pbftnet.p2p.framing import MessageReader, length_prefix
from pbftnet.p2p.yamux import Channel
from pbftnet.protocol.limits import MAX_MESSAGE_BYTES

MAX_BUFFERED_BYTES = 64 << 20
MAX_HELD_BYTES_PER_KEY = 512 << 20
WINDOW_BYTES = 16 << 20
"""Enough for 140 MB/s over a round trip of 100 ms."""
CATCH_UP_BYTES = 64 * 1024

log = logging.getLogger(__name__)


class Allowance:
    """The memory that one key ties up over all its streams, in both directions."""

    def __init__(self) -> None:
        self.held = 0


class Stream:
    """Made by `Host`. `peer` is the Ed25519 public key at the other end."""

    def __init__(
        self, channel: Channel, peer: bytes, allowance: Allowance, counters: Counter[str]
    ) -> None:
        self.peer = peer
        self._channel = channel
        self._allowance = allowance
        self._counters = counters
        self._loop = asyncio.get_running_loop()
        self._reader = MessageReader(MAX_MESSAGE_BYTES)
        self._unread = bytearray()  # The yamux window bounds it.
        self._undelivered: deque[bytes] = deque()
        self._held = 0
        self._on_message: Callable[[bytes], None] = self._undelivered.append
        self._on_close: Callable[[], None] | None = None
        self._delivering = False  # True only while nothing older is waiting.
        self._paused = self._peer_done = self._closed = False
        channel.on_data = self._receive
        channel.on_end = self._peer_ended
        channel.on_backlog = self._account
        channel.on_shutdown = self.close

    def start(self, on_message: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        """Begin delivery. Neither callback is ever called from inside a method of this class.

        If `on_message` raises ProtocolError, the stream is reset and counted as malformed.
        """
        self._on_message, self._on_close = on_message, on_close
        if self._closed:
            self._loop.call_soon(on_close)
        else:
            self._channel.widen(WINDOW_BYTES)
            self._loop.call_soon(self._catch_up)

    def send(self, message: bytes) -> bool:
        """Queue a message for the end of this turn of the loop. False means it was dropped."""
        self._channel.flush_soon()
        return self.queue(message)

    def queue(self, message: bytes) -> bool:
        """As `send`, for a caller that will `flush`."""
        channel, size = self._channel, len(message)
        if channel.closing or size > MAX_MESSAGE_BYTES or channel.buffered > MAX_BUFFERED_BYTES:
            self._counters["dropped"] += 1
            return False
        channel.queue(message, length_prefix(size))
        return True

    def flush(self) -> None:
        self._channel.flush()

    @property
    def buffered(self) -> int:
        """Bytes that were sent and that the socket has not yet taken."""
        return self._channel.buffered

    def pause_reading(self) -> None:
        """Deliver nothing more. The peer can send up to a window, and then has to wait."""
        self._paused, self._delivering = True, False

    def put_back(self, message: bytes) -> None:
        """Pause, and begin with this message, which is being delivered, when reading resumes."""
        self.pause_reading()
        self._undelivered.appendleft(message)
        self._account()

    def resume_reading(self) -> None:
        if self._paused:
            self._paused = False
            self._loop.call_soon(self._catch_up)

    def close(self) -> None:
        """Deliver nothing more, and end the stream after what was sent."""
        if self._closed:
            return
        self._closed, self._delivering = True, False
        self._unread.clear()
        self._undelivered.clear()
        self._reader = MessageReader(MAX_MESSAGE_BYTES)
        if self._on_close:
            self._loop.call_soon(self._on_close)
        self._channel.close()
        self._account()

    def _receive(self, data: bytes) -> None:
        if self._delivering:
            self._deliver(data)
        else:
            self._unread += data
        if self._held or self._unread or self._reader.held:
            self._account()

    def _deliver(self, data: bytes) -> None:
        self._channel.consumed(len(data))
        try:
            for message in self._reader.feed(data):
                if self._delivering:
                    self._on_message(message)
                elif not self._closed:
                    self._undelivered.append(message)
        except Exception as error:
            self._fail(error)

    def _catch_up(self) -> None:
        """Deliver what arrived before `start` or during a pause."""
        if self._closed or self._paused or not self._on_close:
            return
        self._delivering = True
        try:
            while self._delivering and self._undelivered:
                self._on_message(self._undelivered.popleft())
        except Exception as error:
            self._fail(error)
        while self._delivering and self._unread:
            data = bytes(self._unread[:CATCH_UP_BYTES])
            del self._unread[:CATCH_UP_BYTES]
            self._deliver(data)
        if self._peer_done and not (self._unread or self._undelivered):
            self.close()
        self._account()

    def _peer_ended(self, clean: bool) -> None:
        # What came before an orderly end is still owed to a reader that is behind.
        self._peer_done = self._peer_done or clean
        if self._peer_done and (self._unread or self._undelivered):
            self._channel.close()
        else:
            self.close()
        self._account()

    def _account(self) -> None:
        held = len(self._unread) + self._reader.held + self._channel.backlog
        # Only the first can be larger than one read.
        held += len(self._undelivered[0]) if self._undelivered else 0
        growth, self._held = held - self._held, held
        self._allowance.held += growth
        if growth > 0 and self._allowance.held > MAX_HELD_BYTES_PER_KEY:
            self._counters["overloaded"] += 1
            self._abort()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, ProtocolError):
            self._counters["malformed"] += 1
            log.debug("reset a stream of %s: %s", self.peer.hex(), error)
        else:
            self._loop.call_exception_handler(
                {"message": "a stream's message handler failed", "exception": error}
            )
        self._abort()

    def _abort(self) -> None:
        self._channel.reset()
        self.close()
