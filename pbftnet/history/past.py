"""What a data folder or a backup holds, read the same way from either."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pbftnet.errors import ConfigError, StorageError
from pbftnet.keys import Key, signer_of
from pbftnet.protocol.wire.bundles import Batch, is_decided
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Count, Wire, hash_bytes
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import CertifiedSnapshot, Manifest, StableCheckpoint
from pbftnet.protocol.wire.records import Decided, Origin


class Outline(Wire):
    """All of a past but its bulk."""

    origins: tuple[Origin, ...]
    """The committee files that were taken on trust, oldest first."""
    checkpoints: tuple[StableCheckpoint, ...]
    """In order, and among them those that ended each epoch."""
    certified: CertifiedSnapshot | None
    initial: Manifest | None = None
    """The state before the first batch."""
    saved: Manifest | None = None
    """A state later than the certified one, which one node saved for itself."""
    doubted_after: Count | None = None
    """The sequence number after which that node's state was found to differ from others'."""
    app: str | None = None
    """The application as `module:Class`, if the committee file named it."""
    application: str = ""
    """Its class's name, if that is known."""

    @property
    def latest_state(self) -> Manifest | None:
        return self.saved or (self.certified.manifest if self.certified else self.initial)


class Step(Wire):
    """An executed batch."""

    decided: Decided
    batch: Batch
    state_digest: bytes
    """Of the application's state after it; empty where none was taken."""


class Undecided(Wire):
    """A batch that a node voted for but did not execute. Others may have, and acknowledged it."""

    epoch: Count
    sequence: Count
    view: Count
    is_prepared: bool
    batch: Batch


@dataclass(frozen=True)
class Past:
    name: str
    """Where it was read from."""
    outline: Outline
    sequences: range
    """Of the batches that it holds. They end at the last one executed."""
    step: Callable[[int], Step]
    read_chunk: Callable[[Manifest, int], bytes]
    undecided: tuple[Undecided, ...] = ()
    earlier: Manifest | None = None
    """The certified snapshot before the outline's, which only a data folder holds."""

    @property
    def committee_id(self) -> bytes:
        return self.outline.origins[0].committee.id

    @property
    def executed(self) -> int:
        return self.sequences.stop - 1

    @property
    def pending(self) -> list[Undecided]:
        """The undecided batches that could have run: those before the first gap."""
        by_sequence, found = {each.sequence: each for each in self.undecided}, list[Undecided]()
        while following := by_sequence.get(self.executed + len(found) + 1):
            found.append(following)
        return found

    def steps(self, after: int) -> Iterator[Step]:
        return map(self.step, range(max(after + 1, self.sequences.start), self.sequences.stop))

    def chunks(self, manifest: Manifest) -> Iterator[bytes]:
        for index, digest in enumerate(manifest.chunks):
            if hash_bytes(chunk := self.read_chunk(manifest, index)) != digest:
                raise StorageError(f"{self.name} is damaged, in snapshot {manifest.sequence}")
            yield chunk

    def verify(self) -> Epochs:
        """Check the committee's signatures on the snapshot and on every batch after it."""
        epochs, certified = proven_epochs(self.outline), self.outline.certified
        if certified and not is_certified(certified, epochs):
            raise StorageError(f"the snapshot in {self.name} is not signed by its committee")
        first = 1 + (certified.manifest.sequence if certified else 0)
        for sequence in range(first, self.sequences.stop):
            if sequence not in self.sequences:
                raise StorageError(f"{self.name} lacks batch {sequence}")
            step = self.step(sequence)
            certificate = step.decided.certificate
            notary = epochs.notaries.get(certificate.epoch)
            is_signed = notary is not None and is_decided(step.batch, certificate, notary)
            if not is_signed or certificate.sequence != sequence:
                raise StorageError(
                    f"batch {sequence} in {self.name} is not signed by its committee"
                )
        return epochs

    def check_is_of(self, committee: Committee) -> None:
        known = proven_epochs(self.outline).notaries.get(committee.epoch)
        if self.committee_id != committee.id or (
            known and known.committee.by_key.keys() != committee.by_key.keys()
        ):
            raise ConfigError(
                f"{self.name} is of another committee than {committee.id.hex()[:8]}. "
                f"It names {self.committee_id.hex()[:8]}."
            )


def proven_epochs(outline: Outline) -> Epochs:
    epochs = Epochs(outline.origins[0].committee, signer_of(Key.generate()))
    for origin in outline.origins:
        epochs.learn(origin.committee)
    for stable in outline.checkpoints:
        if epochs.lacks(stable) and epochs.trusts(stable):
            epochs.follow(stable)
    return epochs


def is_certified(snapshot: CertifiedSnapshot, epochs: Epochs) -> bool:
    is_named = snapshot.manifest.digest == snapshot.stable.state.snapshot_digest
    return is_named and epochs.trusts(snapshot.stable)


def latest_votes(votes: Iterable[Undecided]) -> tuple[Undecided, ...]:
    """One for each slot. If a batch was decided there, every later view has proposed it again."""
    ranked = sorted(votes, key=lambda each: (each.epoch, each.view, each.is_prepared))
    return tuple({each.sequence: each for each in ranked}.values())


def combine(pasts: Sequence[Past]) -> Past:
    """The furthest of several nodes' pasts, with what any of them had voted for beyond it."""
    best = max(pasts, key=lambda past: (past.outline.doubted_after is None, past.executed))
    votes = []
    for past in pasts:
        if past.committee_id != best.committee_id:
            raise ConfigError(f"{past.name} and {best.name} are of different committees")
        votes += [each for each in past.undecided if each.sequence > best.executed]
        for step in past.steps(after=best.executed):
            proof = step.decided.certificate
            votes.append(Undecided(proof.epoch, proof.sequence, proof.view, True, step.batch))
    return replace(best, undecided=latest_votes(votes))
