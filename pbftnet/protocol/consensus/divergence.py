"""Finding out whether this replica's replies or state differ from the others'.

PBFT assumes a deterministic service. Here a replica that differs stops, and at its next start it is
on probation: it serves nobody until a quorum agrees with it again, or else gives up its state and
takes a snapshot. Where no quorum agrees on anything, each replica stays up and serves nobody.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from pbftnet.errors import Diverged
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.records import Archive, Doubt

_KEPT_FINDINGS = 64
_KEPT_REPORTS = 8
_ADVICE = (
    "The application is not deterministic, or its code differs between nodes. Start this node with "
    "mended code, and it takes the state from the others. `pbftnet simulate --app` finds such "
    "faults."
)


class Finding(NamedTuple):
    """One digest of the application's state after a batch, and of every reply so far."""

    sequence: int
    digest: bytes


class Divergence:
    def __init__(self, id: int, committee: Committee, archive: Archive, limits: Limits) -> None:
        self.committee = committee
        self.doubt = Doubt(is_open=False)
        self.is_replaying = True
        self.has_given_up = False
        """It has dropped its state, and waits for a snapshot."""
        self.agreed = 0
        """The last sequence number at which a quorum was seen to have this replica's state."""
        self._id = id
        self._archive = archive
        self._limits = limits
        self._is_on_probation = self._has_been_restored = False
        self._own_checkpoints: dict[int, bytes] = {}
        self._certified: dict[int, bytes] = {}
        self._shared: dict[int, Finding] = {}
        """Those that every replica works out."""
        self._latest: Finding | None = None
        self._early_reports: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._agreeing: dict[int, int] = {}
        """By peer, the last sequence number at which it agreed."""
        self._differing: dict[int, int] = {}
        """By peer, the sequence number since which it has differed."""
        self._contrary: dict[int, deque[Finding]] = {}
        self._contrary_votes: dict[int, int] = {}
        """By peer, the first checkpoint for which it voted otherwise."""

    @property
    def is_trusted(self) -> bool:
        """Whether its replies may be given to clients."""
        return not self.doubt.is_open

    @property
    def dispute(self) -> str | None:
        if len(opponents := self._opponents) <= self.committee.f:
            return None
        by = min(opponents.values())
        return (
            f"its state differs from that of nodes {', '.join(map(str, sorted(opponents)))} after "
            f"sequence number {min(self.agreed, by - 1)}, by {by}, and no quorum agrees on any, so "
            "it answers no client. Restart the nodes that are wrong with mended code."
        )

    @property
    def reports(self) -> tuple[tuple[int, bytes], ...]:
        findings = (next(reversed(self._shared.values()), None), self._latest)
        return tuple(dict(filter(None, findings)).items())

    def recover(self, doubt: Doubt) -> None:
        self.doubt, self._is_on_probation = doubt, doubt.is_open
        if doubt.void_after is not None:
            self.agreed = doubt.void_after

    def is_void(self, sequence: int) -> bool:
        """Whether what an earlier run wrote of the state there is not to be believed."""
        after = self.doubt.void_after
        return self.is_replaying and self.doubt.is_open and after is not None and sequence > after

    def could_be_cleared_at(self, sequence: int) -> bool:
        """Whether it is in doubt, and an honest peer has said what the state should be there."""
        if self.is_trusted:
            return False
        return sum(sequence in early for early in self._early_reports.values()) > self.committee.f

    def on_replayed(self) -> None:
        self.is_replaying = False
        if not self.has_given_up and (self.doubt.void_after is None or self._is_alone):
            self._clear()

    def on_restored(self, sequence: int) -> None:
        """From a certified snapshot."""
        self._forget()
        is_old = any(max(early, default=0) > sequence for early in self._early_reports.values())
        had_given_up, self.has_given_up, self.agreed = self.has_given_up, False, sequence
        if had_given_up and is_old and not self._has_been_restored:
            # Its code may not reproduce the batches since either. The next snapshot is a new one.
            self._has_been_restored = True
            self._record(Doubt(True, sequence))
        else:
            self._clear()

    def on_log_missed(self, after: int, sequence: int, what: str) -> None:
        error = Diverged(
            f"this code does not reproduce the log: it gives other {what} after sequence number "
            f"{after}, by {sequence}. Nothing is changed. Go back to the code that wrote the log, "
            "and put new rules behind `context.version`. If the other nodes run this code already, "
            "start this one again, and it takes the state from them."
        )
        self._differs(error, None)

    # Checkpoints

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
            self._contrary_votes = dict.fromkeys(voters, sequence) | self._contrary_votes
            self._judge()

    def _compare_checkpoint(self, sequence: int) -> None:
        if sequence not in self._own_checkpoints or sequence not in self._certified:
            return
        if self._own_checkpoints[sequence] == self._certified.pop(sequence):
            if votes := self._contrary_votes:
                self._contrary_votes = {id: at for id, at in votes.items() if at > sequence}
                self._judge()
        elif self.is_replaying:
            earlier = (each for each in self._own_checkpoints if each < sequence)
            self.on_log_missed(max(earlier, default=0), sequence, "replies")
        else:
            self._outvoted(sequence)

    # Findings

    def on_own_finding(self, own: Finding, is_shared: bool) -> None:
        if self._latest is None or own.sequence >= self._latest.sequence:
            self._latest = own
        if is_shared:
            self._shared[own.sequence] = own
            if len(self._shared) > _KEPT_FINDINGS:
                del self._shared[next(iter(self._shared))]
        for peer, early in list(self._early_reports.items()):
            if early:
                self._early_reports[peer] = {s: d for s, d in early.items() if s > own.sequence}
                if digest := early.get(own.sequence):
                    self._compare(peer, own, digest)

    def on_reports(self, peer: int, reports: tuple[tuple[int, bytes], ...]) -> None:
        for sequence, digest in reports:
            latest = self._latest
            if latest is None or sequence > latest.sequence:
                early = self._early_reports[peer]
                early[sequence] = digest
                if len(early) > _KEPT_REPORTS:
                    # The first ones serve a replica that stays behind, and the last an idle one.
                    del early[sorted(early)[-2]]
            elif own := (latest if sequence == latest.sequence else self._shared.get(sequence)):
                self._compare(peer, own, digest)

    def _compare(self, peer: int, own: Finding, digest: bytes) -> None:
        if self.has_given_up:
            return
        if digest == own.digest:
            self._on_agreement(peer, own.sequence)
        else:
            self._on_difference(peer, Finding(own.sequence, digest))
        self._judge()

    def _on_agreement(self, peer: int, sequence: int) -> None:
        self._agreeing[peer] = max(sequence, self._agreeing.get(peer, 0))
        if sequence >= self._differing.get(peer, 0):
            self._differing.pop(peer, None)
            self._contrary.pop(peer, None)
        heights = self._agreeing | {self._id: sequence}
        backers = sum(heights.get(id, 0) >= sequence for id in self.committee.by_id)
        if backers >= self.committee.quorum and sequence > self.agreed:
            self.agreed = sequence
            # Or a dispute just after a restart would void the whole log, for any code to redo.
            if self.is_trusted:
                self._record(Doubt(False, sequence))

    def _on_difference(self, peer: int, theirs: Finding) -> None:
        if self._differing.get(peer, 0) <= self.agreed:
            self._differing[peer] = theirs.sequence
        said = self._contrary.setdefault(peer, deque(maxlen=_KEPT_REPORTS))
        if theirs not in said:
            said.append(theirs)
        backers = sum(theirs in self._contrary.get(id, ()) for id in self.committee.by_id)
        if backers >= self.committee.quorum:
            self._outvoted(theirs.sequence)

    # Verdicts

    @property
    def _is_alone(self) -> bool:
        return self.committee.by_id.keys() == {self._id}

    @property
    def _opponents(self) -> dict[int, int]:
        """The members that differ where no quorum has agreed, and since when."""
        differing = {id: at for id, at in self._differing.items() if at > self.agreed}
        everyone = self._contrary_votes | differing
        return {id: at for id, at in everyone.items() if id in self.committee.by_id}

    def _judge(self) -> None:
        if self.has_given_up:
            return
        if len(opponents := self._opponents) > self.committee.f:
            if self.is_trusted:
                self._record(Doubt(True, min(self.agreed, min(opponents.values()) - 1)))
        elif not (self.is_trusted or self.is_replaying) and (
            not self._is_on_probation or self.agreed > (self.doubt.void_after or 0)
        ):
            self._clear()

    def _outvoted(self, sequence: int) -> None:
        agreed = min(self.agreed, sequence - 1)
        error = Diverged(
            f"this node's state differs from the committee's, so it has stopped. It went wrong "
            f"after sequence number {agreed}, by {sequence}. {_ADVICE}"
        )
        self._differs(error, agreed)

    def _differs(self, error: Diverged, void_after: int | None) -> None:
        if self._is_on_probation and not self._is_alone:
            self.has_given_up = True
            self._forget()
            return
        self._record(Doubt(True, void_after))
        raise error

    def _clear(self) -> None:
        self._is_on_probation = False
        if self.doubt.is_open:
            self._record(Doubt(False, self.agreed))

    def _record(self, doubt: Doubt) -> None:
        self.doubt = doubt
        self._archive.append(doubt)

    def _forget(self) -> None:
        self._latest = None
        self._own_checkpoints, self._shared, self._agreeing = {}, {}, {}
        self._differing, self._contrary, self._contrary_votes = {}, {}, {}
