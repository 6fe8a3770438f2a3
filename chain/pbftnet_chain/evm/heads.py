"""Which block is the latest, and which is confirmed.

A provider spreads requests over servers that lag behind each other. So every read names its block
by number, and these numbers do not go back: a server that is behind then fails and is asked again,
instead of answering from the past.
"""

import logging
import re
import time
from collections.abc import Awaitable, Callable

from pbftnet_chain.errors import RpcError
from pbftnet_chain.evm.rpc import MAX_LAG_S, Rpc
from pbftnet_chain.settings import Confirmations

FALLBACK_DEPTH = 64
"""The two epochs that Ethereum takes to finalize, and half of the states that geth keeps."""
LEAST_FALLBACK_DEPTH = 16
SLOW_READ_BLOCKS = 32
STATE_PRUNED = re.compile(r"trie node|prun|archiv|historical|\bstate\b", re.IGNORECASE)

logger = logging.getLogger("pbftnet_chain.heads")


class _HighWater:
    """The highest number seen lately. It lets go in the end, since a chain can also get shorter."""

    def __init__(self) -> None:
        self._number = 0
        self._until = 0.0

    def raise_to(self, number: int) -> int:
        if number >= self._number or time.monotonic() > self._until:
            self._number, self._until = number, time.monotonic() + MAX_LAG_S
        return self._number


class Heads:
    def __init__(self, rpc: Rpc, confirmations: Confirmations | None) -> None:
        """With None, it takes the finalized block, or else a depth that the provider can serve."""
        self._rpc = rpc
        self._may_fall_back = confirmations is None
        self._knows_finalized = False
        self.confirmations: Confirmations = "finalized" if confirmations is None else confirmations
        self.forget()

    def forget(self) -> None:
        """For a chain that has been wound back on purpose."""
        self._latest, self._finalized = _HighWater(), _HighWater()

    def saw(self, block: int) -> None:
        self._latest.raise_to(block)

    async def latest(self) -> int:
        return self._latest.raise_to(await self._rpc.quantity("eth_blockNumber"))

    async def confirmed(self) -> int:
        if self.confirmations != "finalized":
            depth = self.confirmations
            return max(0, await self.latest() - depth)
        # Twice, so that one stray error does not settle for less than finality.
        for _ in range(2):
            try:
                block = await self._rpc.request("eth_getBlockByNumber", "finalized", False)
            except RpcError:
                if self._knows_finalized:
                    raise
                block = None
            if block:
                self._knows_finalized = True
                return self._finalized.raise_to(int(block["number"], 16))
            await self.latest()
        if self._knows_finalized:
            raise RpcError(f"{self._rpc.host} names no finalized block just now.")
        self._fall_back("finalized", "names no finalized block")
        return await self.confirmed()

    async def read_confirmed[Result](self, read: Callable[[int], Awaitable[Result]]) -> Result:
        """`read` needs the state of the block that it is given, which a node may have pruned."""
        while True:
            tried = self.confirmations
            block = await self.confirmed()
            try:
                return await read(block)
            except RpcError as error:
                if tried == 0 or not STATE_PRUNED.search(str(error)):
                    raise
                behind = await self.latest() - block
                # If the chain has run far ahead since, the request was only slow.
                if tried == "finalized" or behind <= tried + SLOW_READ_BLOCKS:
                    self._fall_back(tried, f"keeps no state {behind} blocks back")

    def _fall_back(self, tried: Confirmations, lack: str) -> None:
        if tried != self.confirmations:
            return  # Another reader has got there first.
        depth = FALLBACK_DEPTH if tried == "finalized" else tried // 2
        if not self._may_fall_back or depth < LEAST_FALLBACK_DEPTH:
            raise RpcError(
                f"{self._rpc.host} {lack}, so nothing confirmed can be read from it. Use another "
                "provider, or set `confirmations` under [chain] to a depth that it serves."
            )
        self.confirmations = depth
        logger.warning(
            "%s %s, so a block counts as confirmed once %d follow it. To choose for yourself, set "
            "`confirmations` under [chain].",
            *(self._rpc.host, lack, depth),
        )
