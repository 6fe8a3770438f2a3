"""What members sign for the contracts, as EIP-712 digests. Nothing here does I/O."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import eth_abi
from eth_utils import keccak

from pbftnet import ConfigError, Member
from pbftnet_chain.contracts.reputation import WHOLE_ROUND, to_hundredths
from pbftnet_chain.stores.cid import split_cid
from pbftnet_chain.units import ONE, parse_address

DOMAIN_TYPE = "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
SETTLEMENT_TYPE = (
    "Settlement(uint256 epoch,uint256 round,bytes32 uploads,bytes32 previousModel,bytes32 model,"
    "bytes32 plainModel,bytes32 verdict,bytes32 awards)"
)
MAX_MULTIADDR_BYTES = 320
MAX_PAYMENT = 2**80 - 1
NO_CID = (0, bytes(32))


class Fault(IntEnum):
    """What a round proves against a trainer. Each loses it a whole round, with every publisher."""

    NONE = 0
    PROVEN = 1
    """A malformed or copied file."""
    WITHHELD = 2
    """If the publisher left under 1,800 s to publish it, this counts only with that publisher."""


class Award(NamedTuple):
    """What one round gives one trainer."""

    trainer: str
    score: int
    """In fixed point, from −ONE to ONE. A gain counts with every publisher, and a loss without a
    fault only with this task's."""
    payment: int = 0
    """Wei, at most its bid."""
    fault: Fault = Fault.NONE

    def packed(self) -> int:
        """As the contract takes it. One word, to save gas."""
        if not (abs(self.score) <= ONE and 0 <= self.payment <= MAX_PAYMENT):
            raise ConfigError(f"the score or the payment of {self} is out of range.")
        level = to_hundredths(self.score) + WHOLE_ROUND
        return int(self.trainer, 16) << 96 | self.payment << 16 | Fault(self.fault) << 8 | level


@dataclass(frozen=True)
class Settlement:
    """The outcome of one round. `RoundStatus.settlement` fills in what the chain already knows."""

    chain_id: int
    task: str
    epoch: int
    round: int
    uploads_digest: bytes
    previous_model: str
    model: str
    plain_model: str
    verdict: str | None = None
    awards: tuple[Award, ...] = ()

    @property
    def cid_fields(self) -> tuple[tuple[int, bytes], ...]:
        verdict = split_cid(self.verdict) if self.verdict else NO_CID
        return split_cid(self.model), split_cid(self.plain_model), verdict

    def digest(self) -> bytes:
        """What to pass to `ChainKey.sign` and `recover`."""
        cids = (split_cid(self.previous_model), *self.cid_fields)
        return _typed_digest(
            self.chain_id,
            self.task,
            SETTLEMENT_TYPE,
            self.epoch,
            self.round,
            self.uploads_digest,
            *(_hash("(uint8,bytes32)", cid) for cid in cids),
            _hash("uint256[]", [award.packed() for award in self.awards]),
        )


def view_digest(chain_id: int, meta: str, epoch: int, view: int) -> bytes:
    return _typed_digest(chain_id, meta, "View(uint256 epoch,uint256 view)", epoch, view)


def handover_digest(chain_id: int, meta: str, epoch: int, members: Iterable[Member]) -> bytes:
    """`epoch` is the one that `members` start."""
    hashed = _hash("(uint256,address,bytes32,string)[]", member_fields(members))
    return _typed_digest(chain_id, meta, "Handover(uint256 epoch,bytes32 members)", epoch, hashed)


def admissions_digest(
    chain_id: int, meta: str, epoch: int, admissions: Sequence[tuple[str, int, int]]
) -> bytes:
    hashed = _hash("(address,uint256,uint256)[]", admissions)
    kind = "Admissions(uint256 epoch,bytes32 admissions)"
    return _typed_digest(chain_id, meta, kind, epoch, hashed)


def member_fields(members: Iterable[Member]) -> list[tuple[int, str, bytes, str]]:
    """Refuses members whom the meta contract would refuse, and so could never hand over to."""
    fields = [(m.id, m.account.lower(), m.public_key, m.address) for m in members]
    if len({account for _, account, _, _ in fields if account}) < sum(bool(f[1]) for f in fields):
        raise ConfigError("two members share an account on the chain. Give each its own.")
    for id, account, _, multiaddr in fields:
        if len(multiaddr.encode()) > MAX_MULTIADDR_BYTES:
            raise ConfigError(f"member {id}'s address is over {MAX_MULTIADDR_BYTES} bytes long.")
        if not re.fullmatch(r"0x(?!0{40})[0-9a-f]{40}", account):
            raise ConfigError(
                f"member {id} has no account on the chain. Its operator makes one with "
                f"`pbftnet account new keys/node-{id}.chain.json`; give it as `account`."
            )
    return [(id, parse_address(account), key, multiaddr) for id, account, key, multiaddr in fields]


def _hash(abi_type: str, value: object) -> bytes:
    return keccak(eth_abi.encode([abi_type], [value]))


def _typed_digest(chain_id: int, contract: str, kind: str, *fields: int | bytes) -> bytes:
    name, version, address = keccak(b"pbftnet"), keccak(b"1"), int(contract, 16)
    domain = _hash_struct(DOMAIN_TYPE, name, version, chain_id, address)
    return keccak(b"\x19\x01" + domain + _hash_struct(kind, *fields))


def _hash_struct(kind: str, *fields: int | bytes) -> bytes:
    words = (field.to_bytes(32) if isinstance(field, int) else field for field in fields)
    return keccak(keccak(text=kind) + b"".join(words))
