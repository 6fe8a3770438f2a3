"""Getting one transaction confirmed, through lost replies, rising fees, outages and reorgs.

A transaction is known by the hashes of its signed versions, never by what the node answered when it
was sent. Every call of the contracts is harmless to repeat, so if its nonce goes to another
transaction, such as one from a second process with the same key, it simply starts again.
"""

import asyncio
import logging
import re
from dataclasses import dataclass
from typing import Any

from eth_utils import keccak

from pbftnet_chain.errors import (
    ChainError,
    ChainUnavailable,
    OutOfFunds,
    Reverted,
    RpcError,
    Unconfirmed,
)
from pbftnet_chain.evm.client import Chain
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.units import format_amount, parse_address

SEND_TIMEOUT_S = 3600.0
MAX_FAILED_RUNS = 3
# A provider's servers lag behind each other, so a nonce can show as used before its receipt does.
RECEIPT_POLLS = 5
# An upload that others overtake may fill two more storage slots than it did in the estimate.
GAS_MARGIN = 60_000
# How nodes refuse a transaction that waiting or a higher fee will sort out. No codes are agreed.
PASSING_REFUSAL = re.compile(r"nonce|underpriced|base ?fee|fee ?too ?low|\bfull|replace", re.I)
ALREADY_HELD = re.compile(r"\bknown|already", re.I)

logger = logging.getLogger("pbftnet_chain.transactions")


@dataclass(frozen=True)
class Receipt:
    hash: str
    block: int
    block_hash: str
    succeeded: bool
    gas_used: int
    created: str | None
    logs: list[dict[str, Any]]


