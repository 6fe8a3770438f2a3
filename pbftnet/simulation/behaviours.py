"""Ways in which a replica can be faulty, each a filter on what its honest driver sends.

The simulator and the benchmark both use these. A production node has no way to load one.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from random import Random
from typing import NamedTuple

from msgspec.structs import astuple, replace

from pbftnet.protocol.consensus.view_change import new_view_digest, view_change_digest
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch, Bundle, Caller
from pbftnet.protocol.wire.certificates import Certificate, Kind, Vote
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.values import join_values, new_encoder


class Send(NamedTuple):
    to: int | Caller
    message: Wire
    delay_s: float = 0.0


class Behaviour:
    """Honest. A subclass overrides `alter`."""

    def __init__(self, random: Random) -> None:
        self.random = random

    def filter(self, driver: Driver, messages: Iterable[tuple[Destination, Wire]]) -> list[Send]:
        return [
            send
            for to, message in messages
            for each in (driver.peers.by_id if to is None else (to,))
            for send in self.alter(driver, each, message)
        ]

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        yield Send(to, message)


def signed_again[V: Vote](driver: Driver, vote: V, **changes: object) -> V:
    """An altered vote under this replica's true signature."""
    _, view, sequence, digest, _, _, *content = astuple(replace(vote, **changes))
    if driver.id not in driver.epochs.current.by_id:
        return vote
    return driver.epochs.notary.sign(type(vote), view, sequence, digest, *content)


def proposing(driver: Driver, prepare: m.Prepare, batch: Batch) -> m.PrePrepare:
    return m.PrePrepare(signed_again(driver, prepare, digest=batch.digest), batch)


class Slow(Behaviour):
    def __init__(self, random: Random, delay_s: float = 0.2) -> None:
        super().__init__(random)
        self._delay_s = delay_s

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        yield Send(to, message, self._delay_s if isinstance(message, m.PrePrepare) else 0.0)


class Withhold(Behaviour):
    """Keeps its proposals and votes from some members, and its replies from clients."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._shunned = random.getrandbits(64)

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_shunned = not isinstance(to, int) or self._shunned >> to % 64 & 1
        if not is_shunned or isinstance(message, m.Status | m.Position):
            yield Send(to, message)


class Equivocate(Behaviour):
    """Proposes one batch to some members and another to the rest, and votes to match."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._parity = random.randrange(2)
        self._others: dict[int, bytes] = {}

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_misled = isinstance(to, int) and to % 2 == self._parity
        if is_misled and isinstance(message, m.PrePrepare):
            batch = Batch(message.batch.timestamp_ms + 1, message.batch.bundles[::-1])
            self._others[message.prepare.sequence % 256] = batch.digest
            message = proposing(driver, message.prepare, batch)
            yield Send(to, signed_again(driver, m.Commit(*astuple(message.prepare))))
        elif is_misled and isinstance(message, m.Prepare | m.Commit):
            digest = self._others.get(message.sequence % 256, NULL_BATCH.digest)
            message = signed_again(driver, message, digest=digest)
        yield Send(to, message)


class Rewrite(Behaviour):
    """Tells every backup of the same altered batch, so that it leaves no evidence."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._rewritten: dict[bytes, Batch] = {}

    def rewrite(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        return bundles

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.PrePrepare):
            prepare, batch = message.prepare, self._rewritten.get(message.batch.digest)
            if batch is None:
                batch = replace(message.batch, bundles=self.rewrite(message.batch.bundles))
                self._rewritten = dict([*self._rewritten.items(), (prepare.digest, batch)][-64:])
            driver.backlog.store(prepare.sequence, batch)
            message = proposing(driver, prepare, batch)
            # Its own driver waits for votes on the original, which never come.
            commit = signed_again(driver, m.Commit(*astuple(message.prepare)))
            driver.consensus.ordering.on_commit(commit)
            yield Send(to, commit)
        elif isinstance(message, m.Prepare) and message.digest in self._rewritten:
            message = signed_again(driver, message, digest=self._rewritten[message.digest].digest)
        elif isinstance(message, m.EquivocationProof):
            return
        yield Send(to, message)


class Censor(Rewrite):
    """Leaves one session out of every batch; by default, the first that it sees."""

    def __init__(self, random: Random, victim: Caller | None = None) -> None:
        super().__init__(random)
        self._victim = victim

    def rewrite(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        self._victim = self._victim or bundles[0].caller
        return tuple(bundle for bundle in bundles if bundle.caller != self._victim)


class BadSignatures(Behaviour):
    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, Vote):
            message = replace(message, signature=self.random.randbytes(64))
        elif isinstance(message, m.PrePrepare):
            prepare = replace(message.prepare, signature=self.random.randbytes(64))
            message = m.PrePrepare(prepare, message.batch)
        yield Send(to, message)


class Forge(Behaviour):
    """Votes in others' names, relabels votes, and proposes requests that no client made."""

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        choice = self.random.random()
        if isinstance(message, m.PrePrepare) and message.batch.bundles and choice < 0.5:
            bundle = message.batch.bundles[0]
            body = join_values([new_encoder()(["forged", None])] * bundle.count)
            batch = replace(message.batch, bundles=(replace(bundle, body=body),))
            message = proposing(driver, message.prepare, batch)
        elif isinstance(message, m.Prepare) and choice < 0.3:
            yield Send(to, m.Commit(*astuple(message)))
        elif isinstance(message, m.Prepare | m.Commit) and choice < 0.35:
            other = self.random.choice(driver.epochs.current.members).id
            yield Send(to, replace(message, signer=other))
        yield Send(to, message)


