"""Proof that a member signed two conflicting votes. PBFT needs none; it speeds up view changes."""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.events import Equivocated
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.certificates import Notary
from pbftnet.protocol.wire.messages import Commit, EquivocationProof, Prepare


class Equivocations:
    """The first proof against each member. One is enough, and bounds the table."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.against: dict[int, EquivocationProof] = {}

    def recover(self, proof: EquivocationProof) -> None:
        self.against[proof.votes[0].signer] = proof

    def show(self, notary: Notary, to: int, proposal: Prepare) -> None:
        """To a peer that has voted as if the primary had told it something else."""
        if proposal.signer not in self.against and notary.is_authentic(proposal):
            self._outbox.send(to, EquivocationProof((proposal,)))

    def on_proof(self, notary: Notary, one: Prepare | Commit, other: Prepare | Commit) -> None:
        self.compare(notary, one, other)
        if one.signer not in self.against:
            raise ProtocolError("two votes that were shown as evidence prove nothing")

    def compare(self, notary: Notary, one: Prepare | Commit, other: Prepare | Commit) -> None:
        if (
            one.digest != other.digest
            and one.signer not in self.against
            and (one.kind, one.view, one.sequence) == (other.kind, other.view, other.sequence)
            and one.signer == other.signer
            and notary.is_authentic(one)
            and notary.is_authentic(other)
        ):
            proof = self.against[one.signer] = EquivocationProof((one, other))
            self._outbox.persist(proof)
            self._outbox.send(None, proof)
            self._outbox.news.append(Equivocated(one.signer, one.view, one.sequence))
