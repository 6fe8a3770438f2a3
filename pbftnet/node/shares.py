"""A share of the node's loop for each peer and each client key, by the time that it takes."""

import asyncio
import time
from collections import Counter, deque

from pbftnet.p2p import Stream

_CLIENT_TURN_S = 0.004
_PEER_BURST_S = 0.05
_BYTES_PER_S = 500e6
_UNASKED_FACTOR = 20
_RESUMED_AT_ONCE = 64


class Pauses:
    """Keys that are not heard for a while, on any stream that they have or open."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._paused: set[bytes] = set()
        self._waiting: dict[bytes, deque[Stream]] = {}

    def defers(self, stream: Stream, message: bytes) -> bool:
        """If so, the stream delivers that message again once its key's pause is over."""
        if stream.peer not in self._paused:
            return False
        stream.put_back(message)
        self._waiting.setdefault(stream.peer, deque()).appendleft(stream)
        return True

    def begin(self, stream: Stream, seconds: float) -> None:
        """The stream that caused it is resumed last."""
        stream.pause_reading()
        self._paused.add(stream.peer)
        self._waiting.setdefault(stream.peer, deque()).append(stream)
        self._loop.call_later(seconds, self._end, stream.peer)

    def _end(self, key: bytes) -> None:
        self._paused.discard(key)
        self._resume_some(key)

    def _resume_some(self, key: bytes) -> None:
        """A few at a time, since the first of thousands may earn the next pause."""
        if key in self._paused or (waiting := self._waiting.get(key)) is None:
            return
        for _ in range(min(len(waiting), _RESUMED_AT_ONCE)):
            waiting.popleft().resume_reading()
        if waiting:
            self._loop.call_soon(self._resume_some, key)
        else:
            del self._waiting[key]


class Shares:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._spent_s: dict[bytes, float] = {}
        self._paid_until: dict[bytes, float] = {}
        # Apart, so that what an operator does with a member's key never holds up its votes.
        self.clients, self.peers = Pauses(), Pauses()

    def end_turn(self) -> None:
        self._spent_s.clear()

    def charge_client(self, stream: Stream, started: float, owed_bytes: int) -> None:
        """A key that takes more than its part of one turn is paused for as long."""
        seconds = time.monotonic() - started + owed_bytes / _BYTES_PER_S
        spent_s = self._spent_s[stream.peer] = self._spent_s.get(stream.peer, 0.0) + seconds
        if spent_s > _CLIENT_TURN_S:
            self._counters["client_pauses"] += 1
            self.clients.begin(stream, spent_s)

    @staticmethod
    def for_unasked(started: float) -> int:
        """What to charge for a large message that nobody asked for, given when its decoding began.

        Such a stall cannot be split up, so it must at least be rare.
        """
        return int(_UNASKED_FACTOR * (time.monotonic() - started) * _BYTES_PER_S)

    def charge_peer(self, stream: Stream, started: float, share: float, owed_bytes: int) -> None:
        now = time.monotonic()
        spent_s = now - started + owed_bytes / _BYTES_PER_S
        paid_until = max(self._paid_until.get(stream.peer, 0.0), started) + spent_s / share
        self._paid_until[stream.peer] = paid_until
        # A pause that the host itself caused must not cut this node off for long.
        if (excess_s := paid_until - now - _PEER_BURST_S / share) > 0:
            self._counters["peer_pauses"] += 1
            self.peers.begin(stream, min(excess_s, 2 * spent_s + 0.01))
