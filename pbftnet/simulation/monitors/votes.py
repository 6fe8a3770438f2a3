"""What honest replicas may send and hold, checked from outside them."""

from collections import defaultdict

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.status import ReplicaStatus
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import NULL_BATCH
from pbftnet.protocol.wire.certificates import Kind, Vote
from pbftnet.protocol.wire.committee import Committee
from pbftnet.simulation.world import Violation


class VoteMonitor:
    """Checks the steps of PBFT's safety proof, so a fault shows before it has split a log."""

    def __init__(self, faulty: set[int]) -> None:
        self._faulty = faulty
        self._signed: dict[tuple[int, int, Kind, int, int], bytes] = {}
        self._left_for: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._commits: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        """By signer and epoch, the last view in which it sent a commit for each slot."""
        self._prepares: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        self._accepted: defaultdict[tuple[int, int, int, bytes], set[int]] = defaultdict(set)
        self._carried: dict[tuple[int, int, int], bytes] = {}
        """What a new view must keep, since nothing in it has a later claim."""
        self.committees: dict[int, Committee] = {}
        self._prepared: dict[tuple[int, int, int], tuple[bytes, set[int]]] = {}
        self._locked: dict[tuple[int, int], tuple[int, bytes]] = {}
        self._histories: dict[int, bytes] = {}

    def on_sent(self, sender: int, vote: Vote) -> None:
        if vote.signer != sender or vote.kind is Kind.ENDORSEMENT:
            return
        slot = 0 if vote.kind is Kind.VIEW_CHANGE else vote.sequence
        key = (vote.signer, vote.epoch, vote.kind, vote.view, slot)
        if key in self._signed:
            if self._signed[key] != vote.digest:
                raise _by(vote, "contradicts one that it sent before")
            return
        self._signed[key] = vote.digest
        if isinstance(vote, m.ViewChange):
            self._on_view_change(vote)
        elif isinstance(vote, m.Prepare | m.Commit):
            if vote.view < self._left_for[vote.signer, vote.epoch]:
                raise _by(vote, "is for a view that it had left")
            view, digest = self._locked.get((vote.epoch, vote.sequence), (vote.view, b""))
            if vote.view > view and vote.digest != digest:
                raise _by(vote, f"is against the batch that view {view} may have committed")
            if isinstance(vote, m.Commit):
                self._on_commit(vote)
            else:
                self._on_prepare(vote)

    def on_executed(self, status: ReplicaStatus) -> None:
        if self._histories.setdefault(status.executed, status.history) != status.history:
            raise Violation(f"honest replicas disagree at sequence {status.executed}")

    def on_entered(self, id: int, new_view: m.NewView) -> None:
        epoch, view = new_view.epoch, new_view.view
        genuine = {
            each.signer
            for each in new_view.view_changes
            if each.signer in self._faulty
            or self._signed.get((each.signer, epoch, Kind.VIEW_CHANGE, view, 0))
            == m.view_change_digest(each.stable, each.prepared, each.accepted)
        }
        if len(genuine) < least_quorum(self.committees[epoch]):
            raise Violation(f"replica {id} entered view {view} without a quorum's word")
        prepared = [claim for each in new_view.view_changes for claim in each.prepared]
        accepted = [claim for each in new_view.view_changes for claim in each.accepted]
        claims = [(c.sequence, c.view, c.digest) for c in prepared]
        claims += [(c.sequence, c.view, c.digest) for c in accepted]
        for certificate in prepared:
            rivals = (
                at
                for sequence, at, digest in claims
                if sequence == certificate.sequence and digest != certificate.digest
            )
            if certificate.view >= max(rivals, default=0):
                self._carried[epoch, view, certificate.sequence] = certificate.digest

    def _on_prepare(self, vote: m.Prepare) -> None:
        if self._carried.get((vote.epoch, vote.view, vote.sequence), vote.digest) != vote.digest:
            raise _by(vote, "is against the batch that its new-view carries over")
        self._prepares[vote.signer, vote.epoch][vote.sequence] = vote.view
        signers = self._accepted[vote.epoch, vote.view, vote.sequence, vote.digest]
        signers.add(vote.signer)
        is_unanimous = signers | self._faulty >= self.committees[vote.epoch].by_id.keys()
        if is_unanimous and vote.digest != NULL_BATCH.digest:
            self._locked.setdefault((vote.epoch, vote.sequence), (vote.view, vote.digest))

    def _on_commit(self, vote: m.Commit) -> None:
        self._commits[vote.signer, vote.epoch][vote.sequence] = vote.view
        key = (vote.epoch, vote.view, vote.sequence)
        digest, signers = self._prepared.setdefault(key, (vote.digest, set()))
        if digest != vote.digest:
            raise _by(vote, "is for another batch than another honest replica prepared")
        signers.add(vote.signer)
        committee = self.committees[vote.epoch]
        if len(signers | (self._faulty & committee.by_id.keys())) >= least_quorum(committee):
            self._locked.setdefault((vote.epoch, vote.sequence), (vote.view, digest))

    def _on_view_change(self, vote: m.ViewChange) -> None:
        self._left_for[vote.signer, vote.epoch] = vote.view
        for sent, claims in ((self._commits, vote.prepared), (self._prepares, vote.accepted)):
            reported = {claim.sequence: claim.view for claim in claims}
            for sequence, view in sent[vote.signer, vote.epoch].items():
                if sequence > vote.sequence and reported.get(sequence, -1) < view:
                    raise _by(vote, f"leaves out slot {sequence}, for which it had voted")


def least_quorum(committee: Committee) -> int:
    """Worked out afresh, so that a mistake in the product's quorum cannot hide itself."""
    size = len(committee.members)
    return next(q for q in range(size + 1) if 2 * q > size + (size - 1) // 3)


def check_bounds(status: ReplicaStatus, limits: Limits) -> None:
    gauges, keys = status.gauges, len(status.clients) + len(status.committee.members)
    bounds = {
        "slots": (gauges["open_slots"], limits.window),
        "checkpoints": (gauges["open_checkpoints"], 2 * limits.window + limits.fetch_slots),
        "certificates": (gauges["backlog_batches"], limits.backlog_slots),
        "sessions": (gauges["most_sessions_of_a_key"], limits.sessions_per_client),
        "bundles": (gauges["waiting_bundles"], keys * limits.pool_bundles),
    }
    for name, (size, bound) in bounds.items():
        if size > bound:
            raise Violation(f"replica {status.id} holds {size} {name}, past its bound of {bound}")


def _by(vote: Vote, fault: str) -> Violation:
    return Violation(
        f"the {type(vote).__name__} of honest replica {vote.signer} in epoch {vote.epoch}, view "
        f"{vote.view}, sequence {vote.sequence} {fault}"
    )
