"""Agreeing on the running digest, which moves the window and exposes a replica that differs."""

from pbftnet.errors import Diverged, ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.certificates import Notary, VoteSet
from pbftnet.protocol.wire.messages import Checkpoint, StableCheckpoint


class Checkpoints:
    """The votes of one epoch."""

    def __init__(
        self, id: int, notary: Notary, limits: Limits, divergence: DivergenceCheck
    ) -> None:
        self._id = id
        self._notary = notary
        self._limits = limits
        self._divergence = divergence
        self.stable: StableCheckpoint | None = None
        self.sequence = notary.committee.start
        self.tallies: dict[int, VoteSet[Checkpoint]] = {}

    def on_checkpoint(self, vote: Checkpoint) -> StableCheckpoint | None:
        """Returns the checkpoint if this vote makes it stable."""
        if vote.view != 0 or vote.digest != vote.state.digest:
            raise ProtocolError("a checkpoint does not match its digest")
        beyond = vote.sequence > self.sequence + self._limits.window and vote.signer != self._id
        if vote.sequence <= self.sequence or beyond:
            return None
        tally = self.tallies.setdefault(vote.sequence, VoteSet())
        if tally.add(vote):
            return None
        if certificate := tally.certify(self._notary, vote):
            return StableCheckpoint(certificate, vote.state)
        # Where each replica differs from all others, no certificate ever shows it.
        own = tally.votes.get(self._id)
        if own is not None:
            contrary = sum(other.digest != own.digest for other in tally.votes.values())
            if contrary >= self._notary.committee.quorum:
                raise self._divergence.diverged(vote.sequence)
        return None

    def advance(self, stable: StableCheckpoint) -> None:
        self.stable, self.sequence = stable, stable.sequence
        self.tallies = {s: tally for s, tally in self.tallies.items() if s > stable.sequence}

    def own_votes(self) -> list[Checkpoint]:
        return [vote for tally in self.tallies.values() if (vote := tally.votes.get(self._id))]


class DivergenceCheck:
    """Compares this replica's checkpoints with the committee's, whichever comes first."""

    def __init__(self, limits: Limits) -> None:
        self._kept = limits.window
        self._own: dict[int, bytes] = {}
        self._certified: dict[int, bytes] = {}
        self._agreed = 0

    def on_own(self, sequence: int, digest: bytes) -> None:
        self._own[sequence] = digest
        if len(self._own) > self._kept:
            del self._own[min(self._own)]
        self._compare(sequence)
        self._certified = {s: d for s, d in self._certified.items() if s > sequence}

    def on_certified(self, sequence: int, digest: bytes) -> None:
        self._certified[sequence] = digest
        self._compare(sequence)
        if len(self._certified) > self._kept:
            del self._certified[max(self._certified)]

    def diverged(self, sequence: int) -> Diverged:
        return Diverged(
            f"this node's state differs from the committee's at sequence number {sequence} (it "
            f"last agreed at {self._agreed}), so it has stopped. The application is not "
            "deterministic, or differs between nodes. `pbftnet simulate --app` finds such faults."
        )

    def _compare(self, sequence: int) -> None:
        if sequence in self._own and sequence in self._certified:
            if self._own[sequence] != self._certified.pop(sequence):
                raise self.diverged(sequence)
            self._agreed = max(self._agreed, sequence)
