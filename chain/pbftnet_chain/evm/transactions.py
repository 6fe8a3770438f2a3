"""Getting one transaction confirmed, through lost replies, rising fees, outages and reorgs.

A transaction is known by the hashes of its signed versions, never by what the node answered when it
was sent. It takes a new nonce only once the blocks show that another transaction has used its last,
such as one from a second process with the same key.
"""

import asyncio
import logging
import re
from dataclasses import dataclass

from eth_typing import HexStr
from eth_utils import keccak
from web3.exceptions import TransactionNotFound
from web3.types import LogReceipt

from pbftnet_chain.errors import ChainUnavailable, OutOfFunds, Reverted, RpcError, Unconfirmed
from pbftnet_chain.evm.client import Chain
from pbftnet_chain.evm.fees import Offer, estimate_gas, outbid
from pbftnet_chain.evm.journal import Journal, Sent
from pbftnet_chain.evm.rpc import MAX_LAG_S
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.units import format_amount

SEND_TIMEOUT_S = 3600.0
# How long a transaction that is out there is followed while every request fails.
OUTAGE_PATIENCE_S = 300.0
REFUSAL_PATIENCE_S = 15.0
MAX_FAILED_RUNS = 3
MAX_SEARCHED_BLOCKS = 64
# How nodes refuse a transaction. No codes are agreed.
PASSING_REFUSAL = re.compile(r"nonce|underpriced|base ?fee|fee ?too ?low|\bfull|replace", re.I)
ALREADY_HELD = re.compile(r"\bknown|already", re.I)
NEVER_VALID = re.compile(r"gas limit|intrinsic gas|configured cap|oversized|chain ?id", re.I)

logger = logging.getLogger("pbftnet_chain.transactions")


@dataclass(frozen=True)
class Receipt:
    """A transaction in its block. `created` is the address of the contract that it deployed."""

    hash: str
    block: int
    block_hash: str
    succeeded: bool
    gas_used: int
    created: str | None
    logs: list[LogReceipt]


@dataclass
class _Bid:
    """The attempt on one nonce."""

    nonce: int
    gas: int
    offer: Offer
    stands_until: int
    """The last block in which there is no point in raising the offer."""
    is_held: bool = False
    is_delivered: bool = False
    next_offer_at: float = 0.0


