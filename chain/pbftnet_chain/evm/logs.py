"""Searching the logs, in pages as large as the provider allows."""

from collections.abc import AsyncIterator
from typing import Any

from eth_typing import ChecksumAddress, HexStr
from web3 import AsyncWeb3
from web3.types import FilterParams, LogReceipt

from pbftnet_chain.errors import ChainUnavailable, RpcError

PAGE_BLOCKS = (10_000, 5000, 2000, 1000, 500, 200, 100, 50, 20, 10, 5, 2, 1)
"""Providers cap the range at round figures, which these meet exactly."""


class Logs:
    def __init__(self, web3: AsyncWeb3[Any]) -> None:
        self._web3 = web3
        self._step = 0

    async def search(
        self, address: ChecksumAddress, topics: list[HexStr], first: int, last: int
    ) -> AsyncIterator[LogReceipt]:
        """Oldest first."""
        # One size above the last search's, which a passing error may have made too small.
        step = self._step = max(0, self._step - 1)
        while first <= last:
            end = min(first + PAGE_BLOCKS[step] - 1, last)
            wanted = FilterParams(address=address, topics=topics, fromBlock=first, toBlock=end)
            try:
                found = await self._web3.eth.get_logs(wanted)
            except RpcError, ChainUnavailable:
                if end == first:
                    raise
                # Some providers refuse a range with an HTTP error. A real outage raises here.
                await self._web3.eth.block_number
                step = self._step = sum(blocks > end - first for blocks in PAGE_BLOCKS)
                continue
            for log in found:
                yield log
            first = end + 1