class Replay(Rewrite):
    """Repeats old messages, and proposes old bundles again."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._messages: deque[Wire] = deque(maxlen=256)
        self._earliest: tuple[Bundle, ...] = ()

    def rewrite(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        earlier, self._earliest = self._earliest, (*self._earliest, *bundles)[:4]
        return (*earlier, *bundles)

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        for send in super().alter(driver, to, message):
            yield send
            if isinstance(to, int):
                self._messages.append(send.message)
                if self.random.random() < 0.2:
                    yield Send(to, self.random.choice(self._messages), self.random.random())


def forged_certificate(driver: Driver, kind: Kind, view: int, sequence: int) -> Certificate:
    """For the null batch, with this replica's signature in place of a whole quorum's."""
    committee, digest = driver.epochs.current, NULL_BATCH.digest
    blank = (m.Prepare if kind is Kind.PREPARE else m.Commit)(0, 0, 0, digest, 0, bytes(64))
    signature = signed_again(driver, blank, view=view, sequence=sequence).signature
    others = [member.id for member in committee.members[: committee.quorum]]
    signers = [driver.id] * committee.quorum if sequence % 2 else others
    signatures = tuple((signer, signature) for signer in signers)
    return Certificate(kind, committee.epoch, view, sequence, digest, signatures)


class LieInViewChange(Behaviour):
    """Suspects every primary, hides or forges certificates, and opens views on false evidence."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._forges = random.random() < 0.5

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Status) and driver.consensus.ordering.primary != driver.id:
            message = replace(message, suspects=True)
        elif isinstance(message, m.ViewChange):
            message = self._lie(driver, message)
        elif isinstance(message, m.NewView) and message.signer == driver.id:
            evidence = tuple(
                self._lie(driver, each) if each.signer == driver.id else replace(each, prepared=())
                for each in message.view_changes
            )
            digest = new_view_digest(evidence)
            message = signed_again(driver, message, digest=digest, view_changes=evidence)
        yield Send(to, message)

    def _lie(self, driver: Driver, view_change: m.ViewChange) -> m.ViewChange:
        slots = range(view_change.sequence + 1, view_change.sequence + 4) if self._forges else ()
        view = view_change.view - 1
        prepared = tuple(forged_certificate(driver, Kind.PREPARE, view, slot) for slot in slots)
        digest = view_change_digest(view_change.stable, prepared)
        return signed_again(driver, view_change, digest=digest, prepared=prepared)


class LieInCatchUp(Behaviour):
    """Claims to be far ahead, then stalls or serves false decisions and snapshots."""

    def __init__(self, random: Random, stalls: float = 0.3) -> None:
        super().__init__(random)
        self._stalls = stalls

    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_served = isinstance(message, m.Decisions | m.CertifiedSnapshot | m.Chunk)
        if is_served and self.random.random() < self._stalls:
            return
        if isinstance(message, m.Status):
            message = replace(message, executed=message.executed + 1_000_000)
        elif isinstance(message, m.Decisions) and message.decisions:
            sequence = message.decisions[0][0].sequence
            forged = forged_certificate(driver, Kind.COMMIT, 0, sequence)
            message = m.Decisions(((forged, NULL_BATCH),))
        elif isinstance(message, m.Chunk):
            message = replace(message, data=message.data[:-1] + b"!")
        elif isinstance(message, m.CertifiedSnapshot) and self.random.random() < 0.5:
            manifest = message.manifest
            message = replace(message, manifest=replace(manifest, chunks=manifest.chunks[:1]))
        yield Send(to, message)


class LieToClients(Behaviour):
    def alter(self, driver: Driver, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Reply | m.Answer):
            count = message.results.count
            lie = m.Results(count, join_values([new_encoder()([0, "lie"])] * count), {})
            message = replace(message, results=lie)
            yield Send(to, message)
        elif isinstance(message, m.Position):
            message = m.Position(message.epoch, 2**60, 2**60)
        yield Send(to, message)


BEHAVIOURS: dict[str, type[Behaviour]] = {
    "slow": Slow,
    "withhold": Withhold,
    "equivocate": Equivocate,
    "censor": Censor,
    "bad-signatures": BadSignatures,
    "forge": Forge,
    "replay": Replay,
    "lie-in-view-change": LieInViewChange,
    "lie-in-catch-up": LieInCatchUp,
    "lie-to-clients": LieToClients,
}
