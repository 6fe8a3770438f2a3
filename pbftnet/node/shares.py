"""A share of the node's loop for each peer and each client key, by the time that it takes."""

import asyncio
import time
from collections import Counter

from pbftnet.p2p import Stream

_CLIENT_TURN_S = 0.004
_PEER_BURST_S = 0.05
_BYTES_PER_S = 500e6


class Shares:
    def __init__(self, counters: Counter[str]) -> None:
        self._counters = counters
        self._call_later = asyncio.get_running_loop().call_later
        self._spent_s: dict[bytes, float] = {}
        self._paid_until: dict[bytes, float] = {}

    def end_turn(self) -> None:
        self._spent_s.clear()

    def charge_client(self, stream: Stream, started: float, owed_bytes: int) -> None:
        """A key that takes more than its part of one turn is paused for as long."""
        seconds = time.monotonic() - started + owed_bytes / _BYTES_PER_S
        spent_s = self._spent_s[stream.peer] = self._spent_s.get(stream.peer, 0.0) + seconds
        if spent_s > _CLIENT_TURN_S:
            self._pause(stream, spent_s, "client_pauses")

    def charge_peer(self, stream: Stream, started: float, share: float) -> None:
        now = time.monotonic()
        paid_until = max(self._paid_until.get(stream.peer, 0.0), started) + (now - started) / share
        self._paid_until[stream.peer] = paid_until
        # A pause that the host itself caused must not cut this node off for long.
        if (excess_s := paid_until - now - _PEER_BURST_S / share) > 0:
            self._pause(stream, min(excess_s, 2 * (now - started) + 0.01), "peer_pauses")

    def _pause(self, stream: Stream, seconds: float, counter: str) -> None:
        self._counters[counter] += 1
        stream.pause_reading()
        self._call_later(seconds, stream.resume_reading)
