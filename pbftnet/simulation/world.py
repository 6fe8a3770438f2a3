"""Simulated time, the seeded randomness and the trace."""

import heapq
from collections.abc import Callable
from random import Random
from typing import Any

from blake3 import blake3

from pbftnet.errors import PbftnetError
from pbftnet.protocol.wire.certificates import Signer

START_OF_TIME_S = 1_700_000_000


class Violation(PbftnetError):
    """A promise of the protocol, or one that an application must keep, was broken."""


class World:
    def __init__(self, seed: int, trace: Callable[[str], None] | None) -> None:
        self.random = Random(seed)
        self.now = 0.0
        self.trace = trace
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._scheduled = 0

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> None:
        self._scheduled += 1
        heapq.heappush(self._events, (self.now + delay_s, self._scheduled, action, arguments))

    def run_for(self, seconds: float) -> None:
        events, end = self._events, self.now + seconds
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end

    def note(self, text: str) -> None:
        if self.trace:
            self.trace(f"{self.now:9.4f}  {text}")


def _cheap_signature(public_key: bytes, data: bytes) -> bytes:
    return blake3(public_key + data).digest(64)


def cheap_signer(name: str) -> Signer:
    """A hash in place of Ed25519. Anyone could compute it; no faulty behaviour does."""
    public_key = blake3(name.encode()).digest()
    return Signer(
        public_key,
        lambda data: _cheap_signature(public_key, data),
        lambda key, data, signature: _cheap_signature(key, data) == signature,
    )
