"""What a faulty replica has to work with: its key, its status, and what its driver sends."""

from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import NamedTuple

from msgspec.structs import astuple, replace

from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.status import ReplicaStatus
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch, Caller
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary, Signer, Vote
from pbftnet.protocol.wire.encoding import Wire


class Send(NamedTuple):
    to: int | Caller
    message: Wire
    delay_s: float = 0.0


class Insider:
    def __init__(self, read_status: Callable[[], ReplicaStatus], signer: Signer) -> None:
        self._read_status = read_status
        self._signer = signer
        self._status: ReplicaStatus | None = None
        self.now = 0.0

    def begin_turn(self, now: float) -> None:
        self._status, self.now = None, now

    @property
    def status(self) -> ReplicaStatus:
        self._status = self._status or self._read_status()
        return self._status

    @property
    def peers(self) -> list[int]:
        status = self.status
        ids = (*status.committee.by_id, *(each.id for each, _ in status.observers))
        return [id for id in ids if id != status.id]

    def signed[V: Vote](self, vote: V, **changes: object) -> V:
        """An altered vote under this replica's true signature."""
        epoch, view, sequence, digest, _, _, *content = astuple(replace(vote, **changes))
        committee = replace(self.status.committee, epoch=epoch)
        if self.status.id not in committee.by_id:
            return vote
        return Notary(committee, self._signer).sign(type(vote), view, sequence, digest, *content)

    def proposing(self, prepare: m.Prepare, batch: Batch) -> m.PrePrepare:
        return m.PrePrepare(self.signed(prepare, digest=batch.digest), batch)

    def forged_certificate(self, kind: Kind, view: int, sequence: int) -> Certificate:
        """For the null batch, with this replica's signature in place of a whole quorum's."""
        committee, digest = self.status.committee, NULL_BATCH.digest
        vote = m.Prepare if kind is Kind.PREPARE else m.Commit
        signature = self.signed(
            vote(committee.epoch, view, sequence, digest, 0, bytes(64))
        ).signature
        others = [member.id for member in committee.members[: committee.quorum]]
        signers = [self.status.id] * committee.quorum if sequence % 2 else others
        signatures = tuple((signer, signature) for signer in signers)
        return Certificate(kind, committee.epoch, view, sequence, digest, signatures)


class Behaviour:
    """Honest. A subclass overrides `alter`, and perhaps `hear` and `release`."""

    proposes_early = False
    """Otherwise it drops what would give its true batch away."""

    def __init__(self, random: Random) -> None:
        self.random = random

    def filter(
        self, me: Insider, messages: Iterable[tuple[Destination, Wire]], now: float
    ) -> list[Send]:
        me.begin_turn(now)
        sends = [
            send
            for to, message in messages
            if self.proposes_early or not isinstance(message, m.Proposal)
            for each in (me.peers if to is None else (to,))
            for send in self.alter(me, each, message)
        ]
        return [*sends, *self.release(me)]

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        yield Send(to, message)

    def hear(self, me: Insider, sender: int, message: Wire) -> None:
        """Is shown each message from a peer."""

    def release(self, me: Insider) -> Iterable[Send]:
        """What it has held back, and sends now."""
        return ()
