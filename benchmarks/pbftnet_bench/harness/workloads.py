"""The benchmark's own application, and the requests that it prepares before the clock starts."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from random import Random
from typing import Any

import pbftnet
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.wire.values import new_encoder
from pbftnet.simulation.workloads import Read, Workload

TALLY = "pbftnet_bench.harness.workloads:Tally"
UPGRADED_TALLY = "pbftnet_bench.harness.workloads:UpgradedTally"
KEY_VALUE = "pbftnet:KeyValue"

Pool = list[tuple[bool, Any]]
"""Requests, each after whether it is a query. The load goes round and round it."""

TAG_BYTES = 2
_POOL_BYTES = 32 * MIB
_PAYLOADS = 4096


class Tally(pbftnet.Application):
    """Counts the runs of each payload, so that a loss and a repeat do not cancel out."""

    def __init__(self) -> None:
        self.runs: dict[bytes, int] = {}

    def execute(self, request: bytes, context: pbftnet.Context) -> int:
        tag = request[:TAG_BYTES]
        runs = self.runs[tag] = self.runs.get(tag, 0) + 1
        return runs

    def query(self, request: Any, context: pbftnet.Context) -> dict[bytes, int] | int:
        return self.runs if request is None else self.runs.get(request[:TAG_BYTES], 0)

    def snapshot(self) -> dict[bytes, int]:
        return self.runs

    def restore(self, state: dict[bytes, int]) -> None:
        self.runs = state


class UpgradedTally(Tally):
    """Its replies tell which rules ran: those of version 2 are negative."""

    version = 2
    oldest_version = 1

    def execute(self, request: bytes, context: pbftnet.Context) -> int:
        runs = super().execute(request, context)
        return -runs if context.version >= 2 else runs


def by_tag(pool: Pool, counts: Counter[int]) -> Counter[bytes]:
    """Counts by position in a pool of payloads, as `Tally` would keep them."""
    tags: Counter[bytes] = Counter()
    for position, count in counts.items():
        tags[pool[position][1][:TAG_BYTES]] += count
    return tags


def payloads(size: int) -> list[bytes]:
    """Incompressible, and the same in every process."""
    random = Random(0)
    return [
        random.randbytes(size) for _ in range(max(2, min(_PAYLOADS, _POOL_BYTES // (size or 1))))
    ]


def payload_pool(size: int, reads: float = 0.0) -> Pool:
    return [(_is_read(at, reads), payload) for at, payload in enumerate(payloads(size))]


def _is_read(position: int, share: float) -> bool:
    """Spreads that share of reads evenly."""
    return int((position + 1) * share) > int(position * share)


def key_name(number: int) -> str:
    return f"pbftnet-bench/{number:07}"


def puts(keys: int, size: int) -> Iterator[list[Any]]:
    values = payloads(size)
    return (["put", key_name(number), values[number % len(values)]] for number in range(keys))


def put_pool(keys: int, size: int, reads: float = 0.0) -> Pool:
    """A put, or for the share `reads` a get, for every key, in random order."""
    order, values = list(range(keys)), payloads(size)
    Random(0).shuffle(order)
    # Built in the order of use, so that a large pool costs the generator no cache misses.
    return [
        (True, ("get", key)) if _is_read(at, reads) else (False, ("put", key, value))
        for at, (key, value) in enumerate(zip(map(key_name, order), cycle(values)))
    ]


def workload_pool(workload: Workload, count: int = 65_536) -> tuple[Pool, int]:
    """The pool, and the mean size of its requests."""
    pool: Pool = []
    random, encode, size = Random(0), new_encoder(), 0
    while len(pool) < count and size < _POOL_BYTES:
        try:
            drawn = workload(random)
            pool.append((True, drawn.request) if isinstance(drawn, Read) else (False, drawn))
            size += len(encode(pool[-1][1]))
        except Exception as error:
            raise pbftnet.ConfigError(
                f"the workload failed: {error!r}. It is called as function(random), and returns a "
                "request or a pbftnet.simulation.Read."
            ) from error
    return pool, size // len(pool)