class Transaction:
    def __init__(
        self,
        chain: Chain,
        key: ChainKey,
        to: str | None,
        data: bytes,
        value: int = 0,
        journal: Journal | None = None,
    ) -> None:
        self._chain = chain
        self._key = key
        self._value = value
        self._fields = {"data": "0x" + data.hex(), "value": hex(value)} | ({"to": to} if to else {})
        self._journal = journal
        name = keccak(text=f"{chain.id} {key.address} {sorted(self._fields.items())}").hex()
        self._sent = journal.entry(name) if journal else Sent()
        self._bid: _Bid | None = None
        self._seen_in: int | None = None
        """The block that used the nonce."""
        self._missed_since: float | None = None
        self._failing_since: float | None = None

    async def send(self, *, confirm: bool = True, timeout: float = SEND_TIMEOUT_S) -> Receipt:
        """Without `confirm`, return once it is in a block, which a reorg may yet undo."""
        await self._chain.check_readable(logs=self._value > 0)
        try:
            async with asyncio.timeout(timeout):
                return await self._see_through(confirm)
        except TimeoutError:
            raise self._unconfirmed(f"it was not confirmed within {timeout:g} s.") from None

    async def _see_through(self, confirm: bool) -> Receipt:
        failures = 0
        while True:
            try:
                async with self._chain.account_locks[self._key.address]:
                    receipt = await self._get_mined()
                if not receipt.succeeded:
                    # Another transaction came between. The next estimate gives the reason.
                    self._sent.hashes.remove(receipt.hash)
                    self._seen_in = receipt.block
                    if (failures := failures + 1) == MAX_FAILED_RUNS:
                        raise Reverted(f"transaction {receipt.hash} failed in its block")
                elif not confirm or await self._is_confirmed(receipt):
                    return receipt
                self._failing_since = None
            except (ChainUnavailable, RpcError) as error:
                if not self._sent.hashes:
                    raise
                self._bear(error)
            await asyncio.sleep(self._chain.poll_seconds)

    def _bear(self, error: ChainUnavailable | RpcError) -> None:
        """Giving up while a version may be in flight leaves the outcome unknown, so not at once."""
        now = asyncio.get_running_loop().time()
        if self._failing_since is None:
            self._failing_since = now
            logger.warning("still following transaction %s, but %s", self._sent.hashes[-1], error)
        patience = REFUSAL_PATIENCE_S if isinstance(error, RpcError) else OUTAGE_PATIENCE_S
        if now - self._failing_since >= patience:
            raise self._unconfirmed(str(error)) from error

    def _unconfirmed(self, cause: str) -> Unconfirmed:
        return Unconfirmed(
            f"transaction {' or '.join(self._sent.hashes[-3:]) or '(not sent)'}: {cause} "
            "It may yet take effect. Running the same command again does not pay twice."
        )

    async def _get_mined(self) -> Receipt:
        while not (receipt := await self._receipt()):
            head = await self._chain.heads.latest()
            # Not the pending count: this then replaces whatever an earlier run left stuck.
            nonce = await self._chain.rpc.quantity(
                "eth_getTransactionCount", self._key.address, hex(head)
            )
            is_used = self._sent.hashes and nonce > self._sent.nonce
            if (is_used and not await self._is_displaced(head)) or not await self._offer(
                nonce, head
            ):
                self._failing_since = None
                await asyncio.sleep(self._chain.poll_seconds)
        self._bid = None
        return receipt

    async def _is_displaced(self, head: int) -> bool:
        """Whether it was another transaction that used the nonce.

        A missing receipt proves nothing: the server that is asked for it may be behind.
        """
        sent, mine = self._sent, (self._key.address.lower(), self._sent.nonce)
        unsearched = range(max(sent.searched, head - MAX_SEARCHED_BLOCKS) + 1, head + 1)
        for number in [self._seen_in] if self._seen_in else unsearched:
            for found in (await self._chain.block(number, full=True))["transactions"]:
                if (found["from"].lower(), int(found.get("nonce", "-1"), 16)) == mine:
                    self._seen_in = number
                    return found["hash"] not in sent.hashes
            sent.searched, self._seen_in = number, None
        # It went in a block that was not searched, whose receipts every server will have in time.
        now = asyncio.get_running_loop().time()
        self._missed_since = self._missed_since or now
        return now - self._missed_since > MAX_LAG_S

    async def _offer(self, nonce: int, head: int) -> bool:
        """Send a version with this nonce, which is free at `head`, if one is due."""
        bid, now = self._bid, asyncio.get_running_loop().time()
        if bid is None or bid.nonce != nonce:
            bid = self._bid = await self._open_bid(nonce, head)
        elif now >= bid.next_offer_at and bid.is_delivered and head > bid.stands_until:
            bid.offer, bid.is_delivered = await outbid(self._chain, bid.offer, head), False
        self._sent.nonce, self._sent.searched = nonce, head
        self._seen_in = self._missed_since = None
        if now < bid.next_offer_at:
            return False
        # While no blocks come, a higher offer buys nothing, and is paid in full once they do.
        bid.stands_until = head if await self._broadcast(bid) else -1
        bid.is_delivered, bid.next_offer_at = True, now + self._chain.settings.bump_seconds
        return True

    async def _open_bid(self, nonce: int, head: int) -> _Bid:
        chain = self._chain
        held = await chain.balance(self._key.address, head)
        try:
            gas = await estimate_gas(chain, self._fields | {"from": self._key.address}, head)
        except RpcError:
            self._check_funds(held, self._value + 1)
            raise
        offer = await outbid(chain, Offer(), head)
        self._check_funds(held, self._value + gas * offer.fee)
        return _Bid(nonce, gas, offer, head)

    def _check_funds(self, held: int, needed: int) -> None:
        if held < needed:
            raise OutOfFunds(
                f"{self._key.address} holds {format_amount(held)}, and this transaction needs "
                f"at least {format_amount(needed)}. Send it some money."
            )

    async def _broadcast(self, bid: _Bid) -> bool:
        """False if the node turns it down for now, as when another holds its nonce."""
        raw = self._key.sign_transaction(
            {
                "chainId": self._chain.id,
                "nonce": bid.nonce,
                "gas": bid.gas,
                "maxFeePerGas": bid.offer.fee,
                "maxPriorityFeePerGas": bid.offer.tip,
                **self._fields,
            }
        )
        hash, hashes = "0x" + keccak(raw).hex(), self._sent.hashes
        if is_new := hash not in hashes:
            hashes.append(hash)
            if self._journal:
                self._journal.save()
        try:
            await self._chain.web3.eth.send_raw_transaction(raw)
        except RpcError as error:
            if PASSING_REFUSAL.search(str(error)):
                return False
            if not ALREADY_HELD.search(str(error)):
                self._refused(bid, hash, error)
                return True
        if is_new and self._chain.confirmations != 0:
            logger.info("sent transaction %s; confirming it can take minutes", hash)
        bid.is_held = True
        return True

    def _refused(self, bid: _Bid, hash: str, error: RpcError) -> None:
        if bid.is_held:
            logger.warning("an earlier offer stands, but %s", error)
            return
        # After any other refusal it can still be mined: a provider may have passed it on.
        if NEVER_VALID.search(str(error)):
            self._sent.hashes.remove(hash)
        raise error

    async def _receipt(self) -> Receipt | None:
        for hash in reversed(self._sent.hashes):
            try:
                found = await self._chain.web3.eth.get_transaction_receipt(HexStr(hash))
            except TransactionNotFound:
                continue
            # Some rollups give a receipt before the block is sealed.
            if found["blockNumber"] and any(found["blockHash"] or b""):
                self._chain.heads.saw(found["blockNumber"])
                return Receipt(
                    hash=hash,
                    block=found["blockNumber"],
                    block_hash=found["blockHash"].to_0x_hex(),
                    succeeded=found["status"] == 1,
                    gas_used=found["gasUsed"],
                    created=found["contractAddress"],
                    logs=found["logs"],
                )
        return None

    async def _is_confirmed(self, receipt: Receipt) -> bool:
        if self._chain.confirmations == 0:
            return True
        if await self._chain.heads.confirmed() < receipt.block:
            return False
        return bool((await self._chain.block(receipt.block))["hash"] == receipt.block_hash)
