"""View-change and new-view (§4.4): leaving a view without losing what it may have committed.

Unlike the paper's, a new-view lists no slots, and a view-change also says what its sender accepted,
so that a slot that was decided without commits is found.
"""

from collections import defaultdict
from typing import NamedTuple

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary
from pbftnet.protocol.wire.messages import (
    Acceptance,
    NewView,
    StableCheckpoint,
    ViewChange,
    new_view_digest,
    view_change_digest,
)


class Plan(NamedTuple):
    """What a new view starts with."""

    stable: StableCheckpoint | None
    last: int
    digests: dict[int, bytes]


def plan_view(view_changes: tuple[ViewChange, ...], f: int) -> Plan:
    """Each slot after the latest checkpoint keeps the batch with the best claim to it.

    A batch claims the highest view in which it was prepared, or which f+1 senders, and so an honest
    one, had reached when they last accepted it. In one view, being prepared counts for more.
    """
    latest = max(view_changes, key=lambda view_change: view_change.sequence)
    claims: defaultdict[int, list[tuple[int, bool, bytes]]] = defaultdict(list)
    acceptances: defaultdict[tuple[int, bytes], list[int]] = defaultdict(list)
    for view_change in view_changes:
        for certificate in view_change.prepared:
            claims[certificate.sequence].append((certificate.view, True, certificate.digest))
        for accepted in view_change.accepted:
            acceptances[accepted.sequence, accepted.digest].append(accepted.view)
    for (sequence, digest), views in acceptances.items():
        if len(views) > f:
            claims[sequence].append((sorted(views, reverse=True)[f], False, digest))
    last = max([latest.sequence, *claims])
    digests = {
        sequence: max(claims[sequence])[2] if sequence in claims else NULL_BATCH.digest
        for sequence in range(latest.sequence + 1, last + 1)
    }
    return Plan(latest.stable, last, digests)


class ViewChanges:
    """Holds each member's latest valid view-change, so no member can fill it."""

    def __init__(self, notary: Notary, limits: Limits) -> None:
        self._notary = notary
        self._committee = notary.committee
        self._limits = limits
        self.latest: dict[int, ViewChange] = {}

    def sign(
        self,
        view: int,
        stable: StableCheckpoint | None,
        prepared: tuple[Certificate, ...],
        accepted: tuple[Acceptance, ...] = (),
    ) -> ViewChange:
        sequence = stable.sequence if stable else self._committee.start
        digest = view_change_digest(stable, prepared, accepted)
        return self._notary.sign(ViewChange, view, sequence, digest, stable, prepared, accepted)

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
        prepared, accepted = view_change.prepared, view_change.accepted
        return (
            view_change.digest == view_change_digest(stable, prepared, accepted)
            and self._notary.is_authentic(view_change)
            and (low == self._committee.start if stable is None else self._proves(stable, low))
            and self._are_in_range(prepared, view_change)
            and self._are_in_range(accepted, view_change)
            and all(self._notary.is_valid(each, Kind.PREPARE) for each in prepared)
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

    def _are_in_range(
        self, claims: tuple[Certificate | Acceptance, ...], view_change: ViewChange
    ) -> bool:
        return len({claim.sequence for claim in claims}) == len(claims) and all(
            0 < claim.sequence - view_change.sequence <= self._limits.window
            and claim.view < view_change.view
            for claim in claims
        )
