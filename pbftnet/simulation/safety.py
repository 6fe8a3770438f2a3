"""What honest replicas may send and hold, checked from outside them."""

from collections import defaultdict

from pbftnet.protocol.driver import Driver
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Kind, Vote
from pbftnet.simulation.world import Violation


class VoteMonitor:
    """Checks the steps of PBFT's safety proof, so a fault shows before it has split a log."""

    def __init__(self, faulty: set[int]) -> None:
        self._faulty = faulty
        self._signed: dict[tuple[int, int, Kind, int, int], bytes] = {}
        self._left_for: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._commits: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        """By signer and epoch, the last view in which it sent a commit for each slot."""
        self._prepared: dict[tuple[int, int, int], tuple[bytes, set[int]]] = {}
        self._locked: dict[tuple[int, int], tuple[int, bytes]] = {}
        self._histories: dict[int, bytes] = {}

    def on_sent(self, driver: Driver, vote: Vote) -> None:
        if vote.signer != driver.id or vote.kind is Kind.ENDORSEMENT:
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
                self._on_commit(driver, vote)

    def on_executed(self, driver: Driver) -> None:
        system = driver.executor.system
        if self._histories.setdefault(system.sequence, system.history) != system.history:
            raise Violation(f"honest replicas disagree at sequence {system.sequence}")

    def _on_commit(self, driver: Driver, vote: m.Commit) -> None:
        self._commits[vote.signer, vote.epoch][vote.sequence] = vote.view
        key = (vote.epoch, vote.view, vote.sequence)
        digest, signers = self._prepared.setdefault(key, (vote.digest, set()))
        if digest != vote.digest:
            raise _by(vote, "is for another batch than another honest replica prepared")
        signers.add(vote.signer)
        members = driver.epochs.notaries[vote.epoch].committee.by_id
        # Worked out afresh, so that a mistake in the product's quorum cannot hide itself.
        needed = len(members) + (len(members) - 1) // 3 + 1
        if 2 * len(signers | (self._faulty & members.keys())) >= needed:
            self._locked.setdefault((vote.epoch, vote.sequence), (vote.view, digest))

    def _on_view_change(self, vote: m.ViewChange) -> None:
        self._left_for[vote.signer, vote.epoch] = vote.view
        reported = {certificate.sequence: certificate.view for certificate in vote.prepared}
        for sequence, view in self._commits[vote.signer, vote.epoch].items():
            if sequence > vote.sequence and reported.get(sequence, -1) < view:
                raise _by(vote, f"leaves out slot {sequence}, for which it had sent a commit")


def check_bounds(driver: Driver) -> None:
    limits, consensus, members = driver.limits, driver.consensus, len(driver.epochs.current.members)
    clients = driver.executor.sessions.clients.values()
    bounds = {
        "slots": (len(consensus.ordering.slots), limits.window),
        "checkpoints": (len(consensus.checkpoints.tallies), 2 * limits.window + limits.fetch_slots),
        "view-changes": (len(consensus.view_changes.latest), members),
        "certificates": (len(driver.backlog.certificates), limits.backlog_slots),
        "sessions": (
            max((len(a.sessions) for a in clients), default=0),
            limits.sessions_per_client,
        ),
        "bundles": (len(driver.mempool), (len(clients) + 1) * limits.pool_bundles + members),
    }
    for name, (size, bound) in bounds.items():
        if size > bound:
            raise Violation(f"replica {driver.id} holds {size} {name}, past its bound of {bound}")


def _by(vote: Vote, fault: str) -> Violation:
    return Violation(
        f"the {type(vote).__name__} of honest replica {vote.signer} in epoch {vote.epoch}, view "
        f"{vote.view}, sequence {vote.sequence} {fault}"
    )
