"""A connection to one chain: reading what is confirmed, and paging through logs."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from pbftnet import ConfigError
from pbftnet_chain.errors import ChainError, ChainUnavailable, RpcError
from pbftnet_chain.evm.rpc import Rpc, open_rpc
from pbftnet_chain.settings import ChainSettings, Confirmations

DEVNET_CHAIN_ID = 31337
"""The devnet's, and anvil's."""
LOG_PAGE_BLOCKS = 10_000


class Chain:
    def __init__(self, rpc: Rpc, settings: ChainSettings, id: int) -> None:
        self.rpc = rpc
        self.settings = settings
        self.id = id
        self.is_devnet = id == DEVNET_CHAIN_ID
        default: Confirmations = 0 if self.is_devnet else "finalized"
        self.confirmations = default if settings.confirmations is None else settings.confirmations
        self.poll_seconds = 0.1 if self.is_devnet else 2.0
        self.account_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def confirmed_tag(self) -> str:
        """Names the newest confirmed block, with no request where the node has a word for it."""
        if self.confirmations == "finalized":
            return "finalized"
        return hex(await self.confirmed_number()) if self.confirmations else "latest"

    async def confirmed_number(self) -> int:
        if self.confirmations == "finalized":
            return int((await self.block("finalized"))["number"], 16)
        return max(0, await self.rpc.quantity("eth_blockNumber") - self.confirmations)

    async def confirmation_seconds(self) -> int:
        """How far the confirmed block is behind the latest, just now."""
        if self.confirmations == 0:
            return 0
        confirmed, latest = await self.block(await self.confirmed_tag()), await self.block("latest")
        return int(latest["timestamp"], 16) - int(confirmed["timestamp"], 16)

    async def block(self, tag: str) -> dict[str, Any]:
        block: dict[str, Any] | None = await self.rpc.request("eth_getBlockByNumber", tag, False)
        if block is None:
            raise ChainUnavailable(f"the chain at {self.rpc.host} has no block {tag} yet.")
        return block

    async def balance(self, address: str) -> int:
        return await self.rpc.quantity("eth_getBalance", address, "latest")

    async def fund(self, address: str, wei: int = 1000 * 10**18) -> None:
        """On the devnet or anvil, raise a balance to at least `wei`."""
        if not self.is_devnet:
            raise ChainError(f"only a devnet gives money away. Send some to {address}.")
        if await self.balance(address) < wei:
            await self.rpc.request("anvil_setBalance", address, hex(wei))

    async def logs(self, address: str, topics: list[str | None]) -> AsyncIterator[dict[str, Any]]:
        """Confirmed logs, oldest first. Providers cap the range, each at its own figure."""
        start, end = self.settings.first_block, await self.confirmed_number()
        page = LOG_PAGE_BLOCKS
        while start <= end:
            last = min(start + page - 1, end)
            span = {"fromBlock": hex(start), "toBlock": hex(last)}
            try:
                found = await self.rpc.request(
                    "eth_getLogs", span | {"address": address, "topics": topics}
                )
            except RpcError, ChainUnavailable:
                if last == start:
                    raise
                # Some providers refuse a range with an HTTP error. A real outage raises here.
                await self.rpc.request("eth_blockNumber")
                page = (last - start + 1) // 2
                continue
            for log in found:
                yield log
            start = last + 1


@contextlib.asynccontextmanager
async def open_chain(settings: ChainSettings) -> AsyncIterator[Chain]:
    """With `chain_id` set this makes no request, so it works during an outage."""
    async with open_rpc(settings.rpc) as rpc:
        yield Chain(rpc, settings, settings.chain_id or await rpc.quantity("eth_chainId"))


async def check_chain_id(chain: Chain) -> None:
    if (found := await chain.rpc.quantity("eth_chainId")) != chain.id:
        raise ConfigError(
            f"{chain.rpc.host} serves chain {found}, but the committee is on chain {chain.id}. "
            "Correct `rpc` under [chain]."
        )
