"""A deployed contract, by its shipped ABI. web3 encodes and decodes; structs are tuples."""

import contextlib
import copy
import json
from collections.abc import AsyncIterator, Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple, cast

from eth_abi.codec import ABICodec
from eth_abi.decoding import AddressDecoder
from eth_abi.exceptions import DecodingError, EncodingError
from eth_abi.registry import registry
from eth_typing import ChecksumAddress, HexStr
from eth_utils import get_abi_output_types, is_hex_address
from web3.contract import AsyncContract
from web3.exceptions import MismatchedABI
from web3.types import LogReceipt

from pbftnet import ConfigError
from pbftnet_chain.errors import NotConfirmedYet
from pbftnet_chain.evm.client import Chain, check_chain_id
from pbftnet_chain.evm.journal import Journal
from pbftnet_chain.evm.transactions import Receipt, Transaction
from pbftnet_chain.keys import ChainKey
from pbftnet_chain.units import parse_address

REMEMBERED_QUESTIONS = 64


class _ChecksumDecoder(AddressDecoder):
    decoder_fn = staticmethod(lambda raw: parse_address("0x" + raw.hex()))  # type: ignore[assignment]


def _results_codec() -> ABICodec:
    decoders = copy.copy(registry)
    decoders.unregister_decoder("address")
    decoders.register_decoder("address", _ChecksumDecoder)
    return ABICodec(decoders)


_RESULTS = _results_codec()


class _Question(NamedTuple):
    data: bytes
    outputs: list[str]


class Artefact(NamedTuple):
    abi: Any
    code: bytes


@cache
def artefact(name: str) -> Artefact:
    compiled = json.loads((files("pbftnet_chain.contracts") / f"{name}.json").read_bytes())
    return Artefact(compiled["abi"], bytes.fromhex(compiled.get("code", "").removeprefix("0x")))


async def create_contract(
    chain: Chain,
    key: ChainKey,
    name: str,
    *arguments: object,
    journal: Journal | None = None,
    confirm: bool = True,
) -> Receipt:
    """Deploy an artefact. Without arguments its code goes as it is, as a blueprint's must."""
    code = artefact(name).code
    if arguments:
        with _encoding(f"{name}'s constructor"):
            constructor = _binding(chain, name).constructor(*_checksummed(arguments))
        code = bytes.fromhex(constructor.data_in_transaction.removeprefix("0x"))
    await chain.check_readable(logs=True)
    return await Transaction(chain, key, None, code, journal=journal).send(confirm=confirm)


class Contract:
    def __init__(self, chain: Chain, name: str, address: str) -> None:
        self.chain = chain
        self.name = name
        self.address = cast(ChecksumAddress, parse_address(address))
        self._binding = _binding(chain, name)
        self._questions: dict[str, _Question] = {}
        self._kind = name.rpartition("/")[2].lower()

    def calldata(self, function: str, *arguments: object) -> bytes:
        with _encoding(function):
            return bytes.fromhex(self._binding.encode_abi(function, _checksummed(arguments))[2:])

    async def read(self, function: str, *arguments: object, confirmed: bool = True) -> Any:
        """One result comes bare, and several as a tuple."""
        # web3's own `call` takes a millisecond, most of it for what is the same at every poll.
        asked = f"{function}{arguments}"
        if (question := self._questions.get(asked)) is None:
            outputs = get_abi_output_types(self._binding.functions[function].abi)
            question = _Question(self.calldata(function, *arguments), outputs)
            if len(self._questions) < REMEMBERED_QUESTIONS:
                self._questions[asked] = question
        call, heads = partial(self._call, question), self.chain.heads
        return await (heads.read_confirmed(call) if confirmed else call(await heads.latest()))

    async def send(
        self,
        key: ChainKey,
        function: str,
        *arguments: object,
        value: int = 0,
        confirm: bool = True,
        journal: Journal | None = None,
    ) -> Receipt:
        # Money sent to an address without code, as on the wrong chain, would be gone.
        if value:
            await self._check_code()
        data = self.calldata(function, *arguments)
        transaction = Transaction(self.chain, key, self.address, data, value, journal)
        return await transaction.send(confirm=confirm)

    async def events(
        self, event: str, *topics: bytes, since: int | None = None, first_block: int | None = None
    ) -> AsyncIterator[tuple[int, list[Any]]]:
        """The block and the fields of each confirmed event with these first indexed fields.

        The search starts at the Unix time `since`, or at `first_block`, or else at the one that
        the [chain] table gives.
        """
        chain = self.chain
        if since is not None:
            first_block = await chain.block_at(since)
        elif first_block is None:
            first_block = chain.settings.first_block
        wanted = [self._binding.events[event].topic, *(HexStr("0x" + t.hex()) for t in topics)]
        last = await chain.heads.confirmed()
        async for log in chain.logs.search(self.address, wanted, first_block, last):
            yield log["blockNumber"], self._fields(event, log)

    def event_in(self, receipt: Receipt, event: str) -> list[Any]:
        for log in receipt.logs:
            if log["address"] == self.address:
                with contextlib.suppress(MismatchedABI):
                    return self._fields(event, log)
        raise self.impostor()

    def impostor(self) -> ConfigError:
        return ConfigError(f"what is at {self.address} is no pbftnet {self._kind} contract.")

    async def _call(self, question: _Question, block: int) -> Any:
        returned = await self.chain.web3.eth.call(
            {"to": self.address, "data": question.data}, block
        )
        try:
            values = _RESULTS.decode(question.outputs, returned)
        except DecodingError:
            await self._check_code()
            if await self.chain.rpc.request("eth_getCode", self.address, hex(block)) == "0x":
                raise NotConfirmedYet(
                    f"the contract {self.address} is not confirmed yet."
                ) from None
            raise self.impostor() from None
        return values[0] if len(values) == 1 else values

    def _fields(self, event: str, log: LogReceipt) -> list[Any]:
        """In the order of their declaration, and with structs as tuples."""
        kind = self._binding.events[event]
        decoded = kind.process_log(log)["args"]
        return [_positional(decoded[field["name"]]) for field in kind.abi["inputs"]]

    async def _check_code(self) -> None:
        await check_chain_id(self.chain)
        if not await self.chain.has_code(self.address):
            hint = "A devnet forgets everything when it stops; run `pbftnet deploy` again."
            raise ConfigError(
                f"there is no {self._kind} contract at {self.address}. "
                + (hint if self.chain.is_devnet else "Check the address, and `rpc` under [chain].")
            )


def _binding(chain: Chain, name: str) -> type[AsyncContract]:
    if name not in chain.bindings:
        abi, code = artefact(name)
        chain.bindings[name] = chain.web3.eth.contract(abi=abi, bytecode=code or None)
    binding: type[AsyncContract] = chain.bindings[name]
    return binding


@contextlib.contextmanager
def _encoding(function: str) -> Iterator[None]:
    try:
        yield
    except (EncodingError, MismatchedABI, TypeError) as error:
        raise ConfigError(f"{function} cannot take a value of that size or type.") from error


def _checksummed(value: Any) -> Any:
    """web3 takes addresses only in EIP-55's form."""
    if isinstance(value, list | tuple):
        return [_checksummed(each) for each in value]
    return parse_address(value) if isinstance(value, str) and is_hex_address(value) else value


def _positional(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(map(_positional, value.values()))
    return list(map(_positional, value)) if isinstance(value, list) else value
