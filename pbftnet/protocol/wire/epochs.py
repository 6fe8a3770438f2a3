"""The succession of committees, each vouched for by the one before."""

from pbftnet.protocol.wire.certificates import Kind, Notary, Signer
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import StableCheckpoint


class Epochs:
    def __init__(self, origin: Committee, signer: Signer) -> None:
        self._signer = signer
        self.current = origin
        self.notary = Notary(origin, signer)
        self.notaries = {origin.epoch: self.notary}
        self._proofs: dict[int, StableCheckpoint] = {}
        """The checkpoint that ended each epoch."""

    @property
    def unproven(self) -> int:
        """The first known epoch of whose end there is no proof here."""
        return min(self.notaries.keys() - self._proofs.keys())

    def learn(self, committee: Committee) -> None:
        """Take a committee on trust: a later one from a file, or an earlier one from the state."""
        if committee.epoch not in self.notaries:
            self.notaries[committee.epoch] = notary = Notary(committee, self._signer)
            if committee.epoch > self.current.epoch:
                self.current, self.notary = committee, notary

    def is_signed(self, stable: StableCheckpoint) -> bool:
        certificate = stable.certificate
        notary = self.notaries.get(certificate.epoch)
        return (
            notary is not None
            and certificate.digest == stable.state.digest
            and notary.is_valid(certificate, Kind.CHECKPOINT)
        )

    def is_anchor(self, epoch: int, sequence: int, digest: bytes) -> bool:
        """A committee file names the checkpoint that its epoch starts from."""
        following = self.notaries.get(epoch + 1)
        return following is not None and (sequence, digest) == (
            following.committee.start,
            following.committee.anchor,
        )

    def trusts(self, stable: StableCheckpoint) -> bool:
        certificate, digest = stable.certificate, stable.state.digest
        is_anchor = self.is_anchor(certificate.epoch, stable.sequence, digest)
        return (is_anchor and certificate.digest == digest) or self.is_signed(stable)

    def lacks(self, stable: StableCheckpoint) -> bool:
        """Whether it claims to end a known epoch of whose end there is no proof here."""
        epoch = stable.certificate.epoch
        return bool(stable.state.successor) and epoch in self.notaries and epoch not in self._proofs

    def follow(self, stable: StableCheckpoint) -> bool:
        """Keep a signed checkpoint that ends an epoch. Returns whether that was the current one."""
        if not self.lacks(stable):
            return False
        former, epoch = self.current, stable.certificate.epoch
        self._proofs[epoch] = stable
        members, anchor = stable.state.successor, stable.certificate.digest
        self.learn(Committee(former.id, members, epoch + 1, stable.sequence, anchor))
        return self.current is not former

    def restore_proof(self, stable: StableCheckpoint) -> None:
        """One from the log, whose epoch may be known only from a state that is yet to be read."""
        if stable.state.successor and not self.follow(stable):
            self._proofs.setdefault(stable.certificate.epoch, stable)

    def proofs_since(self, epoch: int) -> list[StableCheckpoint]:
        return [stable for ended, stable in sorted(self._proofs.items()) if ended >= epoch]
