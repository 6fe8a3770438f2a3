"""A connection to one chain."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from web3 import AsyncWeb3
from web3.constants import CHECKSUM_ADDRESSS_ZERO as NOBODY
from web3.constants import HASH_ZERO

from pbftnet import ConfigError
from pbftnet_chain.errors import ChainError, ChainUnavailable
from pbftnet_chain.evm.heads import Heads
from pbftnet_chain.evm.logs import Logs
from pbftnet_chain.evm.rpc import MAX_LAG_S, Rpc, open_rpc
from pbftnet_chain.settings import ChainSettings, Confirmations

DEVNET_CHAIN_ID = 31337
"""The devnet's, and anvil's."""
DEVNET_CONFIRMATIONS = 0


class Chain:
    """A connection, from `open_chain`. `web3` is an `AsyncWeb3` on it, for anything else."""

    def __init__(self, rpc: Rpc, settings: ChainSettings, id: int) -> None:
        self.rpc = rpc
        # The stock middleware would ask for the chain's id at every call, and look names up in ENS.
        self.web3 = AsyncWeb3(rpc, middleware=[])
        self.settings = settings
        self.id = id
        self.is_devnet = id == DEVNET_CHAIN_ID
        usual = DEVNET_CONFIRMATIONS if self.is_devnet else None
        self.heads = Heads(rpc, usual if settings.confirmations is None else settings.confirmations)
        self.logs = Logs(self.web3)
        self.poll_seconds = 0.1 if self.is_devnet else 2.0
        self.account_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.bindings: dict[str, Any] = {}
        """web3's contract classes by name, since each takes milliseconds to build."""
        self._blocks_by_time: dict[int, int] = {}
        self._is_readable = False

    @property
    def confirmations(self) -> Confirmations:
        return self.heads.confirmations

    async def check_readable(self, *, logs: bool = False) -> None:
        """Raises unless the outcome of a transaction could be read here, once it is confirmed."""
        if not self._is_readable:
            await check_chain_id(self)
            await self.heads.read_confirmed(lambda block: self.web3.eth.call({"to": NOBODY}, block))
            await self.rpc.request("eth_getTransactionReceipt", HASH_ZERO)
            self._is_readable = True
        if logs:
            block = await self.heads.confirmed()
            await anext(self.logs.search(NOBODY, [], block, block), None)

    async def confirmation_seconds(self) -> int:
        """How far the confirmed block is behind the latest, just now."""
        await self.check_readable()
        if self.confirmations == 0:
            return 0
        confirmed = await self._time_of(await self.heads.confirmed())
        return await self._time_of(await self.heads.latest()) - confirmed

    async def block(self, which: int | str, *, full: bool = False) -> dict[str, Any]:
        """As the node gives it. web3 would refuse the long `extraData` of some chains' blocks."""
        tag = hex(which) if isinstance(which, int) else which
        async for _ in self.while_lagging():
            if block := await self.rpc.request("eth_getBlockByNumber", tag, full):
                return dict(block)
        raise ChainUnavailable(f"the chain at {self.rpc.host} has no block {which} yet.")

    async def block_at(self, time: int) -> int:
        """The first block at or after that Unix time, or the latest if there is none yet.

        Contracts record times, because on some rollups `block.number` is another chain's.
        """
        if (known := self._blocks_by_time.get(time)) is not None:
            return known
        # Backwards from the end, since a node may have dropped its oldest blocks.
        late, stride = await self.heads.latest(), 16
        while (early := max(-1, late - stride)) >= 0 and await self._time_of(early) >= time:
            late, stride = early, 8 * stride
        while late - early > 1:
            middle = (early + late) // 2
            early, late = (early, middle) if await self._time_of(middle) >= time else (middle, late)
        if late < await self.heads.confirmed():
            self._blocks_by_time[time] = late
        return late

    async def gas_price(self) -> int:
        """Wei for a unit of gas, just now."""
        return await self.web3.eth.gas_price

    async def balance(self, address: str, block: int | None = None) -> int:
        block = await self.heads.latest() if block is None else block
        return await self.rpc.quantity("eth_getBalance", address, hex(block))

    async def has_code(self, address: str) -> bool:
        block = hex(await self.heads.latest())
        return bool(await self.rpc.request("eth_getCode", address, block) != "0x")

    async def fund(self, address: str, wei: int = 1000 * 10**18) -> None:
        """On the devnet or anvil, raise a balance to at least `wei`."""
        if not self.is_devnet:
            raise ChainError(f"only a devnet gives money away. Send some to {address}.")
        if await self.balance(address) < wei:
            await self.rpc.request("anvil_setBalance", address, hex(wei))
            async for _ in self.while_lagging():
                if await self.balance(address):
                    return

    async def while_lagging(self) -> AsyncIterator[None]:
        """Turns for asking again, for as long as a provider's server may be behind."""
        deadline = asyncio.get_running_loop().time() + MAX_LAG_S
        yield
        while asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(self.poll_seconds)
            yield

    async def _time_of(self, block: int) -> int:
        return int((await self.block(block))["timestamp"], 16)


@contextlib.asynccontextmanager
async def open_chain(settings: ChainSettings) -> AsyncIterator[Chain]:
    """With `chain_id` set this makes no request, so it works during an outage."""
    async with open_rpc(settings.rpc) as rpc:
        yield Chain(rpc, settings, settings.chain_id or await rpc.quantity("eth_chainId"))


async def check_chain_id(chain: Chain) -> None:
    if (found := await chain.web3.eth.chain_id) != chain.id:
        raise ConfigError(
            f"{chain.rpc.host} serves chain {found}, but the committee is on chain {chain.id}. "
            "Correct `rpc` under [chain]."
        )
