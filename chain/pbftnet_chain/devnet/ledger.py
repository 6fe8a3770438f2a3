"""Blocks and their states, in memory. Each transaction is mined at once, in a block of its own.

py-evm's `Chain` wants every block a second later than the last, so a busy devnet would run ahead of
the clock and deadlines would pass early. This uses only its state machine.
"""

import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from eth.abc import ComputationAPI, SignedTransactionAPI
from eth.constants import BLANK_ROOT_HASH, CREATE_CONTRACT_ADDRESS, ZERO_ADDRESS, ZERO_HASH32
from eth.db.atomic import AtomicDB
from eth.exceptions import Revert
from eth.vm.execution_context import ExecutionContext
from eth.vm.forks.cancun import CancunVM
from eth.vm.forks.cancun.state import CancunState
from eth.vm.spoof import SpoofTransaction
from eth_typing import Address, BlockNumber, Hash32
from eth_utils import ValidationError, keccak

from pbftnet_chain.evm.client import DEVNET_CHAIN_ID
from pbftnet_chain.evm.fees import MAX_TRANSACTION_GAS

GAS_LIMIT = 30_000_000
BASE_FEE = 10**9
CACHED_CALLS = 256


class ExecutionFailed(Exception):
    def __init__(self, computation: ComputationAPI) -> None:
        super().__init__(repr(computation.error))
        self.revert_data = computation.output if isinstance(computation.error, Revert) else None


@dataclass(frozen=True)
class Mined:
    transaction: SignedTransactionAPI
    succeeded: bool
    gas_used: int
    created: Address | None
    logs: tuple[tuple[bytes, tuple[int, ...], bytes], ...]


@dataclass(frozen=True)
class Block:
    number: int
    hash: bytes
    parent_hash: bytes
    timestamp: int
    state_root: Hash32
    mined: Mined | None = field(default=None, compare=False)


class Ledger:
    def __init__(self) -> None:
        self._db = AtomicDB()
        self.seconds_ahead = 0
        self.blocks = [Block(0, keccak(b"genesis"), ZERO_HASH32, int(time.time()), BLANK_ROOT_HASH)]
        self.blocks_by_transaction: dict[bytes, Block] = {}
        # Many pollers ask the same question of the same block.
        self.call = lru_cache(CACHED_CALLS)(self._call)

    @property
    def head(self) -> Block:
        return self.blocks[-1]

    def now(self) -> int:
        return max(int(time.time()) + self.seconds_ahead, self.head.timestamp)

    def state(self, block: Block) -> CancunState:
        return self._state(block.state_root, block.number, block.timestamp, base_fee=0)

    def mine_empty(self) -> None:
        self._append(self.now(), self.head.state_root)

    def set_balance(self, address: Address, wei: int) -> None:
        state = self.state(self.head)
        state.set_balance(address, wei)
        state.persist()
        self._append(self.now(), state.state_root)

    def mine(self, raw: bytes) -> bytes:
        transaction = CancunVM.get_transaction_builder().decode(raw)
        transaction.validate()
        now = self.now()
        state = self._state(self.head.state_root, self.head.number + 1, now, BASE_FEE)
        self._check(transaction, state)
        computation = state.apply_transaction(transaction)
        state.persist()
        spent = transaction.gas - computation.get_gas_remaining()
        refund = state.get_transaction_executor().calculate_gas_refund(computation, spent)  # type: ignore[attr-defined]
        creates = transaction.to == CREATE_CONTRACT_ADDRESS
        mined = Mined(
            transaction,
            succeeded=computation.is_success,
            gas_used=spent - refund,
            created=computation.msg.storage_address if creates else None,
            logs=computation.get_log_entries(),
        )
        self._append(now, state.state_root, mined)
        self.blocks_by_transaction[transaction.hash] = self.head
        return transaction.hash

    def estimate_gas(
        self, block: Block, sender: Address, to: Address, value: int, data: bytes
    ) -> int:
        state = self._state(block.state_root, block.number + 1, self.now(), base_fee=0)
        computation = _rehearse(state, sender, to, value, data)
        # An inner call gets only 63/64 of what is left, and a transfer needs its stipend.
        used = GAS_LIMIT - computation.get_gas_remaining()
        return max(used, min(used * 17 // 16 + 2300, MAX_TRANSACTION_GAS))

    def _call(self, block: Block, sender: Address, to: Address, value: int, data: bytes) -> bytes:
        return _rehearse(self.state(block), sender, to, value, data).output

    def _check(self, transaction: SignedTransactionAPI, state: CancunState) -> None:
        """In geth's words, which clients look for."""
        if transaction.chain_id != DEVNET_CHAIN_ID:
            raise ValidationError("invalid chain id")
        if transaction.gas > MAX_TRANSACTION_GAS:
            raise ValidationError(f"transaction gas limit too high (cap: {MAX_TRANSACTION_GAS})")
        nonce = state.get_nonce(transaction.sender)
        if transaction.nonce != nonce:
            raise ValidationError(f"nonce too {'low' if transaction.nonce < nonce else 'high'}")
        cost = transaction.gas * transaction.max_fee_per_gas + transaction.value
        if state.get_balance(transaction.sender) < cost:
            raise ValidationError("insufficient funds for gas * price + value")

    def _append(self, timestamp: int, state_root: Hash32, mined: Mined | None = None) -> None:
        parent = self.head
        hash = keccak(parent.hash + state_root + timestamp.to_bytes(8))
        self.blocks.append(
            Block(parent.number + 1, hash, parent.hash, timestamp, state_root, mined)
        )

    def _state(self, root: Hash32, number: int, timestamp: int, base_fee: int) -> CancunState:
        context = ExecutionContext(
            coinbase=ZERO_ADDRESS,
            timestamp=timestamp,
            block_number=BlockNumber(number),
            difficulty=0,
            mix_hash=ZERO_HASH32,
            gas_limit=GAS_LIMIT,
            prev_hashes=(Hash32(self.blocks[n].hash) for n in range(number - 1, -1, -1)),
            chain_id=DEVNET_CHAIN_ID,
            base_fee_per_gas=base_fee,
            excess_blob_gas=0,
        )
        return CancunState(self._db, context, root)


def _rehearse(
    state: CancunState, sender: Address, to: Address, value: int, data: bytes
) -> ComputationAPI:
    """Run a call with free gas. The state is never persisted, so nothing of it stays."""
    unsigned = CancunVM.create_unsigned_transaction(
        nonce=state.get_nonce(sender), gas_price=0, gas=GAS_LIMIT, to=to, value=value, data=data
    )
    spoofed: Any = SpoofTransaction(unsigned, from_=sender, max_fee_per_gas=0, chain_id=None)
    computation = state.apply_transaction(spoofed)
    if computation.is_error:
        raise ExecutionFailed(computation)
    return computation
