"""One whole replica, across epochs and restarts. The daemon and the simulator both run this.

Feed it messages, ticks and link changes; call `advance`; then send what its outbox holds, and sync
the archive if the outbox awaits that.
"""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.applier import Applier
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.catch_up import CatchUp, serve
from pbftnet.protocol.consensus.checkpoints import DivergenceCheck
from pbftnet.protocol.consensus.consensus import Consensus
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.events import EpochStarted, Restored
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.endorsement import Endorser, Validation
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.reads import Reads
from pbftnet.protocol.execution.sessions import Standing
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Caller
from pbftnet.protocol.wire.certificates import Signer, Vote
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.records import Archive, LogRecord, Origin

_SWEEP_TIMEOUTS = 10


class Driver:
    def __init__(
        self,
        origin: Origin,
        signer: Signer,
        app: Application,
        archive: Archive,
        limits: Limits,
        votes: bool,
    ) -> None:
        """`origin` is the committee file; `votes` is False if the data folder was lost."""
        records = archive.recover()
        origins = {each.committee.epoch: each for each in records if isinstance(each, Origin)}
        is_untouched = all(isinstance(r, Origin) for r in records) and not archive.has_decision(1)
        if is_untouched and origins.keys() == {origin.committee.epoch} == {0}:
            # It has promised nothing, so a founder that was given the wrong file may have another.
            origins, records = {}, []
        self.origin = next(iter(origins.values()), origin)
        self.id = origin.committee.by_key[signer.public_key].id
        self.limits = limits
        self.archive = archive
        self.outbox = outbox = Outbox(archive)
        self.epochs = Epochs(self.origin.committee, signer)
        self.executor = Executor(app, self.origin, signer, limits, outbox)
        self.backlog = Backlog(archive, limits)
        self.mempool = Mempool(origin.committee.id, signer, self.executor, limits)
        self.peers = Peers(self.id, limits)
        self.equivocations = Equivocations(outbox)
        self.endorser = Endorser(limits, outbox)
        self.reads = Reads(self.executor, limits, outbox)
        self._votes = votes
        self._divergence = DivergenceCheck(limits)
        self._catch_up = CatchUp(self.epochs, self.backlog, archive, limits, outbox)
        self._applier = Applier(
            self.executor, self.backlog, self.mempool, archive, limits, self._on_own_checkpoint
        )
        self._callers: dict[Caller, int] = {}
        """Each connected session, with the last sequence number that it was told of."""
        self._wall_offset_s = self._ticked_at = self._proposed_at = 0.0
        self._noticed_at = self._swept_at = 0.0
        self._noticed_view = (0, 0)
        self._fetches: dict[int, m.Fetch | m.FetchChunk] = {}
        self._needs_review = self._needs_poll = self._has_ready_reads = False
        self._recover(origin, records, is_new=not origins)

    # Input

    def tick(self, now: float, wall_s: float) -> None:
        """Call first, then every `limits.tick_s`. `now` is monotonic, and `wall_s` the date."""
        limits = self.limits
        # Time in which this process did not run says nothing about the primary.
        elapsed = min(now - self._ticked_at, 2 * limits.tick_s)
        self._ticked_at, self._wall_offset_s = now, wall_s - now
        # A primary can keep every backup a few batches behind, so that much excuses nothing.
        is_behind = self.backlog.executed + limits.window < self.consensus.ordering.decided
        self.consensus.tick(elapsed, is_behind or not self._is_current or self._applier.is_busy)
        self._needs_review = self._needs_poll = True
        if now >= self._noticed_at + limits.timeout_s:
            self._noticed_at = now
            for caller, told in self._callers.items():
                if self.backlog.executed - told >= limits.checkpoint_interval:
                    self._notify(caller)
        if now >= self._swept_at + _SWEEP_TIMEOUTS * limits.timeout_s:
            self._swept_at = now
            self.mempool.sweep()

    def on_link(self, peer: int, connected: bool, now: float) -> None:
        self.peers.on_link(peer, connected)
        self._needs_review = True
        if not connected:
            self._catch_up.heights.pop(peer, None)
        elif peer in self.peers.by_id:
            self.consensus.send_status(peer, now)

    def from_peer(self, sender: int, message: m.PeerMessage, now: float) -> None:
        """Raises ProtocolError where the sender is faulty. Its stream should then be closed."""
        if isinstance(message, m.Status):
            self._on_status(sender, message, now)
        elif sender not in self.peers.by_id:
            return
        elif isinstance(message, Vote | m.PrePrepare):
            vote = message.prepare if isinstance(message, m.PrePrepare) else message
            if vote.signer != sender and not isinstance(vote, m.NewView):
                raise ProtocolError("a vote came from another member than its signer")
            if vote.epoch == self.epochs.current.epoch:
                self._on_vote(message, now)
        elif isinstance(message, m.StableCheckpoint):
            if message.certificate.epoch == self.epochs.current.epoch:
                if not self.epochs.trusts(message):
                    raise ProtocolError("a checkpoint is not backed by its certificate")
                self._on_stable(message)
        elif isinstance(message, m.Forward):
            if self.consensus.ordering.primary == self.id:
                self.mempool.add_forwarded(sender, message.bundle)
        elif isinstance(message, m.EquivocationProof):
            self.consensus.ordering.on_evidence(message)
        else:
            self._on_catch_up(sender, message, now)

    def on_open(self, caller: Caller, opening: m.Open) -> None:
        self.mempool.tag_keys[caller] = opening.tag_key
        for proof in self.epochs.proofs_since(opening.epoch):
            self.outbox.send(caller, proof)
        self._notify(caller)

    def on_close(self, caller: Caller) -> None:
        self._callers.pop(caller, None)
        self.mempool.tag_keys.pop(caller, None)

    def from_client(self, caller: Caller, message: Bundle | m.Query | m.Endorse) -> bool:
        """Returns False if the message was of no use, so that a flood can be slowed."""
        if self.executor.name_of(caller[0]) is None:
            return False
        if isinstance(message, Bundle):
            if message.caller != caller:
                raise ProtocolError("a bundle came from another session than its own")
            if self.executor.sessions.standing(message) is not Standing.PAST:
                return self.mempool.add(message)
            for reply in self.executor.sessions.replies_to(message):
                self.outbox.send(caller, reply)
            return False
        if self.consensus.votes:
            if isinstance(message, m.Query):
                self.reads.add(caller, message, self.consensus.ordering.commit_mark)
            else:
                self.endorser.on_request(self.epochs.notary, caller, message)
        return True

    def validated(self, job: Validation, passed: bool) -> None:
        self.endorser.on_validated(
            self.epochs.notary if self.consensus.votes else None, job, passed
        )

    def resign(self) -> None:
        """Ask to be replaced whenever this replica is the primary."""
        self.consensus.resigning = self._needs_review = True

    def admits(self, public_key: bytes) -> bool:
        return (
            self.executor.name_of(public_key) is not None
            or public_key in self.epochs.current.by_key
        )

    # Output

    @property
    def is_busy(self) -> bool:
        """Whether `advance` has more to do without further input."""
        return self.outbox.can_release or self._applier.is_busy or self._has_ready_reads

    def advance(self, now: float) -> None:
        """Do a bounded amount of what the input and the disk have made possible."""
        outbox = self.outbox
        while outbox.can_release:
            self._on_own_promise(outbox.release(), now)
        budget = self.limits.batch_bytes
        while budget > 0 and (work := self._applier.step()):
            budget -= work
        if self._needs_review:
            self._needs_review = False
            self._review(now)
        if self.mempool.has_due:
            self._propose(now)
        self._has_ready_reads = False
        if self.reads.waiting and self._is_current and self.consensus.votes:
            self._has_ready_reads = self.reads.answer(self.consensus.ordering.commit_mark)
        while self._fetches:
            peer, fetch = self._fetches.popitem()
            outbox.send(peer, serve(fetch, self.archive, self.backlog, self.limits))
        if self._needs_poll and budget > 0:
            self._needs_poll = False
            self._catch_up.poll(now, self.consensus.suspicion.timeout_s, self._needs_snapshot)

    @property
    def _is_current(self) -> bool:
        return self.executor.epoch == self.epochs.current.epoch and self.executor.has_state

    @property
    def _needs_snapshot(self) -> bool:
        """Whether some certificate on the way is by a committee that this replica never knew."""
        between = range(self.executor.epoch, self.epochs.current.epoch)
        return not self.executor.has_state or any(e not in self.epochs.notaries for e in between)

    def _review(self, now: float) -> None:
        self.consensus.review(now)
        ordering = self.consensus.ordering
        view = (self.epochs.current.epoch, ordering.view)
        if ordering.active and view != self._noticed_view:
            self._noticed_view = view
            for caller in self._callers:
                self._notify(caller)

    def _notify(self, caller: Caller) -> None:
        executed = self._callers[caller] = self.backlog.executed
        position = m.Position(self.epochs.current.epoch, self.consensus.ordering.view, executed)
        self.outbox.send(caller, position)

    def _propose(self, now: float) -> None:
        ordering, limits = self.consensus.ordering, self.limits
        while self.mempool.has_due and ordering.may_propose and self._is_current:
            # Beside a slot in flight, a small batch costs more than waiting to let it grow.
            is_ripe = (
                ordering.in_flight == 0
                or self.mempool.due_bytes >= limits.batch_bytes // 16
                or now - self._proposed_at
                >= max(self.peers.round_trip_s / 4, limits.timeout_s / 25)
            )
            if not is_ripe:
                return
            self._proposed_at = now
            ordering.propose(now + self._wall_offset_s)

    # Consensus

    def _on_vote(self, message: Wire, now: float) -> None:
        consensus = self.consensus
        if isinstance(message, m.Prepare):
            consensus.ordering.on_prepare(message)
        elif isinstance(message, m.Commit):
            consensus.ordering.on_commit(message)
        elif isinstance(message, m.PrePrepare):
            consensus.ordering.on_pre_prepare(message, now + self._wall_offset_s)
        elif isinstance(message, m.Checkpoint):
            if stable := consensus.checkpoints.on_checkpoint(message):
                self._on_stable(stable)
        elif isinstance(message, m.ViewChange):
            consensus.on_view_change(message)
            self._needs_review = True
        elif isinstance(message, m.NewView):
            consensus.on_new_view(message)
            self._needs_review = True

    def _on_own_promise(self, message: Wire, now: float) -> None:
        vote = message.prepare if isinstance(message, m.PrePrepare) else message
        if isinstance(vote, Vote) and vote.epoch == self.epochs.current.epoch:
            if isinstance(vote, m.NewView):
                self.consensus.on_own_new_view(vote)
            else:
                self._on_vote(vote, now)

    def _on_status(self, sender: int, status: m.Status, now: float) -> None:
        epoch, peer = self.epochs.current.epoch, self.peers.by_id.get(sender)
        may_resend = peer is None or now >= peer.resend_after
        if status.epoch < epoch and may_resend:
            for proof in self.epochs.proofs_since(status.epoch):
                self.outbox.send(sender, proof)
        if peer is None:
            return
        previous = peer.status
        self.peers.on_status(peer, status, now)
        self._catch_up.heights[sender], self._needs_poll = status.executed, True
        self._needs_review = self._needs_review or status.suspects or not status.active
        if may_resend:
            size = self.consensus.resend(sender, status, previous) if status.epoch == epoch else 0
            pause = self.limits.status_interval_s / 2 + self.limits.transfer_s(size)
            peer.resend_after = now + pause

    # Checkpoints and epochs

    def _on_own_checkpoint(self, epoch: int, sequence: int, state: m.CheckpointState) -> None:
        self._divergence.on_own(sequence, state.digest)
        consensus = self.consensus
        is_open = epoch == consensus.committee.epoch and sequence > consensus.checkpoints.sequence
        if consensus.votes and is_open:
            vote = self.epochs.notary.sign(m.Checkpoint, 0, sequence, state.digest, state)
            self.outbox.broadcast_after_sync(vote)
        for stable in (*self.epochs.proofs_since(epoch), consensus.checkpoints.stable):
            if stable is not None:
                self._applier.certify(stable)

    def _on_stable(self, stable: m.StableCheckpoint) -> None:
        """Takes a trusted checkpoint of the current epoch."""
        if self.epochs.follow(stable):
            self.outbox.persist(stable)
            self._divergence.on_certified(stable.sequence, stable.certificate.digest)
            resigning = self.consensus.resigning
            self._start_epoch()
            self.consensus.resigning = resigning
            self.outbox.milestones.append(EpochStarted(self.epochs.current))
            for to in (None, *self._callers):
                self.outbox.send(to, stable)
        else:
            self.consensus.on_stable(stable)
        self._applier.certify(stable)

    def _start_epoch(self) -> None:
        committee = self.epochs.current
        self.peers.set_committee(committee)
        heights = self._catch_up.heights
        self._catch_up.heights = {id: heights[id] for id in heights if id in committee.by_id}
        self.mempool.forget_proposals()
        self._needs_review = True
        self.consensus = Consensus(
            self.id,
            self._votes,
            self.epochs.notary,
            self.limits,
            self.outbox,
            self.backlog,
            self.mempool,
            self.peers,
            self.equivocations,
            self._divergence,
        )

    # Catch-up and restart

    def _on_catch_up(self, sender: int, message: Wire, now: float) -> None:
        self._needs_poll = True
        if isinstance(message, m.Fetch | m.FetchChunk):
            # Only a peer's latest is served, since a few bytes ask for megabytes.
            self._fetches[sender] = message
        elif isinstance(message, m.Decisions):
            self._catch_up.on_decisions(sender, message, now)
        elif isinstance(message, m.CertifiedSnapshot):
            self._catch_up.on_offer(sender, message, now)
        elif isinstance(message, m.Chunk) and (
            snapshot := self._catch_up.on_chunk(sender, message, now)
        ):
            self.outbox.persist(snapshot)
            self._applier.restore(snapshot.manifest)
            self.outbox.milestones.append(Restored(snapshot.manifest.sequence))
            if snapshot.stable.certificate.epoch == self.epochs.current.epoch:
                self._on_stable(snapshot.stable)

    def _recover(self, origin: Origin, records: list[LogRecord], is_new: bool) -> None:
        for record in records:
            if isinstance(record, Origin):
                self.epochs.adopt(record.committee)
            elif isinstance(record, m.StableCheckpoint):
                self.epochs.follow(record)
            elif isinstance(record, m.EquivocationProof):
                self.equivocations.recover(record)
        if is_new or origin.committee.epoch > self.epochs.current.epoch:
            self.outbox.persist(origin)
            self.epochs.adopt(origin.committee)
        if snapshot := self.archive.snapshot:
            self._applier.restore(snapshot.manifest)
        self._start_epoch()
        self.consensus.recover(records)
        while self._applier.replay():
            self.outbox.messages.clear()
        self.outbox.milestones.clear()
        self.outbox.exceptions.clear()
