"""A replica's parts, and what joins them across epochs and restarts."""

from collections.abc import Callable
from operator import is_not

from pbftnet.errors import ProtocolError
from pbftnet.protocol.applying.applier import Applier
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.batching import Batching
from pbftnet.protocol.consensus.catch_up import CatchUp
from pbftnet.protocol.consensus.consensus import Consensus
from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.events import EpochStarted, Restored
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.executor import Effects, Executor
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import NewKeys, Outbox, Ran
from pbftnet.protocol.serving.callers import Callers
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate, Kind, Signer
from pbftnet.protocol.wire.committee import Member
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.records import (
    Archive,
    Doubt,
    LogRecord,
    Origin,
    OwnCheckpoint,
    SavedState,
)


class Replica:
    def __init__(
        self,
        id: int,
        origin: Origin,
        signer: Signer,
        app: Application,
        archive: Archive,
        limits: Limits,
        may_vote: bool,
        stopwatch: Callable[[], float],
    ) -> None:
        records = archive.recover()
        origins = {each.committee.epoch: each for each in records if isinstance(each, Origin)}
        is_untouched = all(isinstance(each, Origin | SavedState) for each in records)
        if (
            is_untouched
            and not archive.has_decision(1)
            and origins.keys() == {origin.committee.epoch} == {0}
        ):
            # It has promised nothing, so a founder that was given the wrong file may have another.
            origins, records = {}, [each for each in records if isinstance(each, SavedState)]
        self.id = id
        self.origin = next(iter(origins.values()), origin)
        self.limits = limits
        self.archive = archive
        self.outbox = outbox = Outbox(archive)
        self.epochs = Epochs(self.origin.committee, signer)
        self.executor = executor = Executor(app, self.origin, signer, limits, self._on_exception)
        self.backlog = backlog = Backlog(archive, limits)
        self.mempool = Mempool(origin.committee.id, signer, executor, limits, outbox)
        self.batching = Batching(self.mempool, limits)
        self.peers = Peers(id, limits)
        self.equivocations = Equivocations(outbox)
        self.divergence = Divergence(id, self.origin.committee, archive, limits)
        self.callers = Callers(id, executor, self.mempool, archive, limits, outbox, stopwatch)
        self.catch_up = CatchUp(self.epochs, backlog, archive, limits, outbox)
        self.applier = Applier(
            executor,
            backlog,
            archive,
            limits,
            outbox,
            self.divergence,
            stopwatch,
            self._on_executed,
            self._on_own_checkpoint,
        )
        self.needs_review = True
        self._may_vote = may_vote
        self._admissions: tuple[object, ...] = (None,) * 4
        self._recover(origin, records, is_new=not origins)

    @property
    def is_current(self) -> bool:
        return self.executor.epoch == self.epochs.current.epoch and self.applier.can_execute

    @property
    def is_able(self) -> bool:
        return self.consensus.may_vote and self.applier.can_execute

    @property
    def may_serve(self) -> bool:
        return self.applier.can_execute and self.divergence.is_trusted

    @property
    def needs_snapshot(self) -> bool:
        """Also where a certificate on the way is by a committee that this replica never knew."""
        between = range(self.executor.epoch, self.epochs.current.epoch)
        return not self.applier.can_execute or any(e not in self.epochs.notaries for e in between)

    @property
    def observers(self) -> tuple[Member, ...]:
        return self.executor.system.membership.observers

    @property
    def position(self) -> m.Position:
        epoch, view = self.epochs.current.epoch, self.consensus.ordering.view
        return m.Position(epoch, view, self.backlog.executed)

    def on_vote(self, message: Wire, now: float, wall_s: float) -> None:
        """Takes one of the current epoch: a peer's, or this replica's own once that is on disk."""
        consensus = self.consensus
        if isinstance(message, m.Prepare):
            consensus.ordering.on_prepare(message, now)
        elif isinstance(message, m.PrePrepare):
            consensus.ordering.on_pre_prepare(message, now, wall_s)
        elif isinstance(message, m.Commit):
            consensus.ordering.on_commit(message, now)
        elif isinstance(message, m.Checkpoint):
            if stable := consensus.checkpoints.on_checkpoint(message):
                self._on_trusted(stable)
        elif isinstance(message, m.ViewChange):
            consensus.on_view_change(message, now)
            self.needs_review = True
        elif isinstance(message, m.NewView):
            consensus.on_new_view(message, now)
            self.needs_review = True

    def on_stable(self, stable: m.StableCheckpoint) -> None:
        if stable.certificate.epoch == self.epochs.current.epoch or self.epochs.lacks(stable):
            if not self.epochs.is_signed(stable):
                raise ProtocolError("a checkpoint is not backed by its certificate")
            self._on_trusted(stable)

    def on_transferred(self, snapshot: m.CertifiedSnapshot) -> None:
        self.outbox.persist(snapshot)
        self.divergence.on_restored(snapshot.manifest.sequence)
        self.applier.restore(snapshot.manifest)
        self.mempool.forget_proposals()
        self._follow_membership()
        self.outbox.news.append(Restored(snapshot.manifest.sequence))
        if self.epochs.is_signed(snapshot.stable):
            self.on_stable(snapshot.stable)

    def _on_trusted(self, stable: m.StableCheckpoint) -> None:
        if self.epochs.lacks(stable):
            self.outbox.persist(stable)
            if self.epochs.follow(stable):
                resigning = self.consensus.resigning
                self._start_epoch()
                self.consensus.resigning = resigning
                self.outbox.news.append(EpochStarted(self.epochs.current))
                self.outbox.send(None, stable)
                self.callers.broadcast(stable)
                # Operators move their files on at this news, and the old epoch cannot be redone.
                self.outbox.hold_everything()
            self.divergence.on_certified(stable.sequence, stable.certificate.digest)
        else:
            self.consensus.on_stable(stable)
        self.applier.snapshots.certify(stable)

    def _on_exception(self, error: Exception) -> None:
        self.outbox.news.append(error)
        self.outbox.counters["application_errors"] += 1

    def _on_executed(self, batch: Batch, effects: Effects) -> None:
        certificate, consensus = effects.decided.certificate, self.consensus
        sequence = certificate.sequence
        self.mempool.on_executed(sequence, effects.taken)
        self.batching.on_executed({bundle.client for bundle in effects.taken})
        self.callers.watches.on_executed(effects.decided, effects.output_bytes)
        if slot := consensus.ordering.slots.get(sequence):
            self.outbox.news.append(Ran(slot.seen_at))
        committee = self.epochs.notaries[certificate.epoch].committee
        if self.divergence.is_trusted and self.id in committee.by_id:
            self.callers.replies.send(sequence, effects.replies, committee, certificate.view)
        self._follow_membership()

    def _follow_membership(self) -> None:
        membership = self.executor.system.membership
        admissions = (membership.clients, membership.observers, membership.locked, membership.past)
        if any(map(is_not, admissions, self._admissions, strict=True)):
            self._admissions = admissions
            self.outbox.news.append(NewKeys())
            for committee in membership.past:
                self.epochs.learn(committee)
            self.peers.follow(self.epochs.current, membership.observers)

    def _on_own_checkpoint(self, own: OwnCheckpoint) -> None:
        epoch, sequence, digest = own.epoch, own.sequence, own.state.digest
        self.divergence.on_own_checkpoint(sequence, digest)
        if self.divergence.has_given_up:
            return
        consensus = self.consensus
        is_open = epoch == consensus.committee.epoch and sequence > consensus.checkpoints.sequence
        if consensus.may_vote and is_open:
            vote = self.epochs.notary.sign(m.Checkpoint, 0, sequence, digest, own.state)
            self.outbox.broadcast_after_sync(vote)
        for stable in (*self.epochs.proofs_since(epoch), consensus.checkpoints.stable):
            if stable is not None:
                self.applier.snapshots.certify(stable)
        if self.epochs.is_anchor(epoch, sequence, digest):
            # The committee file vouches for it, so newcomers need no signatures.
            unsigned = Certificate(Kind.CHECKPOINT, epoch, 0, sequence, digest, ())
            self.applier.snapshots.certify(m.StableCheckpoint(unsigned, own.state))

    def _start_epoch(self) -> None:
        committee = self.divergence.committee = self.epochs.current
        self.peers.follow(committee, self.observers)
        heights = self.catch_up.heights
        self.catch_up.heights = {id: heights[id] for id in heights if id in committee.by_id}
        self.mempool.forget_proposals()
        self.needs_review = True
        self.outbox.news.append(NewKeys())
        self.consensus = Consensus(
            self.id,
            self._may_vote,
            self.epochs.notary,
            self.limits,
            self.outbox,
            self.backlog,
            self.mempool,
            self.peers,
            self.equivocations,
            self.divergence,
        )

    def _recover(self, origin: Origin, records: list[LogRecord], is_new: bool) -> None:
        for record in records:
            if isinstance(record, Origin):
                self.epochs.learn(record.committee)
            elif isinstance(record, m.StableCheckpoint):
                self.epochs.restore_proof(record)
            elif isinstance(record, m.EquivocationProof):
                self.equivocations.recover(record)
            elif isinstance(record, Doubt):
                self.divergence.recover(record)
        if is_new or origin.committee.epoch > self.epochs.current.epoch:
            self.outbox.persist(origin)
            self.epochs.learn(origin.committee)
        checkpoints = self.applier.recover(records)
        self._start_epoch()
        self._follow_membership()
        for proof in self.epochs.proofs_since(0):
            self.divergence.on_certified(proof.sequence, proof.certificate.digest)
        self.consensus.recover(records)
        for own in checkpoints:
            self._on_own_checkpoint(own)
