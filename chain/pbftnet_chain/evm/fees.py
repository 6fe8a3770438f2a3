"""How much gas a transaction gets, and what it offers for it."""

import logging
from typing import NamedTuple

from pbftnet_chain.errors import ChainError, Reverted
from pbftnet_chain.evm.client import Chain

MAX_TRANSACTION_GAS = 2**24
"""EIP-7825's cap."""
# An upload that others overtake may fill two more storage slots than it did in the estimate.
GAS_MARGIN = 60_000

logger = logging.getLogger("pbftnet_chain.fees")


class Offer(NamedTuple):
    """Wei for a unit of gas: the most in all, and the part of it for the block's builder."""

    fee: int = 0
    tip: int = 0


async def estimate_gas(chain: Chain, call: dict[str, str], block: int) -> int:
    """With a margin. Raises `Reverted` only if the call really fails in that block."""
    async for _ in chain.while_lagging():
        try:
            gas = await chain.rpc.quantity("eth_estimateGas", call, hex(block))
            break
        except Reverted as error:
            # Some nodes estimate on a block of their own choice. A call heeds the number.
            refusal = error
            await chain.rpc.request("eth_call", call, hex(block))
            block = await chain.heads.latest()
    else:
        raise refusal
    # An estimate above a cap shows that this chain has none, or that no margin would help.
    caps = (MAX_TRANSACTION_GAS, int((await chain.block(block))["gasLimit"], 16))
    return min([gas + gas // 8 + GAS_MARGIN, *(cap for cap in caps if cap >= gas)])


async def outbid(chain: Chain, last: Offer, block: int) -> Offer:
    """Today's price, and a quarter above the last offer, since nodes ask for a tenth more."""
    if (base_fee := (await chain.block(block)).get("baseFeePerGas")) is None:
        raise ChainError("this chain has no EIP-1559 fees, so it is too old for the contracts.")
    tip = max(await chain.rpc.quantity("eth_maxPriorityFeePerGas"), last.tip * 5 // 4 + 1)
    fee = max(2 * int(base_fee, 16) + tip, last.fee * 5 // 4 + 1)
    ceiling = int(chain.settings.max_fee_gwei * 10**9)
    if fee > ceiling:
        logger.warning("fees are held at max_fee_gwei, so a transaction may have to wait")
    return Offer(min(fee, ceiling), min(tip, ceiling))
