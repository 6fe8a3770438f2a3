"""Ways in which a replica can be faulty, each a filter on what its honest driver sends.

The simulator and the benchmark both use these.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from random import Random

from msgspec.structs import astuple, replace

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch, Bundle, Caller
from pbftnet.protocol.wire.certificates import Kind, Vote
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.messages import new_view_digest, view_change_digest
from pbftnet.protocol.wire.values import join_values, new_encoder
from pbftnet.simulation.faults.insider import Behaviour, Insider, Send
from pbftnet.simulation.faults.lies import AnswerStalely, LieToClients, LieToWatchers
from pbftnet.simulation.faults.mutation import Mutate


class Slow(Behaviour):
    def __init__(self, random: Random, delay_s: float = 0.2) -> None:
        super().__init__(random)
        self._delay_s = delay_s

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        yield Send(to, message, self._delay_s if isinstance(message, m.PrePrepare) else 0.0)


class Stingy(Behaviour):
    """Delivers as little as it can without being replaced.

    It holds a proposal until a backup forwards a bundle, and then for `margin_s` more.
    Later proposals go out meanwhile, so that work seems to be in progress.
    """

    def __init__(self, random: Random, margin_s: float = 0.02, longest_s: float = 0.9) -> None:
        super().__init__(random)
        self._margin_s = margin_s
        self._longest_s = longest_s
        self._held: dict[int, tuple[float, list[Send]]] = {}

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        vote = message.prepare if isinstance(message, m.PrePrepare) else message
        if isinstance(message, m.PrePrepare) and not self._held:
            self._held[message.prepare.sequence] = (me.now + self._longest_s, [])
        if isinstance(vote, m.Prepare) and vote.sequence in self._held:
            self._held[vote.sequence][1].append(Send(to, message))
        else:
            yield Send(to, message)

    def hear(self, me: Insider, sender: int, message: Wire) -> None:
        if isinstance(message, m.Forward):
            latest = me.now + self._margin_s
            self._held = {s: (min(at, latest), sends) for s, (at, sends) in self._held.items()}

    def release(self, me: Insider) -> Iterable[Send]:
        due = [sequence for sequence, (at, _) in self._held.items() if at <= me.now]
        return [send for sequence in due for send in self._held.pop(sequence)[1]]


class Withhold(Behaviour):
    """Keeps its proposals and votes from some members, and its replies from clients."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._shunned = random.getrandbits(64)

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_shunned = not isinstance(to, int) or self._shunned >> to % 64 & 1
        if not is_shunned or isinstance(message, m.Status | m.Position):
            yield Send(to, message)


class Equivocate(Behaviour):
    """Proposes one batch to some members and another to the rest, and votes to match."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._parity = random.randrange(2)
        self._others: dict[int, bytes] = {}

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_misled = isinstance(to, int) and to % 2 == self._parity
        if is_misled and isinstance(message, m.PrePrepare):
            batch = replace(message.batch, timestamp_ms=message.batch.timestamp_ms + 1)
            self._others[message.prepare.sequence % 256] = batch.digest
            message = me.proposing(message.prepare, batch)
            yield Send(to, me.signed(m.Commit(*astuple(message.prepare))))
        elif is_misled and isinstance(message, m.Prepare | m.Commit):
            digest = self._others.get(message.sequence % 256, NULL_BATCH.digest)
            message = me.signed(message, digest=digest)
        yield Send(to, message)


class Rewrite(Behaviour):
    """Tells every backup of the same altered batch, so that it leaves no evidence."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._rewritten: dict[bytes, Batch] = {}

    def rewrite(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        return bundles

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.PrePrepare):
            prepare, batch = message.prepare, self._rewritten.get(message.batch.digest)
            if batch is None:
                batch = replace(message.batch, bundles=self.rewrite(message.batch.bundles))
                self._rewritten = dict([*self._rewritten.items(), (prepare.digest, batch)][-64:])
            message = me.proposing(prepare, batch)
            commit = me.signed(m.Commit(*astuple(message.prepare)))
            yield Send(to, commit)
        elif isinstance(message, m.Prepare) and message.digest in self._rewritten:
            message = me.signed(message, digest=self._rewritten[message.digest].digest)
        elif isinstance(message, m.EquivocationProof):
            return
        yield Send(to, message)


class Censor(Rewrite):
    """Leaves one session out of every batch; by default, the first that it sees."""

    def __init__(self, random: Random, victim: Caller | None = None) -> None:
        super().__init__(random)
        self._victim = victim

    def rewrite(self, bundles: tuple[Bundle, ...]) -> tuple[Bundle, ...]:
        self._victim = self._victim or next((bundle.caller for bundle in bundles), None)
        return tuple(bundle for bundle in bundles if bundle.caller != self._victim)


class BadSignatures(Behaviour):
    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, Vote):
            message = replace(message, signature=self.random.randbytes(64))
        elif isinstance(message, m.PrePrepare):
            prepare = replace(message.prepare, signature=self.random.randbytes(64))
            message = m.PrePrepare(prepare, message.batch)
        yield Send(to, message)


