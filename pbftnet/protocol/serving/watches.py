"""Sending each watching client the notices that it may see, as far as it has given credit.

Notices are read from the log, so a slow watcher costs a node only its position.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.messages import MAX_NOTICES, Notices, Watch
from pbftnet.protocol.wire.records import Archive, Decided, Emitted

_PAUSE_TIMEOUTS = 0.03
"""After a message to a watcher, what follows is gathered for this long."""
_LOGGED_SLOTS_AT_ONCE = 256


@dataclass(slots=True)
class _Watcher:
    after: int
    credit_bytes: int
    resume_at: float = 0.0


class _Run(NamedTuple):
    """The notices of one batch, and the cursor before its first."""

    after: int
    emitted: Emitted
    size: int


class Watches:
    def __init__(
        self, executor: Executor, archive: Archive, limits: Limits, outbox: Outbox
    ) -> None:
        self._executor = executor
        self._archive = archive
        self._limits = limits
        self._outbox = outbox
        self.watchers: dict[Caller, dict[int, _Watcher]] = {}
        self._recent: list[_Run] = []
        self._recent_bytes = 0
        self.has_news = False

    def __len__(self) -> int:
        return sum(map(len, self.watchers.values()))

    def on_watch(self, caller: Caller, watch: Watch) -> None:
        own = self.watchers.setdefault(caller, {})
        former = own.pop(watch.id, None)
        if watch.credit_bytes and len(own) < self._limits.watches_per_session:
            head = self._executor.system.last_cursor
            after = head if watch.after is None else watch.after
            credit = min(watch.credit_bytes, self._limits.watch_bytes)
            own[watch.id] = _Watcher(after, credit, former.resume_at if former else 0.0)
            if watch.after is None:
                self._outbox.send(caller, Notices(watch.id, head, head, [], []))
            self.has_news = True
        if not own:
            del self.watchers[caller]

    def on_executed(self, decided: Decided, size: int) -> None:
        if not self.watchers:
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
        self.has_news = False
        head, budget = self._executor.system.last_cursor, 4 * self._limits.watch_bytes
        pause_s = _PAUSE_TIMEOUTS * self._limits.timeout_s
        found: dict[tuple[int, str | None], tuple[Notices, int]] = {}
        for caller, own in list(self.watchers.items()):
            name = self._executor.name_of(caller[0])
            for id, watcher in own.items():
                after = watcher.after
                if (
                    after >= head
                    or watcher.credit_bytes <= 0
                    or now < watcher.resume_at
                    or not name
                ):
                    continue
                if (known := found.get((after, None)) or found.get((after, name))) is None:
                    notices, is_public, work = self._read(after, name)
                    known = found[after, None if is_public else name] = notices, notices.size
                    budget -= work
                notices, size = known
                content = notices.upto, notices.cursors, notices.values, notices.is_compacted
                self._outbox.send(caller, Notices(id, after, *content))
                watcher.after = notices.upto
                watcher.credit_bytes = 0 if notices.is_compacted else watcher.credit_bytes - size
                watcher.resume_at = now + pause_s if notices.upto == head else 0.0
                self.has_news = self.has_news or (notices.upto < head and watcher.credit_bytes > 0)
                budget -= size
                if budget <= 0:
                    # The rest come first next time.
                    self.watchers[caller] = self.watchers.pop(caller)
                    own[id] = own.pop(id)
                    self.has_news = True
                    return

    def _read(self, after: int, name: str) -> tuple[Notices, bool, int]:
        """The next message, whether every client would get the same, and the work that it took."""
        recent, work = self._recent, 0
        if recent and recent[0].after <= after < _end(recent[-1]):
            runs = recent[bisect_right(recent, after, key=lambda run: run.after) - 1 :]
        else:
            runs, work = self._logged(after), self._limits.watch_bytes // 4
        if not runs or runs[0].after > after:
            return Notices(0, after, after, [], [], is_compacted=True), True, work
        cursors: list[int] = []
        values: list[bytes] = []
        upto, room, is_public = after, self._limits.watch_bytes // 4, True
        for run in runs:
            start, audiences = upto - run.after, run.emitted.audiences
            is_public = is_public and not audiences
            for position in range(start, len(run.emitted.values)):
                if room <= 0 or upto - after >= MAX_NOTICES:
                    return Notices(0, after, upto, cursors, values), is_public, work
                upto += 1
                if position not in audiences or name in audiences[position]:
                    cursors.append(upto)
                    values.append(run.emitted.values[position])
                    room -= len(values[-1]) + 64
        return Notices(0, after, upto, cursors, values), is_public, work

    def _logged(self, after: int) -> list[_Run]:
        archive, executed = self._archive, self._executor.system.sequence

        def last_cursor(sequence: int) -> int:
            decided = archive.decision(sequence)
            return decided.last_cursor if decided else 0

        # A snapshot may have left a gap, so only the unbroken end of the log is searched.
        first = archive.unbroken_since(executed)
        slots = range(first, executed + 1)
        runs, size = [], 0
        for sequence in slots[bisect_left(slots, after + 1, key=last_cursor) :][
            :_LOGGED_SLOTS_AT_ONCE
        ]:
            if (decided := archive.decision(sequence)) and (emitted := decided.emitted):
                runs.append(_Run(decided.last_cursor - len(emitted.values), emitted, 0))
                size += sum(map(len, emitted.values)) + 64 * len(emitted.values)
                if size >= self._limits.watch_bytes // 4:
                    break
        return runs


def _end(run: _Run) -> int:
    return run.after + len(run.emitted.values)
