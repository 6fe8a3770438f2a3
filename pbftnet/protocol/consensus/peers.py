"""What this replica has lately heard from each other node. None of it is binding."""

from dataclasses import dataclass, field
from statistics import median_low

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee, Member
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
    clock_leads: list[float] = field(default_factory=list)
    """How far its clock seemed ahead of this one. A delay only ever lowers that."""


class Peers:
    def __init__(self, id: int, limits: Limits) -> None:
        self._id = id
        self._limits = limits
        self._quorum = 1
        self.members: dict[int, Peer] = {}
        self.nodes: dict[int, Peer] = {}
        """The other members, and the observers."""
        self.round_trip_s = 0.0
        """The time to hear back from a quorum, which faulty members cannot stretch."""

    def follow(self, committee: Committee, observers: tuple[Member, ...]) -> None:
        self._quorum = committee.quorum
        ids = [*committee.by_id, *(each.id for each in observers if self._id in committee.by_id)]
        self.nodes = {id: self.nodes.get(id) or Peer() for id in ids if id != self._id}
        self.members = {id: peer for id, peer in self.nodes.items() if id in committee.by_id}

    @property
    def are_all_able(self) -> bool:
        return all(
            p.connected and (not p.status or p.status.is_able) for p in self.members.values()
        )

    def on_link(self, id: int, connected: bool) -> None:
        if peer := self.nodes.get(id):
            peer.connected, peer.lost = connected, not connected
            peer.status, peer.resend_after, peer.clock_leads = None, 0.0, []

    def on_status(self, peer: Peer, status: Status, now: float, wall_s: float) -> None:
        peer.status, peer.heard_at, peer.connected, peer.lost = status, now, True, False
        peer.clock_leads = [*peer.clock_leads[-2:], status.wall_ms / 1000 - wall_s]
        sample = now - status.echo_us / 1e6
        if status.echo_us and sample >= 0:
            peer.round_trips = [*peer.round_trips[-2:], min(sample, 5 * self._limits.timeout_s)]
            times = sorted(
                median_low(p.round_trips) for p in self.members.values() if p.round_trips
            )
            needed = self._quorum - 1
            self.round_trip_s = times[needed - 1] if 0 < needed <= len(times) else 0.0

    @staticmethod
    def echo_us(peer: Peer, now: float) -> int:
        if peer.status is None:
            return 0
        return min(peer.status.sent_us + int((now - peer.heard_at) * 1e6), 2**60)

    def fresh_statuses(self, now: float) -> dict[int, Status]:
        oldest = now - 3 * self._limits.status_interval_s - self.round_trip_s
        return {id: p.status for id, p in self.members.items() if p.status and p.heard_at >= oldest}

    def clock_error_s(self) -> float:
        """How far this clock is ahead of the members' median, its own included."""
        leads = [max(peer.clock_leads) for peer in self.members.values() if peer.clock_leads]
        ordered = sorted([0.0, *leads])
        middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
        return -(min if len(ordered) > 2 else max)(middle, key=abs)
