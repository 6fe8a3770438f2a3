"""The status that each node sends each other, and what it resends to one that is stuck.

PBFT's retransmission (§5.2) is likewise driven by the receiver, so no link needs to be reliable.
"""

from pbftnet.protocol.replica import Replica
from pbftnet.protocol.wire.messages import Status


class Heartbeat:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._stance: tuple[object, ...] = ()
        self._sent_at = 0.0

    def beat(self, now: float, wall_s: float) -> None:
        """Tell everyone, if there is news or it is time."""
        replica = self._replica
        consensus, ordering = replica.consensus, replica.consensus.ordering
        stance = (consensus, ordering.view, ordering.active, consensus.suspects, replica.is_able)
        interval_s = replica.limits.status_interval_s * (2 if consensus.is_settled else 1)
        if stance != self._stance or now >= self._sent_at + interval_s:
            self._stance, self._sent_at = stance, now
            for id in replica.peers.nodes:
                self.send(id, now, wall_s)

    def send(self, to: int, now: float, wall_s: float) -> None:
        replica = self._replica
        consensus, peer = replica.consensus, replica.peers.nodes[to]
        ordering, epoch, theirs = consensus.ordering, consensus.committee.epoch, peer.status
        is_behind = theirs is not None and theirs.epoch == epoch and theirs.view < ordering.view
        status = Status(
            epoch,
            ordering.view,
            ordering.active,
            consensus.suspects,
            ordering.decided,
            replica.backlog.executed,
            consensus.checkpoints.sequence,
            int(now * 1e6),
            replica.peers.echo_us(peer, now),
            int(wall_s * 1000),
            consensus.suspicion_of(theirs.view if theirs and is_behind else ordering.view),
            replica.epochs.unproven,
            replica.is_able,
            replica.divergence.has_given_up,
            replica.divergence.reports,
        )
        replica.outbox.send(to, status)

    def on_status(self, sender: int, status: Status, now: float, wall_s: float) -> None:
        replica = self._replica
        limits, peer = replica.limits, replica.peers.nodes.get(sender)
        may_resend = peer is None or now >= peer.resend_after
        if may_resend:
            proofs = replica.epochs.proofs_since(status.unproven)
            if not (proofs and proofs[0].certificate.epoch == status.unproven):
                proofs = replica.epochs.proofs_since(status.epoch)
            for proof in proofs:
                replica.outbox.send(sender, proof)
        if peer is None:
            return
        previous = peer.status
        replica.peers.on_status(peer, status, now, wall_s)
        if sender in replica.peers.members:
            replica.catch_up.heights[sender] = status.executed
            replica.needs_review |= status.suspects or not (status.active and status.is_able)
            replica.divergence.on_reports(sender, status.states)
        if may_resend:
            is_level = status.epoch == replica.epochs.current.epoch
            size = replica.consensus.resend(sender, status, previous) if is_level else 0
            peer.resend_after = now + limits.status_interval_s / 2 + limits.transfer_s(size)
