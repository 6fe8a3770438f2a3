"""Finding out whether this replica's replies or state differ from the others'.

PBFT assumes a deterministic service. Here a replica that differs stops, and at its next start it is
in doubt: it serves nobody until it agrees again, or else gives up its state and takes a snapshot.
"""

from collections import defaultdict

from pbftnet.errors import Diverged
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.records import Archive, Doubt, StateDigest

_KEPT_STATES = 64
_KEPT_REPORTS = 8
_ADVICE = (
    "The application is not deterministic, or its code differs between nodes. Start this node with "
    "mended code, and it takes the state from the others. `pbftnet simulate --app` finds such "
    "faults."
)


def replay_missed(agreed: int, sequence: int, what: str) -> Diverged:
    return Diverged(
        f"this code does not reproduce the log: it gives other {what} after sequence number "
        f"{agreed}, by {sequence}. Nothing is changed. Go back to the code that wrote the log, and "
        "put new rules behind `context.version`. If the other nodes run this code already, start "
        "this one again, and it takes the state from them."
    )


class Divergence:
    def __init__(self, committee: Committee, archive: Archive, limits: Limits) -> None:
        self.committee = committee
        self.doubt = Doubt(is_open=False)
        self.is_replaying = True
        self.has_given_up = False
        """It has dropped its state, and waits for a snapshot."""
        self.agreed = 0
        """The last sequence number at which its state was seen to be right."""
        self._archive = archive
        self._limits = limits
        self._is_on_probation = False
        self._own_checkpoints: dict[int, bytes] = {}
        self._certified: dict[int, bytes] = {}
        self._shared_states: dict[int, StateDigest] = {}
        """By index, those that every replica works out."""
        self._latest_state: StateDigest | None = None
        self._early_reports: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._agreeing: dict[int, int] = {}
        self._contrary: dict[int, int] = {}
        """Each peer's last word on the state, by the sequence number that it was about."""
        self._contrary_votes: tuple[int, set[int]] = (0, set())

    @property
    def is_trusted(self) -> bool:
        """Whether its replies may be given to clients."""
        return not self.doubt.is_open

    @property
    def dispute(self) -> str | None:
        at, voters = self._contrary_votes
        if len(ids := self._opponents) <= self.committee.f:
            return None
        at = min([*self._contrary.values(), *([at] if voters else [])])
        return (
            f"its state differs from that of nodes {', '.join(map(str, sorted(ids)))} after "
            f"sequence number {self.agreed}, by {at}, and no quorum agrees on either, so it "
            "answers no client. Restart the nodes that are wrong with mended code."
        )

    @property
    def reports(self) -> tuple[tuple[int, bytes], ...]:
        states = (next(reversed(self._shared_states.values()), None), self._latest_state)
        return tuple({each.index: each.digest for each in states if each}.items())

    def recover(self, doubt: Doubt) -> None:
        self.doubt, self._is_on_probation = doubt, doubt.is_open
        self.agreed = doubt.void_after or 0

    def is_void(self, sequence: int) -> bool:
        """Whether what an earlier run wrote of the state there is not to be believed."""
        after = self.doubt.void_after
        return self.is_replaying and after is not None and sequence > after

    def on_replayed(self) -> None:
        self.is_replaying = False
        is_alone = len(self.committee.members) == 1
        if not self.has_given_up and (self.doubt.void_after is None or is_alone):
            self._clear()

    def on_restored(self, sequence: int) -> None:
        """From a certified snapshot."""
        self._forget()
        self.has_given_up, self.agreed = False, sequence
        self._clear()

    def on_log_missed(self, sequence: int, what: str) -> None:
        self._differs(replay_missed(self.agreed, sequence, what), None)

    # Replies

    def on_own_checkpoint(self, sequence: int, digest: bytes) -> None:
        self._own_checkpoints[sequence] = digest
        if len(self._own_checkpoints) > self._limits.window:
            del self._own_checkpoints[min(self._own_checkpoints)]
        self._compare_checkpoint(sequence)
        self._certified = {s: d for s, d in self._certified.items() if s > sequence}

    def on_certified(self, sequence: int, digest: bytes) -> None:
        self._certified[sequence] = digest
        self._compare_checkpoint(sequence)
        if len(self._certified) > self._limits.window:
            del self._certified[max(self._certified)]

    def on_contrary_votes(self, sequence: int, voters: set[int]) -> None:
        if voters and not self.has_given_up:
            self._contrary_votes = (sequence, voters)
            self._judge(sequence)

    def _compare_checkpoint(self, sequence: int) -> None:
        if sequence not in self._own_checkpoints or sequence not in self._certified:
            return
        if self._own_checkpoints[sequence] == self._certified.pop(sequence):
            if sequence >= self._contrary_votes[0] > 0:
                self._contrary_votes = (0, set())
                self._judge(sequence)
        elif self.is_replaying:
            self.on_log_missed(sequence, "replies")
        else:
            self._outvoted(sequence)

    # States

    def on_own_state(self, state: StateDigest, is_shared: bool) -> None:
        self._latest_state = state
        if is_shared:
            self._shared_states[state.index] = state
            if len(self._shared_states) > _KEPT_STATES:
                del self._shared_states[next(iter(self._shared_states))]
        for peer, early in list(self._early_reports.items()):
            if early:
                self._early_reports[peer] = {i: d for i, d in early.items() if i > state.index}
                if digest := early.get(state.index):
                    self._compare_state(peer, state, digest)

    def on_reports(self, peer: int, reports: tuple[tuple[int, bytes], ...]) -> None:
        latest = self._latest_state
        if not reports and self._contrary.pop(peer, None) is not None:
            self._judge(0)
        for index, digest in reports:
            if latest is None or index > latest.index:
                early = self._early_reports[peer]
                early[index] = digest
                if len(early) > _KEPT_REPORTS:
                    # The first ones serve a replica that stays behind, and the last an idle one.
                    del early[sorted(early)[-2]]
            elif own := (latest if index == latest.index else self._shared_states.get(index)):
                self._compare_state(peer, own, digest)

    def _compare_state(self, peer: int, own: StateDigest, digest: bytes) -> None:
        if self.has_given_up:
            return
        if digest == own.digest:
            self._agreeing[peer] = own.sequence
            if own.sequence >= self._contrary.get(peer, 0):
                self._contrary.pop(peer, None)
        else:
            self._contrary.setdefault(peer, own.sequence)
        self._judge(own.sequence)

    # Verdicts

    @property
    def _opponents(self) -> set[int]:
        return (self._contrary.keys() | self._contrary_votes[1]) & self.committee.by_id.keys()

    def _judge(self, sequence: int) -> None:
        committee, opponents = self.committee, self._opponents
        heights = [at for id, at in self._agreeing.items() if id in committee.by_id]
        if len(heights) >= committee.quorum - 1 > 0:
            self.agreed = max(self.agreed, sorted(heights)[1 - committee.quorum])
        if len(opponents) >= committee.quorum:
            self._outvoted(min(self._contrary.values(), default=sequence))
        elif len(opponents) > committee.f:
            if not self.doubt.is_open:
                self._record(Doubt(True, self.agreed))
        elif self.doubt.is_open and not self.is_replaying and not self.has_given_up:
            supporters = (self._agreeing.keys() - opponents) & committee.by_id.keys()
            if len(supporters) >= committee.quorum - 1 or not self._is_on_probation:
                self._clear()

    def _outvoted(self, sequence: int) -> None:
        agreed = min(self.agreed, sequence - 1)
        error = Diverged(
            f"this node's state differs from the committee's, so it has stopped. It went wrong "
            f"after sequence number {agreed}, by {sequence}. {_ADVICE}"
        )
        self._differs(error, agreed)

    def _differs(self, error: Diverged, void_after: int | None) -> None:
        if self._is_on_probation:
            self.has_given_up = True
            self._forget()
            return
        self._record(Doubt(True, void_after))
        raise error

    def _clear(self) -> None:
        self._is_on_probation = False
        if self.doubt.is_open:
            self._record(Doubt(is_open=False))

    def _record(self, doubt: Doubt) -> None:
        self.doubt = doubt
        self._archive.append(doubt)

    def _forget(self) -> None:
        self._latest_state, self._contrary_votes = None, (0, set())
        for table in (self._own_checkpoints, self._shared_states, self._agreeing, self._contrary):
            table.clear()
