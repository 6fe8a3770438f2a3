"""The normal case of PBFT (§4.2): pre-prepare, prepare and commit, within one epoch.

Unlike the paper's, a pre-prepare counts as the primary's prepare, and the prepares of all members
decide a slot without commits.
"""

from collections.abc import Iterator, Mapping

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.fast_path import FastPath
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate, Notary, VoteSet
from pbftnet.protocol.wire.messages import (
    Acceptance,
    Commit,
    EquivocationProof,
    Prepare,
    PrePrepare,
    Proposal,
)
from pbftnet.protocol.wire.records import Accepted, Prepared

_SLOW_SYNC_S = 0.00025
"""A quicker sync takes less time than one more message to each backup."""


class Slot:
    __slots__ = ("accepted", "commits", "committed", "prepared", "prepares", "quorum_at", "seen_at")

    def __init__(self, now: float) -> None:
        self.prepares: VoteSet[Prepare] = VoteSet()
        self.commits: VoteSet[Commit] = VoteSet()
        self.accepted: Acceptance | None = None
        self.prepared: Certificate | None = None
        self.committed = False
        self.seen_at = now
        self.quorum_at: float | None = None

    @property
    def accepted_view(self) -> int:
        return self.accepted.view if self.accepted else -1


class Ordering:
    def __init__(
        self,
        id: int,
        may_vote: bool,
        notary: Notary,
        limits: Limits,
        outbox: Outbox,
        backlog: Backlog,
        mempool: Mempool,
        equivocations: Equivocations,
    ) -> None:
        self._id = id
        self._may_vote = may_vote
        self._notary = notary
        self._committee = committee = notary.committee
        self._limits = limits
        self._outbox = outbox
        self._backlog = backlog
        self._mempool = mempool
        self._equivocations = equivocations
        self._fast_path = FastPath(limits, committee.start)
        self._held_commits: dict[int, Prepare] = {}
        self.slots: dict[int, Slot] = {}
        self.view = 0
        self.active = True
        self.primary = committee.primary(0).id
        self.low_watermark = committee.start
        self._carried = committee.start
        """The last slot that the new-view settled. Fresh proposals come after it."""
        self._decided = committee.start
        self.last_accepted = committee.start
        self.vote_mark = committee.start
        """No write can have completed with this replica's help beyond this slot."""
        self.mistimed_at: float | None = None
        """When the primary last proposed a time that is far from this replica's."""
        self.is_everyone_here = False
        self.sync_s = 0.0
        """How long this replica's own prepares typically wait for its disk."""

    @property
    def decided(self) -> int:
        """Every slot up to this one is known to be committed."""
        decided = max(self._decided, self.low_watermark, self._backlog.executed)
        while (slot := self.slots.get(decided + 1)) is not None and slot.committed:
            decided += 1
        self._decided = decided
        return decided

    @property
    def in_flight(self) -> int:
        return max(0, max(self.last_accepted, self.vote_mark) - self.decided)

    @property
    def is_next_proposed(self) -> bool:
        """A proposal behind a hole is no work in progress."""
        slot = self.slots.get(self.decided + 1)
        return slot is not None and slot.accepted_view == self.view

    @property
    def may_propose(self) -> bool:
        # Half the window stays free for backups whose checkpoint becomes stable later.
        return (
            self.primary == self._id
            and self.active
            and self._may_vote
            and self.in_flight < self._limits.pipeline_depth
            and self.next_sequence <= self.low_watermark + self._limits.window // 2
        )

    @property
    def next_sequence(self) -> int:
        return max(self.last_accepted, self.decided) + 1

    def propose(self, batch: Batch, now: float) -> None:
        sequence = self.next_sequence
        if batch.size <= self._limits.early_batch_bytes and self.sync_s > _SLOW_SYNC_S:
            self._outbox.send(None, Proposal(self._committee.epoch, self.view, sequence, batch))
        self._backlog.store(sequence, batch)
        prepare = self._accept(sequence, batch.digest, now)
        self._outbox.broadcast_after_sync(PrePrepare(prepare, batch))

    def on_pre_prepare(self, message: PrePrepare, now: float, wall_s: float) -> None:
        prepare, batch = message.prepare, message.batch
        if prepare.digest != batch.digest:
            raise ProtocolError("a pre-prepare names another batch than it carries")
        self.on_proposal(prepare.signer, prepare, batch, now, wall_s)
        self.on_prepare(prepare, now)

    def on_proposal(
        self, sender: int, place: Prepare | Proposal, batch: Batch, now: float, wall_s: float
    ) -> None:
        sequence = place.sequence
        slot = self._slot(sequence, now)
        if slot is None or sender != self.primary or not self._is_fresh(place, slot):
            self._backlog.offer(sequence, batch)
        elif not self._may_vote:
            self._backlog.store(sequence, batch)
            slot.accepted = Acceptance(sequence, self.view, batch.digest)
        elif abs(batch.timestamp_ms / 1000 - wall_s) > self._limits.clock_skew_s:
            self.mistimed_at = now
            self._backlog.offer(sequence, batch)
        elif self._mempool.vouches_for(batch, self._committee.positions[self._id]):
            self._backlog.store(sequence, batch)
            self._outbox.broadcast_after_sync(self._accept(sequence, batch.digest, now))
        else:
            self._backlog.offer(sequence, batch)

    def on_prepare(self, prepare: Prepare, now: float) -> None:
        slot = self._slot(prepare.sequence, now)
        if slot is None:
            return
        if standing := slot.prepares.add(prepare):
            self._equivocations.compare(self._notary, standing, prepare)
            return
        if prepare.signer == self._id and slot.seen_at:
            self.sync_s += (min(now - slot.seen_at, self._limits.timeout_s) - self.sync_s) / 8
        proposal = slot.prepares.votes.get(self.primary)
        if proposal and proposal.digest != prepare.digest and proposal.view == prepare.view:
            self._equivocations.show(self._notary, prepare.signer, proposal)
        if len(slot.prepares.votes) >= self._committee.quorum:
            self._count_prepares(slot, prepare, now)

    def on_commit(self, commit: Commit, now: float) -> None:
        slot = self._slot(commit.sequence, now)
        if slot is None:
            return
        if standing := slot.commits.add(commit):
            self._equivocations.compare(self._notary, standing, commit)
            return
        if not slot.committed and (certificate := slot.commits.certify(self._notary, commit)):
            self._decide(slot, certificate)
        # Its sender is not waiting for every prepare, so it needs this replica's commit.
        if commit.signer != self._id and (prepare := slot.prepares.votes.get(commit.signer)):
            self._commit_if_prepared(slot, prepare)
        if held := self._held_commits.get(commit.sequence):
            self._commit_if_prepared(slot, held)

    def on_evidence(self, evidence: EquivocationProof) -> None:
        shown = evidence.votes[0]
        if shown.epoch != self._committee.epoch:
            return
        if len(evidence.votes) == 2:
            self._equivocations.on_proof(self._notary, shown, evidence.votes[1])
        elif not self._notary.is_authentic(shown):
            raise ProtocolError("a vote that was shown as evidence is not signed")
        elif (slot := self.slots.get(shown.sequence)) and (
            held := slot.prepares.votes.get(shown.signer)
        ):
            self._equivocations.compare(self._notary, held, shown)

    def release_commits(self, now: float) -> None:
        """Stop waiting for a last prepare that is overdue."""
        for sequence, prepare in list(self._held_commits.items()):
            slot = self.slots[sequence]
            waited_s = now - (slot.quorum_at or 0.0)
            if waited_s > 2 * self._fast_path.patience_s or not self.is_everyone_here:
                self._fast_path.on_waited_in_vain(now, waited_s)
                self._commit_if_prepared(slot, prepare)

    def leave_view(self, view: int) -> None:
        self.view, self.active, self.mistimed_at = view, False, None
        self.primary = self._committee.primary(view).id
        self._held_commits.clear()
        self._mempool.forget_proposals()

    def enter_view(self, view: int, last: int, digests: Mapping[int, bytes], now: float) -> None:
        """Vote again for what the new-view carries over. Those batches are not judged again."""
        self.leave_view(view)
        self.active = True
        self._carried = self.last_accepted = self.vote_mark = last
        for sequence, digest in digests.items():
            is_own = self.primary == self._id and sequence > self._backlog.executed
            if is_own and (batch := self._backlog.batch(sequence, digest)):
                self._mempool.on_proposed(sequence, batch)
            if self._may_vote and self._slot(sequence, now) is not None:
                self._outbox.broadcast_after_sync(self._accept(sequence, digest, now))

    def advance_window(self, low_watermark: int) -> None:
        self.low_watermark = low_watermark
        self.slots = {s: slot for s, slot in self.slots.items() if s > low_watermark}
        self._held_commits = {s: p for s, p in self._held_commits.items() if s > low_watermark}

    def prepared_certificates(self) -> tuple[Certificate, ...]:
        return tuple(slot.prepared for _, slot in sorted(self.slots.items()) if slot.prepared)

    def acceptances(self) -> tuple[Acceptance, ...]:
        return tuple(slot.accepted for _, slot in sorted(self.slots.items()) if slot.accepted)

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
        if claim.epoch != self._committee.epoch:
            return
        if view == self.view:
            self.vote_mark = max(self.vote_mark, sequence)
        slot = self._slot(sequence, 0.0)
        if slot is None:
            return
        if isinstance(record, Prepared):
            slot.prepared = record.certificate
            if view == self.view:
                self._outbox.broadcast_after_sync(
                    self._notary.sign(Commit, view, sequence, claim.digest)
                )
        elif slot.accepted_view < view:
            slot.accepted = Acceptance(sequence, view, claim.digest)
            if view == self.view:
                self.last_accepted = max(self.last_accepted, sequence)
                self._outbox.broadcast_after_sync(
                    self._notary.sign(Prepare, view, sequence, claim.digest)
                )

    def _slot(self, sequence: int, now: float) -> Slot | None:
        slot = self.slots.get(sequence)
        if slot is None and 0 < sequence - self.low_watermark <= self._limits.window:
            slot = self.slots[sequence] = Slot(now)
        return slot

    def _is_fresh(self, place: Prepare | Proposal, slot: Slot) -> bool:
        return (
            self.active
            and place.view == self.view
            and place.sequence > max(self._carried, self._backlog.executed)
            and slot.accepted_view < self.view
        )

    def _accept(self, sequence: int, digest: bytes, now: float) -> Prepare:
        slot = self.slots.get(sequence) or self.slots.setdefault(sequence, Slot(now))
        slot.accepted = Acceptance(sequence, self.view, digest)
        slot.seen_at, slot.quorum_at = now, None
        self.last_accepted = max(self.last_accepted, sequence)
        self.vote_mark = max(self.vote_mark, sequence)
        self._outbox.persist(Accepted(self._committee.epoch, self.view, sequence, digest))
        return self._notary.sign(Prepare, self.view, sequence, digest)

    def _count_prepares(self, slot: Slot, prepare: Prepare, now: float) -> None:
        sequence, count = prepare.sequence, len(slot.prepares.matching(prepare))
        if count < self._committee.quorum:
            return
        if slot.quorum_at is None:
            slot.quorum_at = now
            self._fast_path.on_quorum(now - slot.seen_at)
        if count == len(self._committee.members) and self._limits.takes_fast_path:
            self._fast_path.on_unanimous(sequence, now - slot.quorum_at)
            if not slot.committed and self._decide_unanimously(slot, prepare):
                self._outbox.counters["fast_slots"] += 1
                if not slot.commits.votes:
                    self._held_commits.pop(sequence, None)
                    return
        elif (
            self.is_everyone_here
            and not (slot.commits.votes or slot.committed)
            and self._fast_path.is_likely(sequence, now)
        ):
            self._held_commits[sequence] = prepare
            return
        self._commit_if_prepared(slot, prepare)

    def _decide_unanimously(self, slot: Slot, prepare: Prepare) -> bool:
        batch = self._backlog.batch(prepare.sequence, prepare.digest)
        if batch is None or batch.version == 0:
            return False
        certificate = slot.prepares.certify(self._notary, prepare, len(self._committee.members))
        if certificate is not None:
            self._decide(slot, certificate)
        return slot.committed

    def _decide(self, slot: Slot, certificate: Certificate) -> None:
        slot.committed = True
        self._backlog.decide(certificate)

    def _commit_if_prepared(self, slot: Slot, prepare: Prepare) -> None:
        if self._held_commits.get(prepare.sequence) is prepare:
            del self._held_commits[prepare.sequence]
        if not (self._may_vote and self.active and prepare.view == self.view):
            return
        if slot.prepared is not None and slot.prepared.view == self.view:
            return
        if certificate := slot.prepares.certify(self._notary, prepare):
            slot.prepared = certificate
            self._held_commits.pop(prepare.sequence, None)
            self.vote_mark = max(self.vote_mark, prepare.sequence)
            # A later view change must still find this certificate after a restart.
            self._outbox.persist(Prepared(certificate))
            self._outbox.broadcast_after_sync(
                self._notary.sign(Commit, self.view, prepare.sequence, prepare.digest)
            )
