"""The part of Ethereum's JSON-RPC API that pbftnet and a stock web3 client need."""

from collections.abc import Callable
from typing import Any

from eth.constants import CREATE_CONTRACT_ADDRESS, ZERO_ADDRESS
from eth_typing import Address
from eth_utils import decode_hex, encode_hex, to_canonical_address

from pbftnet_chain.devnet.ledger import BASE_FEE, GAS_LIMIT, Block, Ledger
from pbftnet_chain.evm.client import DEVNET_CHAIN_ID

Json = dict[str, Any]
MAX_MINED_AT_ONCE = 10_000


class Methods:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.by_name: dict[str, Callable[..., object]] = {
            "web3_clientVersion": lambda: "pbftnet-devnet",
            "net_version": lambda: str(DEVNET_CHAIN_ID),
            "eth_chainId": lambda: hex(DEVNET_CHAIN_ID),
            "eth_blockNumber": lambda: hex(ledger.head.number),
            "eth_gasPrice": lambda: hex(BASE_FEE),
            "eth_maxPriorityFeePerGas": lambda: hex(0),
            "eth_getBlockByNumber": self.get_block,
            "eth_getBalance": self.get_balance,
            "eth_getTransactionCount": self.get_nonce,
            "eth_getCode": self.get_code,
            "eth_call": self.call,
            "eth_estimateGas": self.estimate_gas,
            "eth_sendRawTransaction": lambda raw: encode_hex(ledger.mine(decode_hex(raw))),
            "eth_getTransactionReceipt": self.get_receipt,
            "eth_getLogs": self.get_logs,
            # Named as anvil names them, so that one client serves both.
            "anvil_setBalance": self.set_balance,
            "evm_increaseTime": self.increase_time,
            "evm_mine": ledger.mine_empty,
            "anvil_mine": self.mine,
        }

    def get_block(self, tag: str, full: bool = False) -> Json | None:
        if self._number(tag) > self.ledger.head.number:
            return None
        block = self._block(tag)
        held = [block.mined.transaction] if block.mined else []
        transactions = [
            {"hash": encode_hex(t.hash), "from": encode_hex(t.sender), "nonce": hex(t.nonce)}
            for t in held
        ]
        return {
            "number": hex(block.number),
            "hash": encode_hex(block.hash),
            "parentHash": encode_hex(block.parent_hash),
            "stateRoot": encode_hex(block.state_root),
            "timestamp": hex(block.timestamp),
            "baseFeePerGas": hex(BASE_FEE),
            "gasLimit": hex(GAS_LIMIT),
            "gasUsed": hex(block.mined.gas_used if block.mined else 0),
            "transactions": transactions if full else [each["hash"] for each in transactions],
        }

    def get_balance(self, address: str, tag: str = "latest") -> str:
        return hex(self.ledger.state(self._block(tag)).get_balance(to_canonical_address(address)))

    def get_nonce(self, address: str, tag: str = "latest") -> str:
        return hex(self.ledger.state(self._block(tag)).get_nonce(to_canonical_address(address)))

    def get_code(self, address: str, tag: str = "latest") -> str:
        state = self.ledger.state(self._block(tag))
        return encode_hex(state.get_code(to_canonical_address(address)))

    def call(self, call: Json, tag: str = "latest") -> str:
        return encode_hex(self.ledger.call(self._block(tag), *_call_fields(call)))

    def estimate_gas(self, call: Json, tag: str = "latest") -> str:
        return hex(self.ledger.estimate_gas(self._block(tag), *_call_fields(call)))

    def get_receipt(self, hash: str) -> Json | None:
        block = self.ledger.blocks_by_transaction.get(decode_hex(hash))
        if block is None or (mined := block.mined) is None:
            return None
        return _position(block, mined.transaction.hash) | {
            "from": encode_hex(mined.transaction.sender),
            "to": encode_hex(mined.transaction.to) if mined.transaction.to else None,
            "status": hex(mined.succeeded),
            "gasUsed": hex(mined.gas_used),
            "cumulativeGasUsed": hex(mined.gas_used),
            "contractAddress": mined.created and encode_hex(mined.created),
            "logs": _logs(block),
        }

    def get_logs(self, query: Json) -> list[Json]:
        first, last = (self._number(query.get(end, "latest")) for end in ("fromBlock", "toBlock"))
        return [
            log
            for block in self.ledger.blocks[first : last + 1]
            for log in _logs(block)
            if _matches(log["address"], query.get("address"))
            and len(log["topics"]) >= len(query.get("topics") or [])
            and all(map(_matches, log["topics"], query.get("topics") or [], strict=False))
        ]

    def set_balance(self, address: str, wei: str) -> None:
        self.ledger.set_balance(to_canonical_address(address), int(wei, 16))

    def mine(self, blocks: int) -> None:
        for _ in range(min(blocks, MAX_MINED_AT_ONCE)):
            self.ledger.mine_empty()

    def increase_time(self, seconds: int) -> None:
        self.ledger.seconds_ahead += int(seconds)

    def _number(self, tag: str) -> int:
        if tag in ("latest", "pending", "safe", "finalized"):
            return self.ledger.head.number
        return 0 if tag == "earliest" else int(tag, 16)

    def _block(self, tag: str) -> Block:
        if not 0 <= (number := self._number(tag)) <= self.ledger.head.number:
            raise ValueError("header not found")
        return self.ledger.blocks[number]


def _call_fields(call: Json) -> tuple[Address, Address, int, bytes]:
    return (
        to_canonical_address(call.get("from") or ZERO_ADDRESS),
        to_canonical_address(call["to"]) if call.get("to") else CREATE_CONTRACT_ADDRESS,
        int(call.get("value", "0x0"), 16),
        decode_hex(call.get("input") or call.get("data") or "0x"),
    )


def _position(block: Block, transaction_hash: bytes) -> Json:
    return {
        "blockNumber": hex(block.number),
        "blockHash": encode_hex(block.hash),
        "transactionHash": encode_hex(transaction_hash),
        "transactionIndex": hex(0),
    }


def _logs(block: Block) -> list[Json]:
    if block.mined is None:
        return []
    return [
        _position(block, block.mined.transaction.hash)
        | {
            "address": encode_hex(address),
            "topics": [f"0x{topic:064x}" for topic in topics],
            "data": encode_hex(data),
            "logIndex": hex(index),
            "removed": False,
        }
        for index, (address, topics, data) in enumerate(block.mined.logs)
    ]


def _matches(value: str, wanted: str | list[str] | None) -> bool:
    choices = [wanted] if isinstance(wanted, str) else wanted
    return not choices or value in (choice.lower() for choice in choices)
