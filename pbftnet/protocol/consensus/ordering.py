"""The normal case of PBFT: pre-prepare, prepare and commit, within one epoch."""

from collections.abc import Iterator, Mapping

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate, Notary, VoteSet
from pbftnet.protocol.wire.messages import Commit, EquivocationProof, Prepare, PrePrepare
from pbftnet.protocol.wire.records import Accepted, Prepared


class Slot:
    __slots__ = ("accepted_view", "commits", "committed", "prepared", "prepares")

    def __init__(self) -> None:
        self.prepares: VoteSet[Prepare] = VoteSet()
        self.commits: VoteSet[Commit] = VoteSet()
        self.accepted_view = -1
        self.prepared: Certificate | None = None
        self.committed = False


class Ordering:
    def __init__(
        self,
        id: int,
        votes: bool,
        notary: Notary,
        limits: Limits,
        outbox: Outbox,
        backlog: Backlog,
        mempool: Mempool,
        equivocations: Equivocations,
    ) -> None:
        self._id = id
        self._votes = votes
        self._notary = notary
        self._limits = limits
        self._outbox = outbox
        self._backlog = backlog
        self._mempool = mempool
        self._equivocations = equivocations
        start = notary.committee.start
        self.slots: dict[int, Slot] = {}
        self.view = 0
        self.active = True
        self.primary = notary.committee.primary(0).id
        self.stable = start
        self._carried = start
        """The last slot that the new-view settled. Fresh proposals come after it."""
        self._decided = start
        self.last_accepted = start
        self.backdated_in_a_row = 0
        self.commit_mark = start
        """No write can have completed with this replica's help beyond this slot."""

    @property
    def decided(self) -> int:
        """Every slot up to this one is known to be committed."""
        decided = max(self._decided, self.stable, self._backlog.executed)
        while (slot := self.slots.get(decided + 1)) is not None and slot.committed:
            decided += 1
        self._decided = decided
        return decided

    @property
    def in_flight(self) -> int:
        return max(0, max(self.last_accepted, self.commit_mark) - self.decided)

    @property
    def may_propose(self) -> bool:
        # Half the window stays free for backups whose checkpoint becomes stable later.
        return (
            self.primary == self._id
            and self.active
            and self._votes
            and self.in_flight < self._limits.pipeline_depth
            and self._next_sequence <= self.stable + self._limits.window // 2
        )

    @property
    def _next_sequence(self) -> int:
        return max(self.last_accepted, self.decided) + 1

    def propose(self, wall_s: float) -> None:
        sequence = self._next_sequence
        if batch := self._mempool.take_batch(sequence, int(wall_s * 1000)):
            self._backlog.store(sequence, batch)
            self._outbox.broadcast_after_sync(
                PrePrepare(self._accept(sequence, batch.digest), batch)
            )

    def on_pre_prepare(self, message: PrePrepare, wall_s: float) -> None:
        prepare, batch = message.prepare, message.batch
        sequence = prepare.sequence
        if prepare.digest != batch.digest:
            raise ProtocolError("a pre-prepare names another batch than it carries")
        slot = self._slot(sequence)
        if slot is not None and self._is_acceptable(prepare, slot, batch, wall_s):
            if not self._mempool.is_authentic(batch, self._id):
                raise ProtocolError("a pre-prepare carries a forged bundle")
            self._backlog.store(sequence, batch)
            self._mempool.on_proposed(sequence, batch)
            is_backdated = batch.timestamp_ms < (wall_s - self._limits.clock_skew_s) * 1000
            self.backdated_in_a_row = self.backdated_in_a_row + 1 if is_backdated else 0
            if self._votes:
                self._outbox.broadcast_after_sync(self._accept(sequence, batch.digest))
            else:
                slot.accepted_view = self.view
        else:
            self._backlog.offer(sequence, batch)
        self.on_prepare(prepare)

    def on_prepare(self, prepare: Prepare) -> None:
        slot = self._slot(prepare.sequence)
        if slot is None:
            return
        if standing := slot.prepares.add(prepare):
            self._equivocations.compare(self._notary, standing, prepare)
            return
        proposal = slot.prepares.votes.get(self.primary)
        if proposal and proposal.digest != prepare.digest and proposal.view == prepare.view:
            self._outbox.send(prepare.signer, EquivocationProof((proposal,)))
        self._commit_if_prepared(slot, prepare)

    def on_commit(self, commit: Commit) -> None:
        slot = self._slot(commit.sequence)
        if slot is None:
            return
        if standing := slot.commits.add(commit):
            self._equivocations.compare(self._notary, standing, commit)
        elif not slot.committed and (certificate := slot.commits.certify(self._notary, commit)):
            slot.committed = True
            self._backlog.decide(certificate)

    def on_evidence(self, evidence: EquivocationProof) -> None:
        shown = evidence.votes[0]
        if len(evidence.votes) == 2:
            self._equivocations.compare(self._notary, shown, evidence.votes[1])
        elif (slot := self.slots.get(shown.sequence)) and (
            held := slot.prepares.votes.get(shown.signer)
        ):
            self._equivocations.compare(self._notary, held, shown)

    def leave_view(self, view: int) -> None:
        self.view, self.active, self.backdated_in_a_row = view, False, 0
        self.primary = self._notary.committee.primary(view).id
        self._mempool.forget_proposals()

    def enter_view(self, view: int, last: int, digests: Mapping[int, bytes]) -> None:
        """Vote again for what the new-view carries over. Those batches are not judged again."""
        self.leave_view(view)
        self.active = True
        self._carried = self.last_accepted = self.commit_mark = last
        for sequence, digest in digests.items():
            if sequence > self._backlog.executed and (
                batch := self._backlog.batch(sequence, digest)
            ):
                self._mempool.on_proposed(sequence, batch)
            if self._votes and self._slot(sequence) is not None:
                self._outbox.broadcast_after_sync(self._accept(sequence, digest))

    def advance_window(self, stable: int) -> None:
        self.stable = stable
        self.slots = {sequence: slot for sequence, slot in self.slots.items() if sequence > stable}

    def prepared_certificates(self) -> tuple[Certificate, ...]:
        return tuple(slot.prepared for _, slot in sorted(self.slots.items()) if slot.prepared)

    def missed_by(self, peer: int, decided: int) -> Iterator[PrePrepare | Prepare | Commit]:
        """This replica's own messages of this view, for a peer that is stuck at `decided`."""
        for sequence in sorted(s for s in self.slots if s > decided):
            slot = self.slots[sequence]
            prepare = slot.prepares.votes.get(self._id)
            if prepare is not None and prepare.view == self.view:
                theirs = slot.prepares.votes.get(peer)
                lacks_batch = (
                    self.primary == self._id
                    and sequence > self._carried
                    and (theirs is None or theirs.view < self.view)
                )
                batch = self._backlog.batch(sequence, prepare.digest) if lacks_batch else None
                yield prepare if batch is None else PrePrepare(prepare, batch)
            if commit := slot.commits.votes.get(self._id):
                yield commit

    def recover(self, record: Accepted | Prepared) -> None:
        """Take up a promise of an earlier run, once the window and last new-view are restored."""
        claim = record if isinstance(record, Accepted) else record.certificate
        view, sequence = claim.view, claim.sequence
        if claim.epoch != self._notary.committee.epoch:
            return
        if isinstance(record, Prepared) and view == self.view:
            self.commit_mark = max(self.commit_mark, sequence)
        slot = self._slot(sequence)
        if slot is None:
            return
        if isinstance(record, Prepared):
            slot.prepared = record.certificate
            if view == self.view:
                self._outbox.broadcast_after_sync(
                    self._notary.sign(Commit, view, sequence, claim.digest)
                )
        elif view == self.view and slot.accepted_view < view:
            slot.accepted_view = view
            self.last_accepted = max(self.last_accepted, sequence)
            self._outbox.broadcast_after_sync(
                self._notary.sign(Prepare, view, sequence, claim.digest)
            )

    def _slot(self, sequence: int) -> Slot | None:
        slot = self.slots.get(sequence)
        if slot is None and self.stable < sequence <= self.stable + self._limits.window:
            slot = self.slots[sequence] = Slot()
        return slot

    def _is_acceptable(self, prepare: Prepare, slot: Slot, batch: Batch, wall_s: float) -> bool:
        return (
            self.active
            and prepare.view == self.view
            and prepare.signer == self.primary
            and prepare.sequence > max(self._carried, self._backlog.executed)
            and slot.accepted_view < self.view
            and batch.timestamp_ms <= (wall_s + self._limits.clock_skew_s) * 1000
        )

    def _accept(self, sequence: int, digest: bytes) -> Prepare:
        self.slots.setdefault(sequence, Slot()).accepted_view = self.view
        self.last_accepted = max(self.last_accepted, sequence)
        self._outbox.persist(Accepted(self._notary.committee.epoch, self.view, sequence, digest))
        return self._notary.sign(Prepare, self.view, sequence, digest)

    def _commit_if_prepared(self, slot: Slot, prepare: Prepare) -> None:
        if not (self._votes and self.active and prepare.view == self.view):
            return
        if slot.prepared is not None and slot.prepared.view == self.view:
            return
        if certificate := slot.prepares.certify(self._notary, prepare):
            slot.prepared = certificate
            self.commit_mark = max(self.commit_mark, prepare.sequence)
            # A later view change must still find this certificate after a restart.
            self._outbox.persist(Prepared(certificate))
            self._outbox.broadcast_after_sync(
                self._notary.sign(Commit, self.view, prepare.sequence, prepare.digest)
            )
