"""Linearizable queries that take no slot, after the read-only requests of §5.1.

A replica holds a query until every slot that it had voted for has run. Any completed write had
votes from a quorum, so a quorum of answers includes one from an honest replica that waited for it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from pbftnet.errors import ProtocolError
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.sessions import results_size
from pbftnet.protocol.limits import KIB, MAX_BATCH_BUNDLES, MAX_RELAYED_QUERY_BYTES, Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.serving.replies import NO_MAC, vouchers_at
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.messages import (
    Answer,
    AnswerMacs,
    Query,
    RelayedQueries,
    Results,
    answer_voucher,
)

_BYTES_A_CALL = 256
"""A call of `query` is counted as the work of this many bytes."""
_TURN_S = 0.004
_LONG_TURN_S = 0.02
"""Whoever took longer than this waits for as long."""
_LARGE_QUERY_BYTES = 64 * KIB
_RESTS_FOR_A_LARGE_QUERY = 20
"""Its sender can make it slow to decode, whatever the application."""
_HELD_ANSWER_BYTES = 16 * KIB
_KEPT_RELAYS = 64


@dataclass(slots=True)
class _Group:
    """One client's query, or the queries that one member relays."""

    queries: list[tuple[Caller, Query]]
    mark: int
    relay: int | None = None
    number: int = 0
    results: list[Results | None] = field(default_factory=list)
    macs: dict[int, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Line:
    """What one client key, or one relaying member, has waiting."""

    groups: deque[_Group] = field(default_factory=deque)
    queries: int = 0
    size: int = 0


def _may_be_relayed(query: Query) -> bool:
    return len(query.body) <= MAX_RELAYED_QUERY_BYTES


class Reads:
    def __init__(
        self,
        id: int,
        keys: dict[Caller, bytes],
        executor: Executor,
        limits: Limits,
        outbox: Outbox,
        stopwatch: Callable[[], float],
    ) -> None:
        self._id = id
        self._keys = keys
        self._executor = executor
        self._limits = limits
        self._outbox = outbox
        self._stopwatch = stopwatch
        self.lines: dict[bytes | int, _Line] = {}
        self._resting_until: dict[bytes | int, float] = {}
        self._unrelayed: list[tuple[Caller, Query]] = []
        self._relays: dict[int, _Group] = {}
        self._relayed = 0

    def __len__(self) -> int:
        return sum(line.queries for line in self.lines.values())

    @property
    def has_work(self) -> bool:
        return bool(self.lines or self._unrelayed)

    def add(self, caller: Caller, query: Query, vote_mark: int) -> None:
        """One past its client's quota is dropped, and the client falls back to ordering it."""
        if not query.is_relayed:
            self._queue(caller[0], _Group([(caller, query)], vote_mark))
        elif _may_be_relayed(query) and len(self._unrelayed) < MAX_BATCH_BUNDLES:
            self._unrelayed.append((caller, query))

    def on_relayed(self, sender: int, relayed: RelayedQueries, vote_mark: int) -> None:
        queries = [((client, session), query) for client, session, query in relayed.queries]
        if not all(_may_be_relayed(query) for _, query in queries):
            raise ProtocolError("a relayed query is past the size limit")
        if queries:
            self._queue(sender, _Group(queries, vote_mark, sender, relayed.number))

    def on_macs(self, sender: int, message: AnswerMacs) -> None:
        if group := self._relays.get(message.number):
            group.macs[sender] = message.macs
            self._pass_on(group)

    def answer(self, vote_mark: int) -> bool:
        """`vote_mark` is the present one, which a new view or epoch may have lowered.

        Returns whether someone has had its share of this turn, and more of its queries are ready.
        """
        if self._unrelayed:
            self._relay(vote_mark)
        executed, has_more = self._executor.system.sequence, False
        is_crowded = len(self.lines) >= 2 * self._limits.crowded_bundles
        for owner, line in list(self.lines.items()):
            work, size, started = 0, line.size, self._stopwatch()
            if started < self._resting_until.get(owner, 0.0):
                continue
            ends_at = started + _TURN_S
            while line.groups and executed >= min(line.groups[0].mark, vote_mark):
                if work and (work >= self._limits.batch_bytes or self._stopwatch() > ends_at):
                    has_more = True
                    break
                work += self._answer_one(line, is_crowded or line.queries >= 16)
            if work and (spent_s := self._stopwatch() - started) > _LONG_TURN_S:
                rests = _RESTS_FOR_A_LARGE_QUERY if size - line.size > _LARGE_QUERY_BYTES else 1
                self._resting_until[owner] = started + (1 + rests) * spent_s
            if not line.groups:
                del self.lines[owner]
        return has_more

    def _queue(self, owner: bytes | int, group: _Group) -> None:
        line = self.lines.get(owner) or self.lines.setdefault(owner, _Line())
        if line.queries < self._limits.waiting_queries and line.size < self._limits.pool_bytes:
            line.groups.append(group)
            line.queries += len(group.queries)
            line.size += sum([len(query.body) for _, query in group.queries])

    def _relay(self, vote_mark: int) -> None:
        queries, self._unrelayed = self._unrelayed, []
        self._relayed += 1
        group = self._relays[self._relayed] = _Group(queries, vote_mark, self._id, self._relayed)
        self._relays.pop(self._relayed - _KEPT_RELAYS, None)
        relayed = tuple([(*caller, query) for caller, query in queries])
        for id in self._executor.system.membership.committee.by_id:
            if id != self._id:
                self._outbox.send(id, RelayedQueries(group.number, relayed))
        self._queue(self._id, group)

    def _answer_one(self, line: _Line, is_crowded: bool) -> int:
        executor, group = self._executor, line.groups[0]
        caller, query = group.queries[len(group.results)]
        line.queries -= 1
        line.size -= len(query.body)
        results, size = None, 0
        if caller in self._keys and executor.name_of(caller[0]) is not None:
            room = self._limits.session_reply_bytes
            results = executor.query(caller[0], query.body, query.count, room)
            size = results_size(results)
        work = len(query.body) + _BYTES_A_CALL * query.count + size
        if group.relay is None:
            line.groups.popleft()
            if results is not None:
                self._outbox.send(caller, Answer(query.id, executor.epoch, results, is_crowded))
            return work
        if results is not None and size > _HELD_ANSWER_BYTES:
            # Too large to hold until the rest are ready. The client will ask everyone.
            if group.relay == self._id:
                self._outbox.send(caller, Answer(query.id, executor.epoch, results))
            results = None
        group.results.append(results)
        if len(group.results) == len(group.queries):
            line.groups.popleft()
            if group.relay == self._id:
                self._pass_on(group)
            else:
                self._vouch(group.relay, group)
        return work

    def _vouch(self, relay: int, group: _Group) -> None:
        epoch, keys = self._executor.epoch, self._keys
        macs = [
            answer_voucher(keys[caller], query, epoch, results)
            if results is not None and caller in keys
            else NO_MAC
            for (caller, query), results in zip(group.queries, group.results, strict=True)
        ]
        self._outbox.send(relay, AnswerMacs(group.number, b"".join(macs)))

    def _pass_on(self, group: _Group) -> None:
        needed = self._executor.system.membership.committee.quorum - 1
        is_ready = len(group.results) == len(group.queries) and len(group.macs) >= needed
        if not is_ready or self._relays.pop(group.number, None) is None:
            return
        epoch, is_crowded = self._executor.epoch, len(self._relays) > 0 or len(group.queries) > 1
        for position, results in enumerate(group.results):
            if results is not None:
                caller, query = group.queries[position]
                vouchers = vouchers_at(group.macs, position)
                self._outbox.send(caller, Answer(query.id, epoch, results, is_crowded, vouchers))
