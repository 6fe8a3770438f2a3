"""Sending each watching client the notices that it may see, as far as it has given credit.

Notices are read from the log, so a slow watcher costs a node only its position.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.sessions import results_size
from pbftnet.protocol.limits import KIB, MIB, Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.messages import MAX_NOTICES, Notices, Watch
from pbftnet.protocol.wire.records import Archive, Decided, Emitted

_PAUSE_TIMEOUTS = 0.03
"""After a message to a watcher, what follows is gathered for this long."""

# Work is counted like the sending of so many bytes.
_WORK_A_TURN = 4 * MIB
_WORK_A_KEY = MIB
_TO_VISIT = 32
_TO_SIFT = 64
_TO_SEND = KIB
_TO_READ_A_RECORD = 4 * KIB


@dataclass(slots=True)
class _Watcher:
    after: int
    credit_bytes: int
    resume_at: float = 0.0


@dataclass(slots=True)
class _Watching:
    """The watches of one client key, by session and id."""

    sessions: dict[bytes, dict[int, _Watcher]] = field(default_factory=dict)
    count: int = 0
    unvisited: Iterator[tuple[bytes, int, _Watcher]] | None = None
    """Those that its last share of a turn did not reach."""

    def visit(self) -> Iterator[tuple[bytes, int, _Watcher]]:
        for session, own in list(self.sessions.items()):
            for id in list(own):
                if watcher := own.get(id):
                    yield session, id, watcher


class _Run(NamedTuple):
    """The notices of one batch, and the cursor before its first."""

    after: int
    emitted: Emitted
    size: int


type _Found = dict[tuple[int, str | None], tuple[Notices, int]]
"""This turn's messages and their sizes, by cursor and client. None stands for every client."""


