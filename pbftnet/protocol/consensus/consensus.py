"""Consensus within one epoch: ordering, checkpoints, suspicion and view change, joined."""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.checkpoints import Checkpoints
from pbftnet.protocol.consensus.divergence import Divergence
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.ordering import Ordering
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.consensus.suspicion import Suspicion
from pbftnet.protocol.consensus.view_change import ViewChanges, plan_view
from pbftnet.protocol.events import ViewEntered
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.certificates import Kind, Notary, VoteSet
from pbftnet.protocol.wire.messages import (
    NewView,
    PrePrepare,
    StableCheckpoint,
    Status,
    Suspect,
    Suspected,
    ViewChange,
)
from pbftnet.protocol.wire.records import Accepted, LogRecord, Prepared


class Consensus:
    def __init__(
        self,
        id: int,
        may_vote: bool,
        notary: Notary,
        limits: Limits,
        outbox: Outbox,
        backlog: Backlog,
        mempool: Mempool,
        peers: Peers,
        equivocations: Equivocations,
        divergence: Divergence,
    ) -> None:
        self._id = id
        self.committee = notary.committee
        self.may_vote = may_vote and id in self.committee.by_id
        self._notary = notary
        self._limits = limits
        self._outbox = outbox
        self._peers = peers
        self._equivocations = equivocations
        self._divergence = divergence
        self.ordering = Ordering(
            id, self.may_vote, notary, limits, outbox, backlog, mempool, equivocations
        )
        self.checkpoints = Checkpoints(id, notary, limits, divergence)
        self.view_changes = ViewChanges(notary, limits)
        self.suspicion = Suspicion(
            self.committee.f, limits, outbox, self.ordering, backlog, mempool, peers
        )
        self.resigning = False
        self.entered_view = 0
        self._new_view: NewView | None = None
        self._suspicion_reason: str | None = None
        self._reason = ""
        self._suspected: Suspected | None = None
        self._own_suspicion: Suspect | None = None
        self.is_settled = True

    # Checkpoints

    def on_stable(self, stable: StableCheckpoint) -> None:
        """Takes a trusted checkpoint of this epoch that does not end it."""
        if stable.sequence > self.checkpoints.sequence:
            self._outbox.persist(stable)
            self._move_window(stable)

    def _move_window(self, stable: StableCheckpoint) -> None:
        self.checkpoints.advance(stable)
        self.ordering.advance_window(stable.sequence)
        self._divergence.on_certified(stable.sequence, stable.certificate.digest)

    # View change

    def on_view_change(self, view_change: ViewChange, now: float) -> None:
        self.view_changes.add(view_change)
        view = self.view_changes.view_to_join()
        if view > self.ordering.view and self.may_vote:
            self._leave_for(view, self._suspicion_reason or "other members had left the view")
        ordering = self.ordering
        if (
            self.may_vote
            and not ordering.active
            and ordering.primary == self._id
            and (new_view := self.view_changes.sign_new_view(ordering.view))
        ):
            self._outbox.persist(new_view)
            self._outbox.broadcast_after_sync(new_view)
            self._enter(new_view, now)
            # Nobody may be shown it before it is on disk; it comes back here once it is.
            self._new_view = None

    def on_new_view(self, new_view: NewView, now: float) -> None:
        ordering = self.ordering
        if new_view.view < ordering.view or (new_view.view == ordering.view and ordering.active):
            return
        if not self.view_changes.is_valid_new_view(new_view):
            raise ProtocolError("a new-view is not backed by its view-changes")
        if new_view.view > ordering.view:
            self._reason = "the committee had moved on"
        self._outbox.persist(new_view)
        self._enter(new_view, now)

    def on_suspected(self, suspected: Suspected) -> None:
        """So no replica stays alone in having left a view, whatever the others have forgotten."""
        certificate = suspected.certificate
        if certificate.view >= self.ordering.view and self.may_vote:
            if not self._notary.is_valid(certificate, Kind.SUSPICION):
                raise ProtocolError("a suspicion is not backed by its certificate")
            self._suspected = suspected
            self._outbox.persist(suspected)
            reason = self._suspicion_reason or "a quorum had suspected the primary"
            self._leave_for(certificate.view + 1, reason)

    def on_own_new_view(self, new_view: NewView) -> None:
        if new_view.view == self.ordering.view:
            self._new_view = new_view

    def _leave_for(self, view: int, reason: str) -> None:
        self._reason, self._suspicion_reason = reason, None
        self.ordering.leave_view(view)
        self.suspicion.on_view_left()
        prepared, accepted = self.ordering.prepared_certificates(), self.ordering.acceptances()
        view_change = self.view_changes.sign(view, self.checkpoints.stable, prepared, accepted)
        self._outbox.persist(view_change)
        self._outbox.broadcast_after_sync(view_change)

    def _enter(self, new_view: NewView, now: float) -> None:
        self._install(new_view, now)
        self.suspicion.restart()
        self._suspicion_reason = None
        self._outbox.counters["view_changes"] += 1
        view = new_view.view
        self._outbox.news.append(
            ViewEntered(self.committee.epoch, view, self.committee.primary(view), self._reason)
        )

    def _install(self, new_view: NewView, now: float) -> None:
        plan = plan_view(new_view.view_changes, self.committee.f)
        if plan.stable is not None:
            self.on_stable(plan.stable)
        self._new_view, self.entered_view = new_view, new_view.view
        self.ordering.enter_view(new_view.view, plan.last, plan.digests, now)

    # Suspicion

    @property
    def suspects(self) -> bool:
        return self._suspicion_reason is not None

    def tick(self, elapsed: float, executing_s: float | None, due_tick: int | None) -> None:
        """`executing_s` is None where this replica is too far behind to judge anyone."""
        ordering = self.ordering
        if not ordering.active:
            if self.view_changes.has_quorum_from(ordering.view):
                self.suspicion.await_new_view(elapsed)
        elif executing_s is None or self._id not in self.committee.by_id:
            self.suspicion.restart()
        elif ordering.primary != self._id:
            self.suspicion.judge_primary(elapsed, executing_s, due_tick)

    def review(self, now: float, is_able: bool) -> None:
        """Echo a suspicion at f+1, and leave the view at a quorum."""
        view, statuses = self.ordering.view, self._peers.fresh_statuses(now)
        suspecting = {
            id: status.suspicion
            for id, status in statuses.items()
            if status.epoch == self.committee.epoch
            and (status.view, status.suspects) > (view, False)
        }
        # Or a committee in which nobody can execute would go round and round.
        is_outdone = not is_able and sum(s.is_able for s in statuses.values()) > self.committee.f
        reason = self._own_reason(now, self.ordering.primary in suspecting, is_outdone)
        left = {id for id, each in self.view_changes.latest.items() if each.view > view}
        if reason is None and len(left | suspecting.keys()) > self.committee.f:
            reason = "other members suspected the primary"
        self._suspicion_reason = reason
        if self.may_vote and len(suspecting) + 1 >= self.committee.quorum:
            votes = VoteSet[Suspect]()
            own = self.suspicion_of(view)
            for id, vote in (*suspecting.items(), (self._id, own)):
                if vote is not None and (vote.signer, vote.sequence) == (id, 0):
                    votes.add(vote)
            if own is not None and (certificate := votes.certify(self._notary, own)):
                self.on_suspected(Suspected(certificate))
                self._suspicion_reason = self._own_reason(now, False, is_outdone)
        self.is_settled = self.ordering.active and not (
            self.suspects or self.suspicion.has_work or suspecting or left
        )

    def suspicion_of(self, view: int) -> Suspect | None:
        """This replica's signed word, if it suspects that view or has left it."""
        is_member = self._id in self.committee.by_id
        if not is_member or (self.ordering.view, self.suspects) <= (view, False):
            return None
        if self._own_suspicion is None or self._own_suspicion.view != view:
            self._own_suspicion = self._notary.sign(Suspect, view, 0, bytes(32))
        return self._own_suspicion

    def _own_reason(self, now: float, has_stepped_down: bool, is_outdone: bool) -> str | None:
        primary, mistimed_at = self.ordering.primary, self.ordering.mistimed_at
        if primary == self._id:
            if (self.resigning or is_outdone or not self.may_vote) and self._peers.members:
                return "the primary stepped down"
        elif self._peers.members[primary].lost:
            return "the connection to the primary was lost"
        elif primary in self._equivocations.against:
            return "the primary signed conflicting votes"
        elif mistimed_at is not None and now < mistimed_at + self._limits.timeout_s:
            return "the primary's timestamps were far from this node's clock"
        elif has_stepped_down:
            return self.suspicion.reason or "the primary stepped down"
        return self.suspicion.reason

    # Resending

    def resend(self, to: int, status: Status, previous: Status | None) -> int:
        """Send what the peer has lacked for two statuses running. Returns the bytes of batches."""
        previous = previous or status
        ordering, stable, send = self.ordering, self.checkpoints.stable, self._outbox.send
        if status.stable == previous.stable:
            if stable is not None and stable.sequence > status.stable:
                send(to, stable)
            for vote in self.checkpoints.own_votes():
                if vote.sequence > status.stable:
                    send(to, vote)

        position = (status.view, status.active)
        if position != (previous.view, previous.active):
            return 0
        new_view, view_change = self._new_view, self.view_changes.latest.get(self._id)
        if new_view is not None and position < (new_view.view, True):
            send(to, new_view)
        if not ordering.active and view_change is not None:
            send(to, view_change)
        if self._suspected and status.view <= self._suspected.certificate.view:
            send(to, self._suspected)

        sent = 0
        if position == (ordering.view, True) and status.decided == previous.decided:
            for message in ordering.missed_by(to, status.decided):
                send(to, message)
                sent += message.batch.size if isinstance(message, PrePrepare) else 0
                if sent > self._limits.fetch_bytes:
                    break
        return sent

    # Restart

    def recover(self, records: list[LogRecord]) -> None:
        epoch = self.committee.epoch
        new_view = view_change = None
        for record in records:
            if isinstance(record, StableCheckpoint):
                if (
                    record.certificate.epoch == epoch
                    and record.sequence > self.checkpoints.sequence
                ):
                    self._move_window(record)
            elif isinstance(record, NewView) and record.epoch == epoch:
                new_view = record
            elif isinstance(record, ViewChange) and record.epoch == epoch:
                view_change = record
            elif isinstance(record, Suspected) and record.certificate.epoch == epoch:
                self._suspected = record
        if new_view is not None:
            self._install(new_view, 0.0)
        for record in records:
            if isinstance(record, Accepted | Prepared):
                self.ordering.recover(record)
        if view_change is not None and view_change.view > self.entered_view:
            self.ordering.leave_view(view_change.view)
            self._reason = "a view change was under way at the last stop"
            self._outbox.broadcast_after_sync(view_change)
