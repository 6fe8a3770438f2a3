"""When a backup suspects its primary. That binds nobody; a quorum's suspicion changes the view.

PBFT (§4.4) times one request, and restarts the timer at any progress. Here, as in Prime (Amir et
al., 2011), a backup forwards all the work that it knows of, and holds the primary to the time that
an honest one would need for it.
"""

from dataclasses import dataclass

from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.consensus.ordering import Ordering
from pbftnet.protocol.consensus.peers import Peers
from pbftnet.protocol.consensus.throughput import Throughput
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Bundle, Caller
from pbftnet.protocol.wire.messages import Forward

_MAX_DOUBLINGS = 5
_SPELLS = 8
_FORGIVEN_PER_SECOND = 0.1
_EXECUTIONS_ALLOWED = 4
"""The primary may be this many times slower to execute than this backup."""

# In timeouts.
_TO_PROPOSE = 0.03
_TO_DELIVER = 0.1
_MOST_FOR_OTHER_WORK = 0.5
_CALM = 60


@dataclass(slots=True)
class _Owed:
    """A bundle or a tick that the primary owes, and where this backup's counts stood then."""

    bundle: Bundle | None
    since: float
    idle_since: float
    stored_bytes: int
    last_fair_slot: int
    """An honest primary has ordered it by this slot."""
    forward_at: float = 0.0
    excused_s: float = 0.0


