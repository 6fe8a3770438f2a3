"""View-change and new-view: leaving a view without losing what it may have committed."""

from typing import NamedTuple

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary
from pbftnet.protocol.wire.encoding import digest_of
from pbftnet.protocol.wire.messages import NewView, StableCheckpoint, ViewChange


class Plan(NamedTuple):
    """What a new view starts with."""

    stable: StableCheckpoint | None
    last: int
    digests: dict[int, bytes]


def plan_view(view_changes: tuple[ViewChange, ...]) -> Plan:
    """Each slot after the latest checkpoint keeps the batch prepared in the highest view."""
    latest = max(view_changes, key=lambda view_change: view_change.sequence)
    highest: dict[int, Certificate] = {}
    for view_change in view_changes:
        for certificate in view_change.prepared:
            known = highest.get(certificate.sequence)
            if known is None or certificate.view > known.view:
                highest[certificate.sequence] = certificate
    last = max([latest.sequence, *highest])
    digests = {
        sequence: highest[sequence].digest if sequence in highest else NULL_BATCH.digest
        for sequence in range(latest.sequence + 1, last + 1)
    }
    return Plan(latest.stable, last, digests)


def view_change_digest(stable: StableCheckpoint | None, prepared: tuple[Certificate, ...]) -> bytes:
    return digest_of("view-change", stable, prepared)


def new_view_digest(view_changes: tuple[ViewChange, ...]) -> bytes:
    return digest_of("new-view", [(each.signer, each.digest) for each in view_changes])


class ViewChanges:
    """Holds each member's latest valid view-change, so no member can fill it."""

    def __init__(self, notary: Notary, limits: Limits) -> None:
        self._notary = notary
        self._committee = notary.committee
        self._limits = limits
        self.latest: dict[int, ViewChange] = {}

    def sign(
        self, view: int, stable: StableCheckpoint | None, prepared: tuple[Certificate, ...]
    ) -> ViewChange:
        sequence = stable.sequence if stable else self._committee.start
        digest = view_change_digest(stable, prepared)
        return self._notary.sign(ViewChange, view, sequence, digest, stable, prepared)

    def add(self, view_change: ViewChange) -> None:
        standing = self.latest.get(view_change.signer)
        if standing is None or standing.view < view_change.view:
            if not self.is_valid(view_change):
                raise ProtocolError("a view-change is not backed by its certificates")
            self.latest[view_change.signer] = view_change

    def view_to_join(self) -> int:
        """The highest view that f+1 members, and so an honest one, have left for."""
        views = sorted((each.view for each in self.latest.values()), reverse=True)
        return views[self._committee.f] if len(views) > self._committee.f else 0

    def has_quorum_from(self, view: int) -> bool:
        return sum(each.view >= view for each in self.latest.values()) >= self._committee.quorum

    def sign_new_view(self, view: int) -> NewView | None:
        asking = [each for each in self.latest.values() if each.view == view]
        if len(asking) < self._committee.quorum:
            return None
        chosen = tuple(asking[: self._committee.quorum])
        return self._notary.sign(NewView, view, 0, new_view_digest(chosen), chosen)

    def is_valid(self, view_change: ViewChange) -> bool:
        stable, low = view_change.stable, view_change.sequence
        sequences = {certificate.sequence for certificate in view_change.prepared}
        return (
            view_change.digest == view_change_digest(stable, view_change.prepared)
            and self._notary.is_authentic(view_change)
            and (low == self._committee.start if stable is None else self._proves(stable, low))
            and len(sequences) == len(view_change.prepared)
            and all(
                low < certificate.sequence <= low + self._limits.window
                and certificate.view < view_change.view
                and self._notary.is_valid(certificate, Kind.PREPARE)
                for certificate in view_change.prepared
            )
        )

    def is_valid_new_view(self, new_view: NewView) -> bool:
        evidence = new_view.view_changes
        signers = {each.signer for each in evidence}
        return (
            new_view.signer == self._committee.primary(new_view.view).id
            and len(signers) == len(evidence) == self._committee.quorum
            and new_view.digest == new_view_digest(evidence)
            and self._notary.is_authentic(new_view)
            and all(each.view == new_view.view and self.is_valid(each) for each in evidence)
        )

    def _proves(self, stable: StableCheckpoint, sequence: int) -> bool:
        return (
            stable.sequence == sequence
            and not stable.state.successor
            and stable.certificate.digest == stable.state.digest
            and self._notary.is_valid(stable.certificate, Kind.CHECKPOINT)
        )
