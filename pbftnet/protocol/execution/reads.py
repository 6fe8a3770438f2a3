"""Linearizable queries that take no slot."""

from collections import Counter
from typing import NamedTuple

from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.messages import Answer, Query

_BYTES_A_CALL = 256
"""A call of `query` is counted as the work of this many bytes."""


class _Waiting(NamedTuple):
    caller: Caller
    query: Query
    mark: int


class Reads:
    """Holds a query until every slot that this replica had sent a commit for has run.

    Any completed write had commits from a quorum, so a quorum of answers includes one from an
    honest replica that waited for it.
    """

    def __init__(self, executor: Executor, limits: Limits, outbox: Outbox) -> None:
        self._executor = executor
        self._limits = limits
        self._outbox = outbox
        self.waiting: list[_Waiting] = []
        self._queries: Counter[bytes] = Counter()
        self._bytes: Counter[bytes] = Counter()

    def add(self, caller: Caller, query: Query, commit_mark: int) -> None:
        """One past its client's quota is dropped, and the client falls back to ordering it."""
        client, limits = caller[0], self._limits
        if (
            self._queries[client] < limits.waiting_queries
            and self._bytes[client] < limits.pool_bytes
        ):
            self._queries[client] += 1
            self._bytes[client] += len(query.body)
            self.waiting.append(_Waiting(caller, query, commit_mark))

    def answer(self, commit_mark: int) -> bool:
        """`commit_mark` is the present one, which a new view or epoch may have lowered.

        Returns whether a client has had its share of this turn, and more queries are ready.
        """
        work: Counter[bytes] = Counter()
        has_more = False
        executor, room = self._executor, self._limits.session_reply_bytes
        waiting, self.waiting = self.waiting, []
        for each in waiting:
            caller, query, mark = each
            is_ready = executor.system.sequence >= min(mark, commit_mark)
            if not is_ready or work[caller[0]] >= self._limits.batch_bytes:
                has_more = has_more or is_ready
                self.waiting.append(each)
                continue
            self._queries[caller[0]] -= 1
            self._bytes[caller[0]] -= len(query.body)
            if executor.name_of(caller[0]) is not None:
                results = executor.query(caller[0], query.body, query.count, room)
                self._outbox.send(caller, Answer(query.id, executor.epoch, results))
                work[caller[0]] += len(query.body) + len(results.body) + _BYTES_A_CALL * query.count
        return has_more
