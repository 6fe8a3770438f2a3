"""The succession of committees, each vouched for by the one before."""

from pbftnet.protocol.wire.certificates import Kind, Notary, Signer
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import StableCheckpoint


class Epochs:
    def __init__(self, origin: Committee, signer: Signer) -> None:
        self._signer = signer
        self.current = origin
        self.notaries = {origin.epoch: Notary(origin, signer)}
        self._final_checkpoints: dict[int, StableCheckpoint] = {}

    @property
    def notary(self) -> Notary:
        return self.notaries[self.current.epoch]

    def adopt(self, committee: Committee) -> None:
        if committee.epoch > self.current.epoch:
            self.current = committee
            self.notaries[committee.epoch] = Notary(committee, self._signer)

    def trusts(self, stable: StableCheckpoint) -> bool:
        certificate = stable.certificate
        if certificate.digest != stable.state.digest:
            return False
        if notary := self.notaries.get(certificate.epoch):
            return notary.is_valid(certificate, Kind.CHECKPOINT)
        # A newcomer knows the checkpoint that its epoch starts from, but not who signed it.
        current = self.current
        return (certificate.epoch + 1, stable.sequence, certificate.digest) == (
            current.epoch,
            current.start,
            current.anchor,
        )

    def follow(self, stable: StableCheckpoint) -> bool:
        """Move to the next epoch if this trusted checkpoint ends the current one."""
        current = self.current
        if not stable.state.successor or stable.certificate.epoch != current.epoch:
            return False
        self._final_checkpoints[current.epoch] = stable
        members, anchor = stable.state.successor, stable.certificate.digest
        self.adopt(Committee(current.id, members, current.epoch + 1, stable.sequence, anchor))
        return True

    def proofs_since(self, epoch: int) -> list[StableCheckpoint]:
        return [stable for ended, stable in self._final_checkpoints.items() if ended >= epoch]

    def member_id(self, public_key: bytes) -> int | None:
        """The id that this key has or had. Neither is ever reused."""
        for notary in reversed(self.notaries.values()):
            if member := notary.committee.by_key.get(public_key):
                return member.id
        return None
