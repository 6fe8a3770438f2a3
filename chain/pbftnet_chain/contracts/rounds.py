"""What a task contract says about its rounds, trainers and money."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from pbftnet_chain.contracts.eip712 import Award, Settlement


class Phase(Enum):
    """Where a task's present round stands."""

    WAITING = 0
    """For enough trainers to join."""
    UPLOADING = 1
    CLOSED = 2
    """Trainers publish their files, and the committee settles."""
    ENDED = 3


class Upload(NamedTuple):
    """A trainer's commitment to an update, and its price."""

    trainer: str
    cid: str
    bid: int
    direct_reputation: int
    """In fixed point, as it stood at the upload. The uploads' digest covers it."""
    reputation: int


@dataclass(frozen=True)
class RoundStatus:
    """A task as of one block."""

    chain_id: int
    task: str
    time: int
    """The block's timestamp. Compare deadlines with this, not with the local clock."""
    epoch: int
    """The committee's, as far as the meta contract knows."""
    phase: Phase
    round: int
    """From 1. Once the task has ended, `last_round` + 1."""
    last_round: int
    closes_at: int
    """The upload deadline, or when the whole roster was in; 0 until the round opens."""
    publish_until: int
    upload_count: int
    uploads_digest: bytes
    model: str
    """The model that this round starts from; the final one once the task has ended."""
    plain_model: str
    """The CID of what that sealed file opens to."""
    verdict: str | None
    """The verdict of the round before."""
    reference: str | None
    """The publisher's update for this round. The uploads' digest covers it."""
    awaits_reference: bool
    reader_count: int

    def settlement(
        self,
        *,
        epoch: int,
        model: str | None = None,
        plain_model: str | None = None,
        verdict: str | None = None,
        awards: Iterable[Award] = (),
    ) -> Settlement:
        """Without `model` and `plain_model`, the round leaves the model as it is."""
        return Settlement(
            chain_id=self.chain_id,
            task=self.task,
            epoch=epoch,
            round=self.round,
            uploads_digest=self.uploads_digest,
            previous_model=self.model,
            model=model or self.model,
            plain_model=plain_model or self.plain_model,
            verdict=verdict,
            awards=tuple(awards),
        )


@dataclass(frozen=True)
class RoundState(RoundStatus):
    """A status with its round's roster and uploads."""

    roster: tuple[str, ...]
    uploads: tuple[Upload, ...]
    """In the order in which they reached the chain."""


class SettledRound(NamedTuple):
    """What one settlement recorded."""

    round: int
    block: int
    model: str
    verdict: str | None
    spent: int
    plain_model: str


class TrainerAccount(NamedTuple):
    """A trainer's standing in one task."""

    claimable: int
    bid: int
    """Of the upload that awaits its award."""
    since: int
    """The first round for which it is on the roster; 0 if it is not on it."""
    last_upload: int
    gained: int
    """The sum of its positive scores, in hundredths."""
    lost: int
    """The same of the losses that count only with this task's publisher."""
    faults: int
    """The rounds that count against it with every publisher."""


class Reader(NamedTuple):
    """A trainer who may open the task's models."""

    account: str
    sealing_key: bytes


class KeyFile(NamedTuple):
    """A file in which a member has wrapped the task's key for the first `count` readers."""

    member: str
    cid: str
    count: int  # type: ignore[assignment]


class Funds(NamedTuple):
    """A task's money, in wei. The escrow is the sum of the other five."""

    escrow: int
    paid: int
    claimable: int
    fees: int
    """What members have got back for their gas."""
    refunded: int
    remaining: int