class Forge(Behaviour):
    """Votes in others' names, relabels votes, and proposes requests that no client made."""

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        choice = self.random.random()
        if isinstance(message, m.PrePrepare) and message.batch.bundles and choice < 0.5:
            bundle = message.batch.bundles[0]
            body = join_values([new_encoder()(["forged", None])] * bundle.count)
            batch = replace(message.batch, bundles=(replace(bundle, body=body),))
            message = me.proposing(message.prepare, batch)
        elif isinstance(message, m.Prepare) and choice < 0.3:
            yield Send(to, m.Commit(*astuple(message)))
        elif isinstance(message, m.Prepare | m.Commit) and choice < 0.35:
            other = self.random.choice(me.status.committee.members).id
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

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        for send in super().alter(me, to, message):
            yield send
            if isinstance(to, int):
                self._messages.append(send.message)
                if self.random.random() < 0.2:
                    yield Send(to, self.random.choice(self._messages), self.random.random())


class LieInViewChange(Behaviour):
    """Suspects every primary, hides or forges certificates, and opens views on false evidence."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._forges = random.random() < 0.5

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Status) and me.status.primary != me.status.id:
            vote = m.Suspect(message.epoch, message.view, 0, bytes(32), 0, bytes(64))
            message = replace(message, suspects=True, suspicion=me.signed(vote))
        elif isinstance(message, m.ViewChange):
            message = self._lie(me, message)
        elif isinstance(message, m.NewView) and message.signer == me.status.id:
            evidence = tuple(
                self._lie(me, each)
                if each.signer == me.status.id
                else replace(
                    each,
                    prepared=(),
                    accepted=(m.Acceptance(each.sequence + 1, 0, NULL_BATCH.digest),),
                )
                for each in message.view_changes
            )
            digest = new_view_digest(evidence)
            message = me.signed(message, digest=digest, view_changes=evidence)
        yield Send(to, message)

    def _lie(self, me: Insider, view_change: m.ViewChange) -> m.ViewChange:
        slots = range(view_change.sequence + 1, view_change.sequence + 4) if self._forges else ()
        view = view_change.view - 1
        prepared = tuple(me.forged_certificate(Kind.PREPARE, view, slot) for slot in slots)
        accepted = tuple(
            m.Acceptance(each.sequence, view, self.random.choice([NULL_BATCH.digest, bytes(32)]))
            for each in view_change.accepted
        )
        digest = view_change_digest(view_change.stable, prepared, accepted)
        return me.signed(view_change, digest=digest, prepared=prepared, accepted=accepted)


class HideAcceptances(Behaviour):
    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.ViewChange):
            digest = view_change_digest(message.stable, message.prepared)
            message = me.signed(message, digest=digest, accepted=())
        yield Send(to, message)


class OpenViewsEarly(Behaviour):
    """Opens its own views on the word of too few, chosen for how little they know."""

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.NewView) and message.signer == me.status.id:
            ignorant = sorted(message.view_changes, key=lambda each: len(each.prepared))
            evidence = tuple(ignorant[: me.status.committee.f + 1])
            message = me.signed(message, digest=new_view_digest(evidence), view_changes=evidence)
        yield Send(to, message)


class LieInCatchUp(Behaviour):
    """Claims to be far ahead, then stalls or serves false decisions and snapshots."""

    def __init__(self, random: Random, stalls: float = 0.3) -> None:
        super().__init__(random)
        self._stalls = stalls

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        is_served = isinstance(message, m.Decisions | m.CertifiedSnapshot | m.Chunk)
        if is_served and self.random.random() < self._stalls:
            return
        if isinstance(message, m.Status):
            message = replace(message, executed=message.executed + 1_000_000)
        elif isinstance(message, m.Decisions) and message.decisions:
            sequence = message.decisions[0][0].sequence
            forged = me.forged_certificate(Kind.COMMIT, 0, sequence)
            message = m.Decisions(((forged, NULL_BATCH),))
        elif isinstance(message, m.Chunk):
            message = replace(message, data=message.data[:-1] + b"!")
        elif isinstance(message, m.CertifiedSnapshot) and self.random.random() < 0.5:
            manifest = message.manifest
            message = replace(message, manifest=replace(manifest, chunks=manifest.chunks[:1]))
        yield Send(to, message)


BEHAVIOURS: dict[str, type[Behaviour]] = {
    "slow": Slow,
    "stingy": Stingy,
    "withhold": Withhold,
    "equivocate": Equivocate,
    "censor": Censor,
    "bad-signatures": BadSignatures,
    "forge": Forge,
    "replay": Replay,
    "lie-in-view-change": LieInViewChange,
    "lie-in-catch-up": LieInCatchUp,
    "lie-to-clients": LieToClients,
    "lie-to-watchers": LieToWatchers,
    "answer-stalely": AnswerStalely,
    "open-views-early": OpenViewsEarly,
    "mutate": Mutate,
}
