"""Bundles that wait to be executed: what a primary batches, and what a backup watches over."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

from pbftnet.errors import ProtocolError
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.sessions import Standing
from pbftnet.protocol.limits import MAX_BATCH_BUNDLES, MAX_BUNDLE_REQUESTS, MIB, Limits
from pbftnet.protocol.outbox import Forged, Outbox
from pbftnet.protocol.wire.bundles import Batch, Bundle, Caller
from pbftnet.protocol.wire.certificates import Signer

_TAKEN_UP = (Standing.DUE, Standing.EXPIRED)


@dataclass(slots=True)
class _Waiting:
    bundle: Bundle
    arrival: int
    verified: bool


@dataclass(slots=True)
class _Share:
    """One client key's part of the pool."""

    bundles: int = 0
    bytes: int = 0
    due_bytes: int = 0
    due: dict[Caller, _Waiting] = field(default_factory=dict)


class Mempool:
    """A bundle from its client's own stream is verified only before it is passed on."""

    def __init__(
        self, committee: bytes, signer: Signer, executor: Executor, limits: Limits, outbox: Outbox
    ) -> None:
        self._committee = committee
        self._signer = signer
        self._executor = executor
        self._limits = limits
        self._queues: dict[Caller, dict[int, _Waiting]] = {}
        self._shares: dict[bytes, _Share] = {}
        self._turns: dict[bytes, _Share] = {}
        """The clients that have a due bundle, in the order in which they will be served."""
        self._forwarded: dict[bytes, dict[int, dict[tuple[Caller, int], int]]] = {}
        """By client key and backup, the weight of each bundle that the backup waits for."""
        self._forwarded_lead = False
        self._expected: dict[Caller, tuple[int, int]] = {}
        """At the primary, a session's next number, and the slot of its last bundle in flight."""
        self._in_flight: dict[int, list[Bundle]] = {}
        self._arrivals = 0
        self._swept = 0
        self.tag_keys: dict[Caller, bytes] = {}
        self._outbox = outbox
        self._last_served = b""
        self._contended_until = -1

    def __len__(self) -> int:
        return sum(share.bundles for share in self._shares.values())

    @property
    def size(self) -> int:
        return sum(share.bytes for share in self._shares.values())

    @property
    def has_due(self) -> bool:
        return bool(self._turns)

    @property
    def due_keys(self) -> Set[bytes]:
        return self._turns.keys()

    @property
    def due_bytes(self) -> int:
        return sum(
            [share.due_bytes for share in self._turns.values() if not self._is_greedy(share)]
        )

    def add(self, bundle: Bundle) -> bool:
        """False if it was dropped for its client's quota, or is here already."""
        share, limits = self._shares.get(bundle.client), self._limits
        queue = self._queues.get(bundle.caller, {})
        held = queue.get(bundle.first)
        takes_room = held is None or bundle.size > held.bundle.size
        if (
            share is not None
            and takes_room
            and (
                share.bundles >= limits.pool_bundles
                or share.bytes >= limits.pool_bytes
                or len(queue) >= 2 * limits.session_bundles
            )
        ):
            return False
        return self._insert(bundle, verified=False)

    def add_forwarded(self, backup: int, bundle: Bundle) -> None:
        """Each backup has room of its own beyond the quotas, or a client could get us blamed."""
        executor, caller = self._executor, bundle.caller
        is_past = executor.sessions.standing(bundle) is Standing.PAST
        if is_past or executor.name_of(bundle.client) is None:
            return
        places = self._forwarded.get(bundle.client, {}).get(backup, {})
        if not self._has_room(places, bundle):
            self._drop_stranded(places)
            if not self._has_room(places, bundle):
                return
        held = self._queues.get(caller, {}).get(bundle.first)
        if held is None or held.bundle != bundle or not held.verified:
            if not bundle.is_authentic(self._committee, self._signer):
                raise ProtocolError("a forwarded bundle is forged")
            if held is not None and held.bundle == bundle:
                held.verified = True
            self._insert(bundle, verified=True)
        places = self._forwarded.setdefault(bundle.client, {}).setdefault(backup, {})
        places[caller, bundle.first] = self._queues[caller][bundle.first].bundle.weight

    def vouches_for(self, batch: Batch, position: int) -> bool:
        """Whether the member at `position` can vote for a fresh batch, as far as it knows yet.

        A bad tag falls back on the signature, which an honest primary has checked.
        """
        executor, before_last = self._executor, batch.bundles[:-1]
        if sum([bundle.count for bundle in before_last]) >= MAX_BUNDLE_REQUESTS or (
            before_last and batch.size - batch.bundles[-1].size >= MIB
        ):
            raise ProtocolError("a pre-prepare carries more than a batch may hold")
        is_first = executor.has_state and not executor.system.version
        if batch.version == 0 or (is_first and batch.version not in executor.versions):
            return False
        for bundle in batch.bundles:
            key = self.tag_keys.get(bundle.caller)
            is_tagged = key is not None and bundle.is_tagged_for(position, key)
            if not is_tagged and not bundle.is_authentic(self._committee, self._signer):
                raise ProtocolError("a pre-prepare carries a forged bundle")
            if not executor.was_ever_admitted(bundle.client):
                return False
        return True

    def take_batch(self, sequence: int) -> tuple[Bundle, ...]:
        """Fill the next slot, from each client key in turn and each of its sessions in turn."""
        bundles: list[Bundle] = []
        size = count = 0
        for waiting in self._candidates():
            if self._verify(waiting):
                bundle = waiting.bundle
                self._expect_after(sequence, bundle)
                bundles.append(bundle)
                size, count = size + bundle.size, count + bundle.count
                if (
                    size >= self._limits.batch_bytes
                    or count >= MAX_BUNDLE_REQUESTS
                    or len(bundles) == MAX_BATCH_BUNDLES
                ):
                    break
        return tuple(bundles)

    def verify_due(self, caller: Caller) -> None:
        """As it arrives, while the rest of its batch is still on the way."""
        if (share := self._shares.get(caller[0])) and (waiting := share.due.get(caller)):
            self._verify(waiting)

    def due_sessions(self) -> Iterator[tuple[bytes, list[Caller]]]:
        """For each client key, its sessions that have a bundle to run next."""
        return ((client, list(share.due)) for client, share in list(self._turns.items()))

    def runnable(self, caller: Caller) -> Iterator[Bundle]:
        """The session's bundles that would run, or be refused, if they were ordered now."""
        share, queue = self._shares.get(caller[0]), self._queues.get(caller, {})
        waiting = share.due.get(caller) if share else None
        while waiting is not None and self._verify(waiting):
            yield waiting.bundle
            waiting = queue.get(waiting.bundle.first + waiting.bundle.count)

    def on_proposed(self, sequence: int, batch: Batch) -> None:
        for bundle in batch.bundles:
            if self._is_taken_up(bundle):
                self._expect_after(sequence, bundle)

    def on_executed(self, sequence: int, taken: list[Bundle]) -> None:
        sessions, callers = self._executor.sessions, []
        for bundle in self._in_flight.pop(sequence, ()):
            callers.append(caller := bundle.caller)
            # After a bundle that did not run whole, what is in flight will not run either.
            if (expected := self._expected.get(caller)) and (
                expected[1] == sequence
                or sessions.next_number(bundle) < bundle.first + bundle.count
            ):
                del self._expected[caller]
        for bundle in taken:
            if bundle.client != self._last_served:
                self._last_served = bundle.client
                self._contended_until = sequence + self._limits.checkpoint_interval
            if queue := self._queues.get(bundle.caller):
                callers.append(bundle.caller)
                for first, waiting in list(queue.items()):
                    held = waiting.bundle
                    answered = first == bundle.first and held.acknowledged <= bundle.acknowledged
                    if answered or sessions.standing(held) in (Standing.PAST, Standing.EXPIRED):
                        self._remove(held)
        for caller in dict.fromkeys(callers):
            self._refresh(caller)

    def forget_proposals(self) -> None:
        self._expected.clear()
        self._in_flight.clear()
        for caller in list(self._queues):
            self._refresh(caller)

    def sweep(self) -> None:
        """Drop what has been out of turn since the sweep before. A live client sends it again."""
        for caller, queue in list(self._queues.items()):
            self._refresh(caller)
            if caller not in self._expected and caller not in self._shares[caller[0]].due:
                for waiting in list(queue.values()):
                    if waiting.arrival <= self._swept:
                        self._remove(waiting.bundle)
        self._swept = self._arrivals

    def _candidates(self) -> Iterator[_Waiting]:
        self._forwarded_lead = not self._forwarded_lead
        if self._forwarded_lead:
            turns = [self._forwarded_of(client) for client in list(self._forwarded)]
            while turns:
                turn = turns.pop(0)
                if (waiting := next(turn, None)) is not None:
                    turns.append(turn)
                    yield waiting
        clients = (None if self._forwarded_lead else self._modest_clients()) or list(self._turns)
        while clients:
            for client in clients:
                if share := self._turns.pop(client, None):
                    self._turns[client] = share
                    yield next(iter(share.due.values()))
            clients = self._modest_clients()

    def _forwarded_of(self, client: bytes) -> Iterator[_Waiting]:
        """Its due bundles that backups wait for. Whoever is served goes to the back."""
        by_backup = self._forwarded.get(client, {})
        for backup, places in list(by_backup.items()):
            for caller, first in list(places):
                share = self._turns.get(client)
                waiting = share.due.get(caller) if share else None
                if waiting is not None and waiting.bundle.first <= first and places:
                    by_backup[backup] = by_backup.pop(backup)
                    self._forwarded[client] = self._forwarded.pop(client, by_backup)
                    yield waiting

    def _has_room(self, places: dict[tuple[Caller, int], int], bundle: Bundle) -> bool:
        caller, most = bundle.caller, 4 * self._limits.session_bundles
        is_long = len(self._queues.get(caller, ())) >= most and (
            sum(each == caller for each, _ in places) >= most
        )
        return bundle.weight <= places.get((caller, bundle.first), 0) or (
            not is_long and sum(places.values()) < 2 * self._limits.forwarded_weight
        )

    def _drop_stranded(self, places: dict[tuple[Caller, int], int]) -> None:
        """Those that can no longer run in turn, for which no honest backup still waits."""
        callers = dict.fromkeys(caller for caller, _ in places)
        runnable = {(each, bundle.first) for each in callers for bundle in self.runnable(each)}
        for caller, first in [place for place in places if place not in runnable]:
            is_in_flight = first < self._expected.get(caller, (0, 0))[0]
            if not is_in_flight and (waiting := self._queues.get(caller, {}).get(first)):
                self._remove(waiting.bundle)
                self._refresh(caller)

    def _modest_clients(self) -> list[bytes]:
        return [key for key, share in self._turns.items() if not self._is_greedy(share)]

    def _is_greedy(self, share: _Share) -> bool:
        """Beside other keys, one with a long queue gets a bundle in every other batch."""
        is_contended = self._executor.system.sequence <= self._contended_until
        return is_contended and share.bytes > 2 * self._limits.batch_bytes

    def _insert(self, bundle: Bundle, verified: bool) -> bool:
        held = self._queues.get(bundle.caller, {}).get(bundle.first)
        self._arrivals += 1
        waiting = _Waiting(bundle, self._arrivals, verified)
        if held is not None:
            if self._merit(held.bundle) >= self._merit(bundle) and self._verify(held):
                self._refresh(bundle.caller)
                return False
            if not (verified or bundle.is_authentic(self._committee, self._signer)):
                raise ProtocolError("a bundle is not signed by its client")
            waiting.verified = True
            self._remove(held.bundle)
        self._queues.setdefault(bundle.caller, {})[bundle.first] = waiting
        share = self._shares.get(bundle.client)
        if share is None:
            share = self._shares[bundle.client] = _Share()
        share.bundles += 1
        share.bytes += bundle.size
        self._refresh(bundle.caller)
        return True

    def _merit(self, bundle: Bundle) -> tuple[bool, int]:
        """Of two bodies under one number, keep one that can run; then the later acknowledgement."""
        return self._is_taken_up(bundle), bundle.acknowledged

    def _verify(self, waiting: _Waiting) -> bool:
        if not waiting.verified:
            bundle = waiting.bundle
            waiting.verified = bundle.is_authentic(self._committee, self._signer)
            if not waiting.verified:
                self._outbox.news.append(Forged(bundle.caller))
                self._remove(bundle)
                self._refresh(bundle.caller)
        return waiting.verified

    def _remove(self, bundle: Bundle) -> None:
        queue = self._queues.get(bundle.caller, {})
        if queue.pop(bundle.first, None) is not None:
            share = self._shares[bundle.client]
            share.bundles -= 1
            share.bytes -= bundle.size
            if not queue:
                del self._queues[bundle.caller]
            if by_backup := self._forwarded.get(bundle.client):
                for places in by_backup.values():
                    places.pop((bundle.caller, bundle.first), None)
                if not any(by_backup.values()):
                    del self._forwarded[bundle.client]

    def _is_taken_up(self, bundle: Bundle) -> bool:
        """Whether it would run, or be refused, if it came after what is in flight."""
        expected = self._expected.get(bundle.caller)
        standing = self._executor.sessions.standing(bundle, expected[0] if expected else None)
        return standing in _TAKEN_UP and self._executor.name_of(bundle.client) is not None

    def _rank(self, bundle: Bundle) -> tuple[bool, int]:
        """A later bundle voids those before it, unless it can only be refused."""
        return self._executor.sessions.standing(bundle) is not Standing.EXPIRED, bundle.first

    def _expect_after(self, sequence: int, bundle: Bundle) -> None:
        self._expected[bundle.caller] = (bundle.first + bundle.count, sequence)
        self._in_flight.setdefault(sequence, []).append(bundle)
        self._refresh(bundle.caller)

    def _refresh(self, caller: Caller) -> None:
        """Work out which of a session's bundles is due."""
        share = self._shares.get(caller[0])
        if share is None:
            return
        head = None
        for waiting in self._queues.get(caller, {}).values():
            if self._is_taken_up(waiting.bundle) and (
                head is None or self._rank(waiting.bundle) > self._rank(head.bundle)
            ):
                head = waiting
        former = share.due.get(caller)
        if head is former:
            return
        if former is not None:
            share.due_bytes -= share.due.pop(caller).bundle.size
        if head is not None:
            share.due_bytes += head.bundle.size
            share.due[caller] = head
            self._turns.setdefault(caller[0], share)
        elif not share.due:
            del self._turns[caller[0]]