class Transaction:
    def __init__(self, chain: Chain, key: ChainKey, to: str | None, data: bytes, value: int = 0):
        self._chain = chain
        self._key = key
        self._target = {"to": to} if to else {}
        self._data = data
        self._value = value
        self._hashes: list[str] = []

    async def send(self, *, confirm: bool = True, timeout: float = SEND_TIMEOUT_S) -> Receipt:
        """Without `confirm`, return once it is in a block, which a reorg may yet undo."""
        try:
            async with asyncio.timeout(timeout):
                return await self._see_through(confirm)
        except TimeoutError:
            raise Unconfirmed(
                f"transaction {' or '.join(self._hashes[-3:]) or 'not sent'}: not confirmed within "
                f"{timeout:g} s. It may yet take effect, so look before you repeat it."
            ) from None

    async def _see_through(self, confirm: bool) -> Receipt:
        failures = 0
        while True:
            try:
                async with self._chain.account_locks[self._key.address]:
                    receipt = await self._receipt() or await self._get_mined()
                if receipt and not receipt.succeeded:
                    # Another transaction came between. The next estimate gives the reason.
                    self._hashes.remove(receipt.hash)
                    if (failures := failures + 1) == MAX_FAILED_RUNS:
                        raise Reverted(f"transaction {receipt.hash} failed in its block")
                elif receipt and (not confirm or await self._is_confirmed(receipt)):
                    return receipt
            except ChainUnavailable, RpcError:
                # Giving up while a version may be in flight would leave the outcome unknown.
                if not self._hashes:
                    raise
            await asyncio.sleep(self._chain.poll_seconds)

    async def _get_mined(self) -> Receipt | None:
        """None if another transaction took the nonce."""
        # Not the pending count: this then replaces whatever an earlier run left stuck.
        nonce = await self._next_nonce()
        try:
            gas = await self._estimate()
        except Reverted, OutOfFunds:
            # An earlier version may have been mined a moment ago, and be the cause.
            if receipt := await self._receipt():
                return receipt
            raise
        loop = asyncio.get_running_loop()
        fee = tip = 0
        offered_in = None
        while True:
            block = await self._chain.block("latest")
            # While no blocks come, a higher offer buys nothing, and is paid in full once they do.
            if block["number"] != offered_in:
                fee, tip = await self._outbid(block, fee, tip)
            is_turned_down = await self._broadcast(nonce, gas, fee, tip)
            offered_in = None if is_turned_down else block["number"]
            bump_at = loop.time() + self._chain.settings.bump_seconds
            while True:
                if receipt := await self._receipt():
                    return receipt
                if await self._next_nonce() != nonce:
                    return await self._late_receipt()
                if loop.time() >= bump_at:
                    break
                await asyncio.sleep(self._chain.poll_seconds)

    async def _next_nonce(self) -> int:
        return await self._chain.rpc.quantity(
            "eth_getTransactionCount", self._key.address, "latest"
        )

    async def _estimate(self) -> int:
        call = {"from": self._key.address, "data": "0x" + self._data.hex()} | self._target
        try:
            # On the pending block, this transaction's own earlier version could make it revert.
            gas = await self._chain.rpc.quantity(
                "eth_estimateGas", call | {"value": hex(self._value)}, "latest"
            )
        except RpcError:
            await self._check_balance(self._value + 1)
            raise
        return gas + gas // 8 + GAS_MARGIN

    async def _outbid(self, block: dict[str, Any], fee: int, tip: int) -> tuple[int, int]:
        """Today's price, and a quarter above the last offer, since nodes ask for a tenth more."""
        if "baseFeePerGas" not in block:
            raise ChainError("this chain has no EIP-1559 fees, so it is too old for the contracts.")
        tip = max(await self._chain.rpc.quantity("eth_maxPriorityFeePerGas"), tip * 5 // 4 + 1)
        fee = max(2 * int(block["baseFeePerGas"], 16) + tip, fee * 5 // 4 + 1)
        ceiling = int(self._chain.settings.max_fee_gwei * 10**9)
        if fee > ceiling:
            logger.warning("fees are held at max_fee_gwei, so a transaction may have to wait")
        return min(fee, ceiling), min(tip, ceiling)

    async def _broadcast(self, nonce: int, gas: int, fee: int, tip: int) -> bool:
        """True if the node turns it down for now, as when another holds its nonce."""
        raw = self._key.sign_transaction(
            {
                "chainId": self._chain.id,
                "nonce": nonce,
                "gas": gas,
                "maxFeePerGas": fee,
                "maxPriorityFeePerGas": tip,
                "value": self._value,
                "data": self._data,
                **self._target,
            }
        )
        hash = "0x" + keccak(raw).hex()
        is_new = hash not in self._hashes
        if is_new:
            self._hashes.append(hash)
        try:
            await self._chain.rpc.request("eth_sendRawTransaction", "0x" + raw.hex())
        except RpcError as error:
            if PASSING_REFUSAL.search(str(error)):
                return True
            if ALREADY_HELD.search(str(error)):
                return False
            # A repeat after a lost reply can be refused for any reason, and an earlier version
            # can still be mined. Only a first version that is in no block has surely failed.
            if is_new and len(self._hashes) == 1 and not await self._receipt():
                self._hashes.clear()
                await self._check_balance(self._value + gas * fee)
                raise
            logger.warning("%s", error)
        else:
            if is_new and self._chain.confirmations != 0:
                logger.info("sent transaction %s; confirming it can take minutes", hash)
        return False

    async def _check_balance(self, needed: int) -> None:
        if (held := await self._chain.balance(self._key.address)) < needed:
            raise OutOfFunds(
                f"{self._key.address} holds {format_amount(held)}, and this transaction needs "
                f"at least {format_amount(needed)}. Send it some money."
            )

    async def _receipt(self) -> Receipt | None:
        for hash in reversed(self._hashes):
            found = await self._chain.rpc.request("eth_getTransactionReceipt", hash)
            if found and found["blockNumber"]:
                return Receipt(
                    hash=hash,
                    block=int(found["blockNumber"], 16),
                    block_hash=found["blockHash"],
                    succeeded=int(found["status"], 16) == 1,
                    gas_used=int(found["gasUsed"], 16),
                    created=found["contractAddress"] and parse_address(found["contractAddress"]),
                    logs=found["logs"],
                )
        return None

    async def _late_receipt(self) -> Receipt | None:
        for _ in range(RECEIPT_POLLS):
            if receipt := await self._receipt():
                return receipt
            await asyncio.sleep(self._chain.poll_seconds)
        return None

    async def _is_confirmed(self, receipt: Receipt) -> bool:
        if self._chain.confirmations == 0:
            return True
        if await self._chain.confirmed_number() < receipt.block:
            return False
        return bool((await self._chain.block(hex(receipt.block)))["hash"] == receipt.block_hash)
