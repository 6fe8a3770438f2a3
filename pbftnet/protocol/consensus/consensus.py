"""Consensus within one epoch: ordering, checkpoints, suspicion and view change, joined."""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.checkpoints import Checkpoints, DivergenceCheck
from pbftnet.protocol.consensus.equivocation import Equivocations
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.ordering import Ordering
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.consensus.suspicion import Suspicion
from pbftnet.protocol.consensus.view_change import ViewChanges, plan_view
from pbftnet.protocol.events import ViewEntered
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.certificates import Notary
from pbftnet.protocol.wire.messages import NewView, PrePrepare, StableCheckpoint, Status, ViewChange
from pbftnet.protocol.wire.records import Accepted, LogRecord, Prepared


class Consensus:
    def __init__(
        self,
        id: int,
        votes: bool,
        notary: Notary,
        limits: Limits,
        outbox: Outbox,
        backlog: Backlog,
        mempool: Mempool,
        peers: Peers,
        equivocations: Equivocations,
        divergence: DivergenceCheck,
    ) -> None:
        self._id = id
        self.committee = notary.committee
        self.votes = votes and id in self.committee.by_id
        self._limits = limits
        self._outbox = outbox
        self._backlog = backlog
        self._peers = peers
        self._equivocations = equivocations
        self._divergence = divergence
        self.ordering = Ordering(
            id, self.votes, notary, limits, outbox, backlog, mempool, equivocations
        )
        self.checkpoints = Checkpoints(id, notary, limits, divergence)
        self.view_changes = ViewChanges(notary, limits)
        self.suspicion = Suspicion(limits, outbox, self.ordering, mempool, peers)
        self.resigning = False
        self.entered_view = 0
        self._new_view: NewView | None = None
        self._suspicion_reason: str | None = None
        self._reason = ""
        self._announced: tuple[int, bool, bool] | None = None
        self._announced_at = 0.0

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

    def on_view_change(self, view_change: ViewChange) -> None:
        self.view_changes.add(view_change)
        view = self.view_changes.view_to_join()
        if view > self.ordering.view:
            self._leave_for(view, self._suspicion_reason or "other members had left the view")
        ordering = self.ordering
        if (
            self.votes
            and not ordering.active
            and ordering.primary == self._id
            and (new_view := self.view_changes.sign_new_view(ordering.view))
        ):
            self._outbox.persist(new_view)
            self._outbox.broadcast_after_sync(new_view)
            self._enter(new_view)
            # Nobody may be shown it before it is on disk; it comes back here once it is.
            self._new_view = None

    def on_new_view(self, new_view: NewView) -> None:
        ordering = self.ordering
        if new_view.view < ordering.view or (new_view.view == ordering.view and ordering.active):
            return
        if not self.view_changes.is_valid_new_view(new_view):
            raise ProtocolError("a new-view is not backed by its view-changes")
        if new_view.view > ordering.view:
            self._reason = "the committee had moved on"
        self._outbox.persist(new_view)
        self._enter(new_view)

    def on_own_new_view(self, new_view: NewView) -> None:
        if new_view.view == self.ordering.view:
            self._new_view = new_view

    def _leave_for(self, view: int, reason: str) -> None:
        self._reason, self._suspicion_reason = reason, None
        self.ordering.leave_view(view)
        self.suspicion.on_view_left()
        if self.votes:
            prepared = self.ordering.prepared_certificates()
            view_change = self.view_changes.sign(view, self.checkpoints.stable, prepared)
            self._outbox.persist(view_change)
            self._outbox.broadcast_after_sync(view_change)

    def _enter(self, new_view: NewView) -> None:
        self._install(new_view)
        self.suspicion.restart()
        self._suspicion_reason = None
        self._outbox.counters["view_changes"] += 1
        view = new_view.view
        self._outbox.milestones.append(
            ViewEntered(self.committee.epoch, view, self.committee.primary(view), self._reason)
        )

    def _install(self, new_view: NewView) -> None:
        plan = plan_view(new_view.view_changes)
        if plan.stable is not None:
            self.on_stable(plan.stable)
        self._new_view, self.entered_view = new_view, new_view.view
        self.ordering.enter_view(new_view.view, plan.last, plan.digests)

    # Suspicion

    def tick(self, elapsed: float, is_behind: bool) -> None:
        ordering = self.ordering
        if not ordering.active:
            if self.view_changes.has_quorum_from(ordering.view):
                self.suspicion.await_new_view(elapsed)
        elif is_behind:
            self.suspicion.reason = None
        elif ordering.primary != self._id:
            self.suspicion.judge_primary(elapsed)

    def review(self, now: float) -> None:
        """Echo a suspicion at f+1, leave the view at a quorum, and tell the others."""
        view = self.ordering.view
        statuses = self._peers.fresh_statuses(now)
        suspecting = {
            id
            for id, status in statuses.items()
            if status.epoch == self.committee.epoch
            and (status.view, status.suspects) > (view, False)
        }
        self._suspicion_reason = self._own_reason(suspecting)
        suspecting.update(id for id, each in self.view_changes.latest.items() if each.view > view)
        if self._suspicion_reason is None and len(suspecting) > self.committee.f:
            self._suspicion_reason = "other members suspected the primary"
        if self._suspicion_reason and len(suspecting) + 1 >= self.committee.quorum:
            self._leave_for(view + 1, self._suspicion_reason)
            self._suspicion_reason = self._own_reason(set())

        stance = (self.ordering.view, self.ordering.active, self._suspicion_reason is not None)
        settled = stance[1:] == (True, False) and not self.suspicion.has_work and not suspecting
        interval = self._limits.status_interval_s * (2 if settled else 1)
        if stance != self._announced or now >= self._announced_at + interval:
            self._announced, self._announced_at = stance, now
            for id in self._peers.by_id:
                self.send_status(id, now)

    def _own_reason(self, suspecting: set[int]) -> str | None:
        primary = self.ordering.primary
        if primary == self._id:
            if (self.resigning or not self.votes) and self._peers.by_id:
                return "the primary stepped down"
        elif self._peers.by_id[primary].lost:
            return "the connection to the primary was lost"
        elif primary in self._equivocations.against:
            return "the primary signed conflicting votes"
        elif primary in suspecting:
            return self.suspicion.reason or "the primary stepped down"
        return self.suspicion.reason

    # Resending

    def send_status(self, to: int, now: float) -> None:
        ordering = self.ordering
        status = Status(
            self.committee.epoch,
            ordering.view,
            ordering.active,
            self._suspicion_reason is not None,
            ordering.decided,
            self._backlog.executed,
            self.checkpoints.sequence,
            int(now * 1e6),
            self._peers.echo_us(self._peers.by_id[to], now),
        )
        self._outbox.send(to, status)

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
        if new_view is not None:
            self._install(new_view)
        for record in records:
            if isinstance(record, Accepted | Prepared):
                self.ordering.recover(record)
        if view_change is not None and view_change.view > self.entered_view:
            self.ordering.leave_view(view_change.view)
            self._reason = "a view change was under way at the last stop"
            self._outbox.broadcast_after_sync(view_change)
