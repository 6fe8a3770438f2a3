"""Proof that a member signed two conflicting votes."""

from pbftnet.protocol.events import Equivocated
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.certificates import Notary
from pbftnet.protocol.wire.messages import Commit, EquivocationProof, Prepare


class Equivocations:
    """The first proof against each member. One is enough, and bounds the table."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.against: dict[int, EquivocationProof] = {}

    def recover(self, evidence: EquivocationProof) -> None:
        self.against[evidence.votes[0].signer] = evidence

    def compare(self, notary: Notary, one: Prepare | Commit, other: Prepare | Commit) -> None:
        if (
            one.digest != other.digest
            and one.signer not in self.against
            and (one.kind, one.view, one.sequence) == (other.kind, other.view, other.sequence)
            and one.signer == other.signer
            and notary.is_authentic(one)
            and notary.is_authentic(other)
        ):
            evidence = self.against[one.signer] = EquivocationProof((one, other))
            self._outbox.persist(evidence)
            self._outbox.send(None, evidence)
            self._outbox.milestones.append(Equivocated(one.signer, one.view, one.sequence))
