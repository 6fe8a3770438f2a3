"""When a replica doubts its primary. Doubt binds nobody; only a quorum's doubt changes the view."""

from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.ordering import Ordering
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.protocol.wire.messages import Forward

_MAX_DOUBLINGS = 5
_PIPELINE_TIMEOUTS = 4
_IDLE_SPELLS = 8
_IDLENESS_FORGIVEN_PER_SECOND = 0.1


class Suspicion:
    """Times the primary on a clock that stands still while this replica is itself stalled."""

    def __init__(
        self, limits: Limits, outbox: Outbox, ordering: Ordering, mempool: Mempool, peers: Peers
    ) -> None:
        self._limits = limits
        self._outbox = outbox
        self._ordering = ordering
        self._mempool = mempool
        self._peers = peers
        self._clock = 0.0
        self._failed_views = 0
        self._decided = ordering.decided
        self._stuck_s = 0.0
        self._idle_s = 0.0
        self._is_idling = False
        self._watched: Bundle | None = None
        self._forward_at = 0.0
        self._late_at = 0.0
        self._overtaken = 0
        self._furthest, self._furthest_at = 0, 0.0
        self.reason: str | None = None

    @property
    def timeout_s(self) -> float:
        doublings = min(max(self._failed_views - 1, 0), _MAX_DOUBLINGS)
        return max(self._limits.timeout_s, 8 * self._peers.round_trip_s) * (1 << doublings)

    @property
    def has_work(self) -> bool:
        return self._watched is not None or self._ordering.in_flight > 0

    def on_view_left(self) -> None:
        self._failed_views += 1
        self.restart()

    def restart(self) -> None:
        self._stuck_s = self._idle_s = 0.0
        self._furthest, self._is_idling = 0, False
        self._watched = self.reason = None

    def await_new_view(self, elapsed: float) -> None:
        """Called only while a quorum has left, so an outage of any length adds no back-off."""
        self._stuck_s += elapsed
        if self._stuck_s > self.timeout_s:
            self.reason = "its primary sent no new-view"

    def judge_primary(self, elapsed: float) -> None:
        self._clock += elapsed
        progress = self._ordering.decided - self._decided
        self._decided += progress
        if progress:
            self._failed_views = 0
        late = self._watch()
        in_flight = self._ordering.in_flight > 0
        self._stuck_s = self._stuck_s + elapsed if (late or in_flight) and not progress else 0.0
        was_idling, self._is_idling = self._is_idling, late and not in_flight
        if self._is_idling:
            self._idle_s += elapsed
        elif was_idling:
            # Most of a short delay passes before a backup can know of it, so each spell counts.
            self._idle_s += self.timeout_s / _IDLE_SPELLS
        else:
            self._idle_s = max(0.0, self._idle_s - elapsed * _IDLENESS_FORGIVEN_PER_SECOND)
        if late:
            self._overtaken += progress
        if self._decided >= self._furthest:
            self._furthest, self._furthest_at = self._ordering.last_accepted, self._clock

        timeout = self.timeout_s
        self._idle_s = min(self._idle_s, 2 * timeout)
        # Forwarded bundles lead every other batch, so an honest primary passes one only so often.
        most_overtakes = 2 * (len(self._peers.by_id) + self._limits.pipeline_depth)
        if self._stuck_s > timeout:
            self.reason = f"nothing was committed for {timeout:.1f} s while work waited"
        elif self._clock > self._furthest_at + _PIPELINE_TIMEOUTS * timeout:
            self.reason = "the primary left a proposal behind slots that it filled slowly"
        elif self._ordering.backdated_in_a_row > self._limits.pipeline_depth:
            self.reason = "the primary's timestamps were far behind"
        elif self._idle_s > timeout:
            self.reason = "the primary idled while forwarded work waited"
        elif late and self._overtaken > most_overtakes and self._clock > self._late_at + timeout:
            self.reason = "the primary let other requests overtake a forwarded one"
        else:
            self.reason = None

    def _watch(self) -> bool:
        """Follow the oldest waiting bundle. Returns whether it was forwarded long enough ago."""
        round_trip, floor = self._peers.round_trip_s, self._limits.timeout_s
        if self._watched is None or not self._mempool.still_waits(self._watched):
            self._watched = self._mempool.oldest_due()
            if self._watched is None:
                return False
            # A large bundle is probably on its way already, and is dear to send twice.
            wait = self._limits.transfer_s(self._watched.size)
            self._forward_at = self._clock + (wait if wait > self._limits.tick_s else 0.0)
            self._late_at = float("inf")
            self._overtaken = 0
        if self._clock >= self._forward_at:
            # The client may have sent it to the backups alone, so blame waits for this.
            self._outbox.send(self._ordering.primary, Forward(self._watched))
            allowance = 2 * round_trip + self._limits.transfer_s(self._watched.size)
            self._forward_at = self._clock + self._limits.status_interval_s + allowance
            self._late_at = min(self._late_at, self._clock + 0.03 * floor + allowance)
        return self._clock >= self._late_at