class Suspicion:
    """Times the primary on a clock that stands still while this replica is stalled or executing."""

    def __init__(
        self,
        f: int,
        limits: Limits,
        outbox: Outbox,
        ordering: Ordering,
        backlog: Backlog,
        mempool: Mempool,
        peers: Peers,
    ) -> None:
        self._f = f
        self._limits = limits
        self._outbox = outbox
        self._ordering = ordering
        self._backlog = backlog
        self._mempool = mempool
        self._peers = peers
        self._clock = self._idle_clock = self._excused_s = 0.0
        self._failed_views = self._slow_views = 0
        self._calm_s = self._stuck_s = self._debt_s = 0.0
        self._decided = ordering.decided
        self._was_late = False
        self._throughput = Throughput(f, limits.timeout_s)
        self._owed: dict[tuple[Caller, int] | int, _Owed] = {}
        """Oldest first. A tick is known by its time."""
        self.reason: str | None = None

    @property
    def timeout_s(self) -> float:
        doublings = min(max(self._failed_views - 1, 0), _MAX_DOUBLINGS)
        return max(self._patience_s, 8 * self._peers.round_trip_s) * (1 << doublings)

    @property
    def has_work(self) -> bool:
        return bool(self._owed) or self._ordering.in_flight > 0

    @property
    def _patience_s(self) -> float:
        """It doubles once f+1 primaries in a row, and so an honest one, have been too slow."""
        doublings = min(self._slow_views // (self._f + 1), _MAX_DOUBLINGS)
        return self._limits.timeout_s * (1 << doublings)

    @property
    def _hop_s(self) -> float:
        """One step of the protocol. Neither part of it is the primary's to stretch."""
        return self._peers.round_trip_s + self._ordering.sync_s

    def on_view_left(self) -> None:
        is_slow = self._debt_s > self._patience_s / 2 > self._stuck_s
        self._slow_views += is_slow
        self._failed_views += 1
        self._throughput.on_view_left()
        self.restart()

    def restart(self) -> None:
        self._stuck_s = self._debt_s = self._calm_s = 0.0
        self._was_late, self.reason = False, None
        self._owed.clear()

    def await_new_view(self, elapsed: float) -> None:
        """Called only while a quorum has left, so an outage of any length adds no back-off."""
        self._stuck_s += elapsed
        if self._stuck_s > self.timeout_s:
            self.reason = "its primary sent no new-view"

    def judge_primary(self, elapsed: float, executing_s: float, due_tick: int | None) -> None:
        """`executing_s` is the part of the time since the last call that went into execution."""
        ordering, patience_s = self._ordering, self._patience_s
        progress = ordering.decided - self._decided
        self._decided += progress
        if progress:
            self._failed_views = 0
        oldest = next(iter(self._owed.values()), None)
        self._excused_s += _EXECUTIONS_ALLOWED * executing_s
        # Other work excuses a delay only for as many slots as an honest primary could put first.
        is_overtaken = oldest is not None and self._backlog.executed > oldest.last_fair_slot
        excused_s = 0.0 if is_overtaken else min(elapsed, self._excused_s)
        if oldest is not None:
            # Beyond this backup's own execution, costly batches buy the primary only so much.
            spare_s = max(0.0, _MOST_FOR_OTHER_WORK * patience_s - oldest.excused_s)
            excused_s = min(excused_s, executing_s + spare_s)
            oldest.excused_s += max(0.0, excused_s - executing_s)
        self._excused_s = min(self._excused_s - excused_s, _MOST_FOR_OTHER_WORK * patience_s)
        whole_s, elapsed = elapsed, elapsed - excused_s
        self._clock += elapsed
        if not (ordering.is_next_proposed or progress):
            self._idle_clock += elapsed

        known = self._owed
        self._track(due_tick)
        # Where an honest round takes longer than clients wait, their complaints mean nothing.
        is_quick = 4 * self._hop_s < self._limits.nudge_s
        complaints = len(self._owed.keys() - known.keys()) if is_quick else 0
        self._throughput.tick(whole_s, executing_s, self._backlog.stored_weight, complaints)
        is_late = self._is_late(patience_s)
        timeout_s = self.timeout_s
        if is_late:
            self._debt_s, self._calm_s = min(self._debt_s + elapsed, 2 * timeout_s), 0.0
        elif self._was_late:
            # Most of a short delay passes before a backup can know of it, so each spell counts.
            self._debt_s += timeout_s / _SPELLS
        else:
            self._debt_s = max(0.0, self._debt_s - elapsed * _FORGIVEN_PER_SECOND)
            self._calm_s += elapsed
        self._was_late = is_late
        if self._calm_s > _CALM * patience_s:
            self._slow_views = 0
        is_stuck = (is_late or ordering.in_flight > 0) and not progress
        self._stuck_s = self._stuck_s + elapsed if is_stuck else 0.0

        if self._stuck_s > timeout_s:
            self.reason = f"nothing was committed for {timeout_s:.1f} s while work waited"
        elif self._debt_s > timeout_s > 2 * self._calm_s:
            self.reason = "the primary kept work waiting for longer than it needed"
        elif self._throughput.is_lean:
            self.reason = "the primary delivered much less than before, while work waited"
        else:
            self.reason = None

    def _is_late(self, patience_s: float) -> bool:
        """Each entry is judged, or the time that a large one gets would shield those behind it."""
        transfer_s, hop_s = self._limits.transfer_s, self._hop_s
        queued_s, most_s = 0.0, _MOST_FOR_OTHER_WORK * patience_s
        for owed in self._owed.values():
            size = owed.bundle.size if owed.bundle else 0
            # The more that is owed at once, the longer it takes to check and to send.
            own_s = transfer_s(size + 2048 * len(self._owed)) + 2 * hop_s
            ahead_s = transfer_s(self._backlog.stored_bytes - owed.stored_bytes)
            others_s = min(max(ahead_s, queued_s), most_s) + 3 * hop_s
            if (
                self._idle_clock - owed.idle_since > _TO_PROPOSE * patience_s + own_s + queued_s
                or self._clock - owed.since > _TO_DELIVER * patience_s + own_s + others_s
            ):
                return True
            queued_s = min(queued_s + transfer_s(size), most_s)
        return False

    def _track(self, due_tick: int | None) -> None:
        """Bring the list of what is owed up to date, and forward it."""
        known, owed = self._owed, dict[tuple[Caller, int] | int, Bundle | None]()
        watched = dict.fromkeys(key[0] for key in known if isinstance(key, tuple))
        sessions = list(self._mempool.due_sessions())
        # Each key has a share, so that no flood of decoys hides another key's bundle.
        share = self._limits.forwarded_weight / max(1, len(sessions))
        for _, callers in sessions:
            room = share
            for caller in sorted(callers, key=lambda each: each not in watched):
                if room <= 0 and caller not in watched:
                    break
                for bundle in self._mempool.runnable(caller):
                    if room <= 0 and (caller, bundle.first) not in known:
                        break
                    owed[caller, bundle.first] = bundle
                    room -= bundle.weight
        if due_tick is not None:
            owed[due_tick] = None
        self._owed = {k: each for k, each in known.items() if owed.get(k, each) is each.bundle}
        renewed: set[Caller | None] = set()
        for key, each in owed.items():
            session = each.caller if each else None
            # A bundle cannot run before the one that it follows, so it is owed for no longer.
            if key not in self._owed or session in renewed:
                renewed.add(session)
                former = self._owed.pop(key, None)
                self._owed[key] = entry = self._begin(each, len(sessions))
                entry.forward_at = (former or entry).forward_at
        for entry in self._owed.values():
            # The client may have sent it to the backups alone, so blame waits for this.
            if entry.bundle is not None and self._clock >= entry.forward_at:
                self._outbox.send(self._ordering.primary, Forward(entry.bundle))
                pause_s = self._limits.transfer_s(entry.bundle.size) + 2 * self._peers.round_trip_s
                entry.forward_at = self._clock + self._limits.status_interval_s + pause_s

    def _begin(self, bundle: Bundle | None, keys: int) -> _Owed:
        limits, backlog = self._limits, self._backlog
        # Forwarded bundles lead every other batch.
        batches = limits.forwarded_weight // max(limits.batch_bytes, 1024**2) + keys // 256 + 1
        last_fair_slot = self._decided + limits.pipeline_depth + 2 * batches
        # A large bundle is probably on its way already, and is dear to send twice.
        wait_s = limits.transfer_s(bundle.size) if bundle else 0.0
        wait_s = wait_s if wait_s > limits.tick_s else 0.0
        return _Owed(
            bundle,
            self._clock + wait_s,
            self._idle_clock + wait_s,
            backlog.stored_bytes - backlog.waiting_bytes,
            last_fair_slot,
            self._clock + wait_s,
        )
