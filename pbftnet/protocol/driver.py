"""The one door to a replica. The daemon, the simulator and the benchmark use nothing else.

driver = Driver(...)
while driver.replay(): ...
driver.tick(now, wall_s)            # and any other input
output = driver.take_output(now)    # send its messages; sync the archive if it awaits that
"""

from collections.abc import Callable

from pbftnet.errors import ProtocolError
from pbftnet.protocol import health
from pbftnet.protocol.consensus.catch_up import serve
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.heartbeat import Heartbeat
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import NewKeys, Output, Validation
from pbftnet.protocol.replica import Replica
from pbftnet.protocol.serving.callers import USELESS_BYTES
from pbftnet.protocol.status import ReplicaStatus
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch, Bundle, Caller, Mode
from pbftnet.protocol.wire.certificates import Signer, Vote
from pbftnet.protocol.wire.encoding import Wire, digest_of
from pbftnet.protocol.wire.records import Archive, Origin
from pbftnet.protocol.wire.values import join_values

_TURN_S = 0.02
"""Execution gives way after this long, so that votes and heartbeats are not starved."""


class Driver:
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
        """`origin` is the committee file, and `may_vote` is False if the data folder was lost.

        `stopwatch` measures work in seconds. It decides when things are done, never what.
        """
        self._replica = Replica(id, origin, signer, app, archive, limits, may_vote, stopwatch)
        self._heartbeat = Heartbeat(self._replica)
        self._signer = signer
        self._limits = limits
        self._stopwatch = stopwatch
        self._wall_offset_s = self._ticked_at = 0.0
        self._announced_at = self._swept_at = self._asked_at = 0.0
        self._rested_s = self._stalled_s = 0.0
        self._ticked_sequence = 0
        self._announced_view = (0, 0)
        self._fetches: dict[int, m.Fetch | m.FetchChunk] = {}
        self._needs_poll = self._is_tick_due = self._has_proposed = False

    # Starting and stopping

    def replay(self) -> bool:
        """Take a step through the log. Call it until it gives False, before anything else."""
        replica = self._replica
        has_more = replica.applier.replay()
        replica.outbox.messages.clear()
        replica.outbox.news.clear()
        if not has_more:
            replica.outbox.counters.clear()
            replica.divergence.on_replayed()
            replica.outbox.news.append(NewKeys())
        return has_more

    def resign(self) -> None:
        """Ask to be replaced whenever this replica is the primary."""
        self._replica.consensus.resigning = self._replica.needs_review = True

    def save(self) -> None:
        """Keep the state at a clean stop. Sync the archive afterwards."""
        self._replica.applier.save()

    # Input

    def tick(self, now: float, wall_s: float) -> None:
        """Call first, then every `limits.tick_s`. `now` is monotonic, and `wall_s` the date."""
        replica, limits = self._replica, self._limits
        applier, consensus, executed = replica.applier, replica.consensus, replica.backlog.executed
        # Time in which this process did not run says nothing about the primary.
        elapsed = min(now - self._ticked_at, 2 * limits.tick_s)
        self._ticked_at, self._wall_offset_s = now, wall_s - now
        due_ms = replica.executor.tick_due_ms
        self._is_tick_due = due_ms is not None and wall_s * 1000 >= due_ms
        executing_s = max(applier.busy_s, elapsed if applier.is_behind else 0.0)
        applier.busy_s = 0.0
        # A primary can keep every backup a few batches behind, so that much excuses nothing.
        can_judge = replica.is_current and executed + limits.window >= consensus.ordering.decided
        due_tick = due_ms if self._is_tick_due else None
        consensus.tick(elapsed, executing_s if can_judge else None, due_tick)
        consensus.ordering.release_commits(now)

        has_moved, self._ticked_sequence = executed != self._ticked_sequence, executed
        has_work = consensus.ordering.in_flight or replica.mempool.has_due or self._is_tick_due
        is_stalled = has_work and not (has_moved or applier.is_behind)
        self._stalled_s = self._stalled_s + elapsed if is_stalled else 0.0
        self._rested_s = 0.0 if has_moved or applier.is_behind else self._rested_s + elapsed
        if applier.can_execute and applier.snapshots.writer is None:
            applier.checks.on_rest(self._rested_s)
        replica.needs_review = self._needs_poll = replica.callers.watches.has_news = True
        if now >= self._announced_at + limits.timeout_s:
            self._announced_at = now
            replica.callers.announce(replica.position, limits.checkpoint_interval)
            replica.callers.replies.sweep()
        if now >= self._swept_at + limits.sweep_interval_s:
            self._swept_at = now
            replica.mempool.sweep()

    def on_link(self, peer: int, connected: bool, now: float) -> None:
        replica = self._replica
        replica.peers.on_link(peer, connected)
        replica.needs_review = True
        if not connected:
            replica.catch_up.heights.pop(peer, None)
        elif peer in replica.peers.nodes:
            self._heartbeat.send(peer, now, now + self._wall_offset_s)

    def from_peer(self, sender: int, message: m.PeerMessage, now: float) -> None:
        """Raises ProtocolError where the sender is faulty. Its stream should then be closed."""
        replica, wall_s = self._replica, now + self._wall_offset_s
        if sender in replica.peers.members and isinstance(message, Vote | m.PrePrepare):
            vote = message.prepare if isinstance(message, m.PrePrepare) else message
            if vote.signer != sender and not isinstance(vote, m.NewView):
                raise ProtocolError("a vote came from another member than its signer")
            if vote.epoch == replica.epochs.current.epoch:
                replica.on_vote(message, now, wall_s)
        elif isinstance(message, m.Status):
            self._heartbeat.on_status(sender, message, now, wall_s)
            self._needs_poll = True
            if message.wants_snapshot and sender in replica.peers.nodes:
                self._ask_for_snapshot(message.executed, now)
        elif isinstance(message, m.StableCheckpoint):
            replica.on_stable(message)
        elif isinstance(message, m.Fetch | m.FetchChunk):
            if sender in replica.peers.nodes:
                # Only a peer's latest is served, since a few bytes ask for megabytes.
                self._fetches[sender] = message
        elif sender in replica.peers.members:
            self._from_member(sender, message, now)

    def from_stranger(self, proof: m.StableCheckpoint) -> None:
        """Members that this replica has not heard of can prove themselves. Raises ProtocolError."""
        if self._replica.epochs.lacks(proof):
            self._replica.on_stable(proof)

    def on_open(self, caller: Caller, opening: m.Open) -> None:
        replica = self._replica
        for proof in replica.epochs.proofs_since(opening.epoch):
            replica.outbox.send(caller, proof)
        replica.callers.open(caller, opening, replica.position)

    def on_close(self, caller: Caller) -> None:
        self._replica.callers.close(caller)

    def from_client(self, caller: Caller, message: m.Call) -> int:
        """Returns the bytes to charge the client for, beyond the time that this call took."""
        replica = self._replica
        consensus, callers = replica.consensus, replica.callers
        if replica.executor.name_of(caller[0]) is None:
            return USELESS_BYTES
        if isinstance(message, Bundle):
            owed_bytes = callers.on_bundle(caller, message, replica.may_serve)
            if consensus.ordering.primary == replica.id:
                replica.mempool.verify_due(caller)
            return owed_bytes
        if isinstance(message, m.Watch):
            callers.watches.on_watch(caller, message)
        elif isinstance(message, m.Fetch | m.FetchChunk):
            if caller[0] not in consensus.committee.by_key:
                raise ProtocolError("only a member's key may fetch the log")
            replica.outbox.send(caller, self._serve(message))
            return self._limits.chunk_bytes
        elif not consensus.may_vote:
            return USELESS_BYTES
        elif isinstance(message, m.Query):
            callers.reads.add(caller, message, consensus.ordering.vote_mark)
        else:
            callers.endorser.on_request(replica.epochs.notary, caller, message)
        return 0

    def validated(self, job: Validation, passed: bool) -> None:
        replica = self._replica
        notary = replica.epochs.notary if replica.consensus.may_vote else None
        replica.callers.endorser.on_validated(notary, job, passed)

    # Output

    def take_output(self, now: float) -> Output:
        """Do a bounded amount of what the input and the disk have made possible."""
        replica = self._replica
        outbox, callers, applier = replica.outbox, replica.callers, replica.applier
        while outbox.can_release:
            self._on_own_promise(outbox.release(), now)
        if applier.is_busy:
            self._execute()
        if replica.needs_review:
            self._review(now)
        has_work = replica.mempool.has_due or self._is_tick_due or not self._has_proposed
        wake_in_s = self._propose(now) if has_work else None
        has_more = (callers.reads.has_work or callers.watches.has_news) and self._serve_clients(now)
        while self._fetches:
            peer, fetch = self._fetches.popitem()
            outbox.send(peer, self._serve(fetch))
        if self._needs_poll and not applier.is_behind:
            self._needs_poll = False
            replica.catch_up.poll(
                now, replica.consensus.suspicion.timeout_s, replica.needs_snapshot
            )

        is_busy = has_more or outbox.can_release or applier.is_busy
        return outbox.take(replica.backlog.executed, is_busy, wake_in_s)

    def expects_much_from(self, peer: int) -> bool:
        """Only the primary, and a source that has been asked, have cause to send megabytes."""
        replica = self._replica
        return peer == replica.consensus.ordering.primary or replica.catch_up.awaits(peer)

    def admits(self, public_key: bytes) -> bool:
        replica = self._replica
        is_client = replica.executor.name_of(public_key) is not None
        return is_client or self.id_of(public_key) is not None

    def id_of(self, public_key: bytes) -> int | None:
        """That of a member or an observer."""
        replica = self._replica
        if member := replica.epochs.current.by_key.get(public_key):
            return member.id
        return next((each.id for each in replica.observers if each.public_key == public_key), None)

    def status(self) -> ReplicaStatus:
        replica = self._replica
        consensus, system, peers = replica.consensus, replica.executor.system, replica.peers
        ordering, membership, applier = consensus.ordering, system.membership, replica.applier
        was_member = any(replica.id in n.committee.by_id for n in replica.epochs.notaries.values())
        is_observer = not was_member and all(each.id != replica.id for each in membership.former)
        role = health.role_of(replica.id, consensus, is_observer)
        snapshot, checked = replica.archive.snapshot, applier.checks.latest
        heights = {id: peer.status.executed for id, peer in peers.nodes.items() if peer.status}
        sessions = (len(each.sessions) for each in replica.executor.sessions.clients.values())
        return ReplicaStatus(
            id=replica.id,
            origin=replica.origin,
            committee=replica.epochs.current,
            committees={e: notary.committee for e, notary in replica.epochs.notaries.items()},
            role=role,
            view=ordering.view,
            entered_view=consensus.entered_view,
            primary=ordering.primary,
            executed=system.sequence,
            requests=system.index,
            history=system.history,
            stable=consensus.checkpoints.stable,
            low_watermark=consensus.checkpoints.sequence,
            proofs=replica.epochs.proofs_since(0),
            state_epoch=replica.executor.epoch,
            has_state=replica.executor.has_state and not replica.divergence.has_given_up,
            may_serve=replica.may_serve,
            version=system.version,
            clients=membership.clients,
            observers=tuple((each, heights.get(each.id)) for each in membership.observers),
            handovers=tuple(membership.handovers),
            locked=membership.locked,
            evidence=tuple(replica.equivocations.against.values()),
            counters=dict(replica.outbox.counters),
            gauges={
                "waiting_bundles": len(replica.mempool),
                "waiting_bytes": replica.mempool.size,
                "waiting_queries": len(replica.callers.reads),
                "slots_in_flight": ordering.in_flight,
                "open_slots": len(ordering.slots),
                "open_checkpoints": len(consensus.checkpoints.votes),
                "backlog_batches": len(replica.backlog.certificates),
                "connected_sessions": len(replica.callers),
                "most_sessions_of_a_key": max(sessions, default=0),
                "watches": len(replica.callers.watches),
                "notices": system.last_cursor,
                "snapshot_sequence": snapshot.manifest.sequence if snapshot else 0,
                "snapshot_bytes": snapshot.manifest.size if snapshot else 0,
                "state_checked_at": checked.sequence if checked else 0,
            },
            problems=(
                *([health.LOST_FOLDER] if role == "follower" else []),
                *health.state_problems(replica.executor, applier, replica.divergence),
                *health.committee_problems(
                    consensus, peers, replica.is_able, self._stalled_s, self._limits
                ),
            ),
        )

    # A turn

    def _from_member(self, sender: int, message: Wire, now: float) -> None:
        replica = self._replica
        consensus, callers, catch_up = replica.consensus, replica.callers, replica.catch_up
        match message:
            case m.Proposal() if message.epoch == consensus.committee.epoch:
                wall_s = now + self._wall_offset_s
                consensus.ordering.on_proposal(sender, message, message.batch, now, wall_s)
            case m.ReplyMacs():
                callers.replies.on_macs(sender, message)
            case m.RelayedQueries() if consensus.may_vote:
                callers.reads.on_relayed(sender, message, consensus.ordering.vote_mark)
            case m.AnswerMacs():
                callers.reads.on_macs(sender, message)
            case m.Forward() if consensus.ordering.primary == replica.id:
                replica.mempool.add_forwarded(sender, message.bundle)
            case m.EquivocationProof():
                consensus.ordering.on_evidence(message)
            case m.Suspected() if message.certificate.epoch == consensus.committee.epoch:
                consensus.on_suspected(message)
                replica.needs_review = True
            case m.Decisions():
                self._needs_poll = True
                catch_up.on_decisions(sender, message, now)
            case m.CertifiedSnapshot():
                self._needs_poll = True
                catch_up.on_offer(sender, message, now)
            case m.Chunk():
                self._needs_poll = True
                if snapshot := catch_up.on_chunk(sender, message, now):
                    replica.on_transferred(snapshot)

    def _on_own_promise(self, message: Wire, now: float) -> None:
        replica = self._replica
        vote = message.prepare if isinstance(message, m.PrePrepare) else message
        if isinstance(vote, Vote) and vote.epoch == replica.epochs.current.epoch:
            if isinstance(vote, m.NewView):
                replica.consensus.on_own_new_view(vote)
            else:
                replica.on_vote(vote, now, now + self._wall_offset_s)

    def _execute(self) -> None:
        applier, budget = self._replica.applier, self._limits.batch_bytes
        if not applier.is_behind:
            applier.use_spare_time()
            return
        ends_at = self._stopwatch() + _TURN_S
        while budget > 0 and (work := applier.step()) and self._stopwatch() < ends_at:
            budget -= work
        self._is_tick_due = False

    def _review(self, now: float) -> None:
        replica = self._replica
        replica.needs_review, consensus = False, replica.consensus
        consensus.ordering.is_everyone_here = replica.peers.are_all_able
        consensus.review(now, replica.is_able)
        self._heartbeat.beat(now, now + self._wall_offset_s)
        view = (consensus.committee.epoch, consensus.ordering.view)
        if consensus.ordering.active and view != self._announced_view:
            self._announced_view = view
            replica.callers.announce(replica.position)

    def _propose(self, now: float) -> float | None:
        """Returns how soon to try again, where it is letting a batch grow."""
        replica = self._replica
        ordering, mempool = replica.consensus.ordering, replica.mempool
        while ordering.may_propose and replica.is_current:
            sequence = ordering.next_sequence
            is_next = replica.backlog.executed + 1 == sequence
            may_be_empty = is_next and (self._is_tick_due or self._may_have_stranded_a_backup)
            if not may_be_empty:
                if not mempool.has_due:
                    break
                in_flight, round_trip_s = ordering.in_flight, replica.peers.round_trip_s
                if (wait_s := replica.batching.wait_s(now, in_flight, round_trip_s)) > 0:
                    return None if in_flight else wait_s
            if (bundles := mempool.take_batch(sequence)) or may_be_empty:
                self._is_tick_due, self._has_proposed = False, True
                replica.batching.on_proposed(now)
                timestamp_ms = int((now + self._wall_offset_s) * 1000)
                ordering.propose(Batch(timestamp_ms, bundles, replica.executor.versions[-1]), now)
        return None

    @property
    def _may_have_stranded_a_backup(self) -> bool:
        """With a batch that it sent ahead, and then forgot in a crash."""
        members = self._replica.peers.members.values()
        return not self._has_proposed and any(p.status and p.status.suspects for p in members)

    def _serve_clients(self, now: float) -> bool:
        """Returns whether there is more to do for them."""
        replica = self._replica
        reads, watches, consensus = (
            replica.callers.reads,
            replica.callers.watches,
            replica.consensus,
        )
        if not replica.may_serve:
            return False
        if watches.has_news:
            watches.serve(now)
        can_read = reads.has_work and consensus.may_vote and replica.is_current
        return (can_read and reads.answer(consensus.ordering.vote_mark)) or watches.has_news

    def _serve(self, fetch: m.Fetch | m.FetchChunk) -> Wire:
        return serve(fetch, self._replica.archive, self._replica.backlog, self._limits)

    def _ask_for_snapshot(self, after: int, now: float) -> None:
        """On behalf of a node that has given up its state. It travels like any client's request."""
        replica, signer = self._replica, self._signer
        latest, executed = replica.archive.snapshot, replica.backlog.executed
        is_needed = after <= executed and (latest is None or latest.manifest.sequence <= after)
        if is_needed and replica.is_able and now >= self._asked_at + self._limits.timeout_s:
            self._asked_at, session = now, digest_of("snapshot", executed)[:16]
            body = join_values([b"\xc0"])
            bundle = Bundle(
                signer.public_key, session, 0, 1, 0, executed, Mode.SNAPSHOT, {}, None, body
            )
            replica.mempool.add(bundle.signed(replica.epochs.current.id, signer))
