"""Calls and events of a deployed contract, by the shipped ABI. Structs are tuples."""

import json
from collections.abc import AsyncIterator
from functools import cache
from importlib.resources import files
from typing import Any

import eth_abi
from eth_abi.exceptions import DecodingError, EncodingError
from eth_utils import abi_to_signature, get_abi_input_types, get_abi_output_types, keccak

from pbftnet import ConfigError
from pbftnet_chain.errors import ChainUnavailable
from pbftnet_chain.evm.client import Chain, check_chain_id
from pbftnet_chain.evm.transactions import Receipt, Transaction
from pbftnet_chain.keys import ChainKey


class Entry:
    """A function, event or constructor."""

    def __init__(self, abi: Any) -> None:
        self.inputs = get_abi_input_types(abi)
        self.outputs = get_abi_output_types(abi) if abi["type"] == "function" else []
        self.hash = keccak(text=abi_to_signature(abi))

    def encode(self, arguments: tuple[object, ...]) -> bytes:
        try:
            return eth_abi.encode(self.inputs, arguments)
        except EncodingError as error:
            raise ConfigError(f"the contract cannot take that value: {error}") from error

    def decode_log(self, log: dict[str, Any]) -> list[Any]:
        """The indexed fields, then the rest."""
        # Indexed fields come first in all the events, and all fields have a fixed size.
        words = "".join(part.removeprefix("0x") for part in [*log["topics"][1:], log["data"]])
        return list(eth_abi.decode(self.inputs, bytes.fromhex(words)))


class Artefact:
    def __init__(self, name: str) -> None:
        compiled = json.loads((files("pbftnet_chain.contracts") / f"{name}.json").read_bytes())
        self.abi = compiled["abi"]
        self.code = bytes.fromhex(compiled["code"].removeprefix("0x"))
        self.entries = {abi.get("name", abi["type"]): Entry(abi) for abi in self.abi}


artefact = cache(Artefact)


class Contract:
    def __init__(self, chain: Chain, name: str, address: str) -> None:
        self.chain = chain
        self.name = name
        self.address = address
        self._entries = artefact(name).entries

    def calldata(self, function: str, *arguments: object) -> bytes:
        entry = self._entries[function]
        return entry.hash[:4] + entry.encode(arguments)

    async def read(self, function: str, *arguments: object, confirmed: bool = True) -> Any:
        """One result comes bare, and several as a tuple."""
        call = {"to": self.address, "data": "0x" + self.calldata(function, *arguments).hex()}
        tag = await self.chain.confirmed_tag() if confirmed else "latest"
        returned = await self.chain.rpc.request("eth_call", call, tag)
        if returned == "0x":
            await self._check_code()
            if tag != "latest":
                raise ChainUnavailable(f"the contract {self.address} is not confirmed yet.")
        try:
            values = eth_abi.decode(self._entries[function].outputs, bytes.fromhex(returned[2:]))
        except DecodingError:
            raise self.impostor() from None
        return values[0] if len(values) == 1 else values

    async def send(
        self, key: ChainKey, function: str, *arguments: object, value: int = 0, confirm: bool = True
    ) -> Receipt:
        # Money sent to an address without code, as on the wrong chain, would be gone.
        if value:
            await self._check_code()
        data = self.calldata(function, *arguments)
        return await Transaction(self.chain, key, self.address, data, value).send(confirm=confirm)

    async def events(self, event: str, *topics: bytes) -> AsyncIterator[tuple[int, list[Any]]]:
        """The block and the fields of each confirmed event with these first indexed fields."""
        entry = self._entries[event]
        wanted: list[str | None] = ["0x" + topic.hex() for topic in (entry.hash, *topics)]
        async for log in self.chain.logs(self.address, wanted):
            yield int(log["blockNumber"], 16), entry.decode_log(log)

    def event_in(self, receipt: Receipt, event: str) -> list[Any]:
        entry = self._entries[event]
        for log in receipt.logs:
            ours = log["address"].lower() == self.address.lower()
            if ours and log["topics"][0] == "0x" + entry.hash.hex():
                return entry.decode_log(log)
        raise self.impostor()

    def impostor(self) -> ConfigError:
        return ConfigError(f"what is at {self.address} is no pbftnet {self.name.lower()} contract.")

    async def _check_code(self) -> None:
        await check_chain_id(self.chain)
        if await self.chain.rpc.request("eth_getCode", self.address, "latest") == "0x":
            raise ConfigError(
                f"there is no {self.name.lower()} contract at {self.address}. A devnet forgets "
                "everything when it stops; run `pbftnet deploy` again."
            )
