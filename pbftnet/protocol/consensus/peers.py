"""What this replica has lately heard from each other member. None of it is binding."""

from dataclasses import dataclass, field
from statistics import median_low

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Status


@dataclass
class Peer:
    connected: bool = False
    lost: bool = False
    """Its connection was up and has ended. One that has yet to start is not lost."""
    status: Status | None = None
    heard_at: float = 0.0
    resend_after: float = 0.0
    round_trips: list[float] = field(default_factory=list)


class Peers:
    def __init__(self, id: int, limits: Limits) -> None:
        self._id = id
        self._limits = limits
        self._quorum = 1
        self.by_id: dict[int, Peer] = {}
        self.round_trip_s = 0.0
        """The time to hear back from a quorum, which faulty members cannot stretch."""

    def set_committee(self, committee: Committee) -> None:
        self._quorum = committee.quorum
        self.by_id = {id: self.by_id.get(id) or Peer() for id in committee.by_id if id != self._id}

    def on_link(self, id: int, connected: bool) -> None:
        if peer := self.by_id.get(id):
            peer.connected, peer.lost = connected, not connected
            peer.status, peer.resend_after = None, 0.0

    def on_status(self, peer: Peer, status: Status, now: float) -> None:
        peer.status, peer.heard_at = status, now
        sample = now - status.echo_us / 1e6
        if status.echo_us and sample >= 0:
            peer.round_trips = [*peer.round_trips[-2:], min(sample, 5 * self._limits.timeout_s)]
            times = sorted(median_low(p.round_trips) for p in self.by_id.values() if p.round_trips)
            needed = self._quorum - 1
            self.round_trip_s = times[needed - 1] if 0 < needed <= len(times) else 0.0

    @staticmethod
    def echo_us(peer: Peer, now: float) -> int:
        if peer.status is None:
            return 0
        return min(peer.status.sent_us + int((now - peer.heard_at) * 1e6), 2**60)

    def fresh_statuses(self, now: float) -> dict[int, Status]:
        oldest = now - 3 * self._limits.status_interval_s - self.round_trip_s
        return {id: p.status for id, p in self.by_id.items() if p.status and p.heard_at >= oldest}
