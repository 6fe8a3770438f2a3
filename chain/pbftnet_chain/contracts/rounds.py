"""What a task contract says about its rounds, trainers and money."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from pbftnet_chain.contracts.eip712 import Award, Settlement


class Phase(Enum):
    WAITING = 0
    """For enough trainers to join."""
    UPLOADING = 1
    CLOSED = 2
    """Trainers publish their files, and the committee settles."""
    ENDED = 3


class Upload(NamedTuple):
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
    block: int
    time: int
    """That block's timestamp. Compare deadlines with this, not with the local clock."""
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
    verdict: str | None
    """The verdict of the round before."""

    def settlement(
        self,
        *,
        epoch: int,
        model: str | None = None,
        verdict: str | None = None,
        awards: Iterable[Award] = (),
    ) -> Settlement:
        """Without `model`, the round leaves the model as it is."""
        return Settlement(
            chain_id=self.chain_id,
            task=self.task,
            epoch=epoch,
            round=self.round,
            uploads_digest=self.uploads_digest,
            previous_model=self.model,
            model=model or self.model,
            verdict=verdict,
            awards=tuple(awards),
        )


@dataclass(frozen=True)
class RoundState(RoundStatus):
    roster: tuple[str, ...]
    uploads: tuple[Upload, ...]
    """In the order in which they reached the chain."""


class SettledRound(NamedTuple):
    round: int
    block: int
    model: str
    verdict: str | None
    spent: int


class TrainerAccount(NamedTuple):
    claimable: int
    bid: int
    score: int
    """The task score so far, in fixed point."""
    since: int
    """The first round for which it is on the roster; 0 if it is not on it."""
    last_upload: int
    last_scored: int


class Funds(NamedTuple):
    """The escrow is the sum of the other four."""

    escrow: int
    paid: int
    claimable: int
    refunded: int
    remaining: int