class Watches:
    def __init__(
        self, executor: Executor, archive: Archive, limits: Limits, outbox: Outbox
    ) -> None:
        self._executor = executor
        self._archive = archive
        self._limits = limits
        self._outbox = outbox
        self._clients: dict[bytes, _Watching] = {}
        """In the order in which they will be served."""
        self._work = 0
        self._recent: list[_Run] = []
        self._recent_bytes = 0
        self.has_news = False

    def __len__(self) -> int:
        return sum(watching.count for watching in self._clients.values())

    def on_watch(self, caller: Caller, watch: Watch) -> None:
        """One past its key's quota waits, since the client keeps asking."""
        watching = self._clients.get(caller[0]) or self._clients.setdefault(caller[0], _Watching())
        own = watching.sessions.setdefault(caller[1], {})
        former = own.pop(watch.id, None)
        watching.count -= former is not None
        if watch.credit_bytes and watching.count < self._limits.watches_per_client:
            head = self._executor.system.last_cursor
            after = head if watch.after is None else watch.after
            credit = min(watch.credit_bytes, self._limits.watch_bytes)
            own[watch.id] = _Watcher(after, credit, former.resume_at if former else 0.0)
            watching.count += 1
            if watch.after is None:
                self._outbox.send(caller, Notices(watch.id, head, head, [], []))
            self.has_news = True
        if not own:
            self.close(caller)

    def close(self, caller: Caller) -> None:
        if watching := self._clients.get(caller[0]):
            own = watching.sessions.pop(caller[1], {})
            watching.count -= len(own)
            own.clear()
            if not watching.sessions:
                del self._clients[caller[0]]

    def on_executed(self, decided: Decided, size: int) -> None:
        if not self._clients:
            self._recent, self._recent_bytes = [], 0
        elif (emitted := decided.emitted) is not None:
            after, recent = decided.last_cursor - len(emitted.values), self._recent
            if recent and recent[-1].after + len(recent[-1].emitted.values) != after:
                recent.clear()
                self._recent_bytes = 0
            recent.append(_Run(after, emitted, size))
            self._recent_bytes += size + 1024
            while self._recent_bytes > 8 * self._limits.watch_bytes:
                self._recent_bytes -= recent.pop(0).size + 1024
            self.has_news = True

    def serve(self, now: float) -> None:
        """Call when there is news, and at each tick."""
        self.has_news, self._work = False, 0
        found: _Found = {}
        for client, watching in list(self._clients.items()):
            if self._work >= _WORK_A_TURN:
                self.has_news = True
                return
            self._clients[client] = self._clients.pop(client)
            if name := self._executor.name_of(client):
                self._serve_key(client, name, watching, found, now)

    def _serve_key(
        self, client: bytes, name: str, watching: _Watching, found: _Found, now: float
    ) -> None:
        head, most_work = self._executor.system.last_cursor, self._work + _WORK_A_KEY
        pause_s = _PAUSE_TIMEOUTS * self._limits.timeout_s
        visits, watching.unvisited = watching.unvisited or watching.visit(), None
        for session, id, watcher in visits:
            after = watcher.after
            if after < head and watcher.credit_bytes > 0 and now >= watcher.resume_at:
                if (known := found.get((after, None)) or found.get((after, name))) is None:
                    notices, is_public = self._read(after, name)
                    known = found[after, None if is_public else name] = notices, notices.size
                    self._work += _TO_SIFT * (notices.upto - after)
                notices, size = known
                content = notices.upto, notices.cursors, notices.values, notices.is_compacted
                self._outbox.send((client, session), Notices(id, after, *content))
                watcher.after = notices.upto
                watcher.credit_bytes = 0 if notices.is_compacted else watcher.credit_bytes - size
                watcher.resume_at = now + pause_s if notices.upto == head else 0.0
                self.has_news = self.has_news or (notices.upto < head and watcher.credit_bytes > 0)
                self._work += _TO_SEND + size
            self._work += _TO_VISIT
            if self._work >= most_work:
                watching.unvisited, self.has_news = visits, True
                return

    def _read(self, after: int, name: str) -> tuple[Notices, bool]:
        """The next message, and whether every client would get the same."""
        recent = self._recent
        if recent and recent[0].after <= after < _end(recent[-1]):
            runs = recent[bisect_right(recent, after, key=lambda run: run.after) - 1 :]
        else:
            runs = self._logged(after)
        if not runs or runs[0].after > after:
            return Notices(0, after, after, [], [], is_compacted=True), True
        cursors: list[int] = []
        values: list[bytes] = []
        upto, room, is_public = after, self._limits.watch_bytes // 4, True
        for run in runs:
            start, audiences = upto - run.after, run.emitted.audiences
            is_public = is_public and not audiences
            for position in range(start, len(run.emitted.values)):
                if room <= 0 or upto - after >= MAX_NOTICES:
                    return Notices(0, after, upto, cursors, values), is_public
                upto += 1
                if position not in audiences or name in audiences[position]:
                    cursors.append(upto)
                    values.append(run.emitted.values[position])
                    room -= len(values[-1]) + 64
        return Notices(0, after, upto, cursors, values), is_public

    def _logged(self, after: int) -> list[_Run]:
        executed = self._executor.system.sequence

        def last_cursor(sequence: int) -> int:
            decided = self._decision(sequence)
            return decided.last_cursor if decided else 0

        # A snapshot may have left a gap, so only the unbroken end of the log is searched.
        slots = range(self._archive.unbroken_since(executed), executed + 1)
        slots = slots[bisect_left(slots, after + 1, key=last_cursor) :]
        runs, most_work = [], self._work + _WORK_A_KEY
        for sequence in slots:
            if (decided := self._decision(sequence)) and (emitted := decided.emitted):
                runs.append(_Run(decided.last_cursor - len(emitted.values), emitted, 0))
            if self._work >= most_work or (runs and _end(runs[-1]) >= after + MAX_NOTICES):
                break
        return runs

    def _decision(self, sequence: int) -> Decided | None:
        if (decided := self._archive.decision(sequence)) is not None:
            values = decided.emitted.values if decided.emitted else []
            self._work += _TO_READ_A_RECORD + sum(map(len, values)) + _TO_SIFT * len(values)
            self._work += sum(map(results_size, filter(None, decided.results)))
        return decided


def _end(run: _Run) -> int:
    return run.after + len(run.emitted.values)
