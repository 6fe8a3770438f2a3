"""Checkpoints (§4.3): agreeing on the running digest, which moves the window.

Unlike the paper's, one names the latest snapshot instead of digesting the state, so its cost does
not grow with the state.
"""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.certificates import Notary, VoteSet
from pbftnet.protocol.wire.messages import Checkpoint, StableCheckpoint


class Checkpoints:
    """The votes of one epoch."""

    def __init__(self, id: int, notary: Notary, limits: Limits, divergence: Divergence) -> None:
        self._id = id
        self._notary = notary
        self._limits = limits
        self._divergence = divergence
        self.stable: StableCheckpoint | None = None
        self.sequence = notary.committee.start
        self.votes: dict[int, VoteSet[Checkpoint]] = {}

    def on_checkpoint(self, vote: Checkpoint) -> StableCheckpoint | None:
        """Returns the checkpoint if this vote makes it stable."""
        if vote.view != 0 or vote.digest != vote.state.digest:
            raise ProtocolError("a checkpoint does not match its digest")
        beyond = vote.sequence > self.sequence + self._limits.window and vote.signer != self._id
        if vote.sequence <= self.sequence or beyond:
            return None
        votes = self.votes.setdefault(vote.sequence, VoteSet())
        if votes.add(vote):
            return None
        if certificate := votes.certify(self._notary, vote):
            return StableCheckpoint(certificate, vote.state)
        # Where no quorum agrees, no certificate ever shows who differs.
        if (own := votes.votes.get(self._id)) is not None:
            contrary = {id for id, other in votes.votes.items() if other.digest != own.digest}
            self._divergence.on_contrary_votes(vote.sequence, contrary)
        return None

    def advance(self, stable: StableCheckpoint) -> None:
        self.stable, self.sequence = stable, stable.sequence
        self.votes = {s: votes for s, votes in self.votes.items() if s > stable.sequence}

    def own_votes(self) -> list[Checkpoint]:
        return [vote for votes in self.votes.values() if (vote := votes.votes.get(self._id))]
