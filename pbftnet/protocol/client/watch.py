"""A client's side of a watch: a notice counts once f+1 members have sent it as the next one."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Notices, Watch

_REFRESH_TIMEOUTS = 2


@dataclass(slots=True)
class _Source:
    """What one member has sent past the confirmed position, with nothing left out up to `upto`."""

    upto: int = 0
    cursors: list[int] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    received_bytes: int = 0
    asked_at: float | None = None
    is_compacted: bool = False

    def drop(self, position: int) -> None:
        passed = bisect_right(self.cursors, position)
        del self.cursors[:passed], self.values[:passed]
        self.upto = max(self.upto, position)


class WatchState:
    def __init__(self, id: int, since: int | None, limits: Limits) -> None:
        self.id = id
        self.position = since
        """The cursor up to which all is confirmed. None until "from now on" has been fixed."""
        self.is_compacted = False
        self._limits = limits
        self._sources: dict[int, _Source] = {}
        self._heads: dict[int, tuple[int, int]] = {}
        """Each member's last cursor when it was first asked, and the latest that it has told of."""
        self._confirmed: list[tuple[int, bytes]] = []
        self._confirmed_bytes = 0
        self._stuck_since: float | None = None

    def take(self) -> list[tuple[int, bytes]]:
        """Each confirmed notice's cursor and encoded value."""
        confirmed, self._confirmed, self._confirmed_bytes = self._confirmed, [], 0
        return confirmed

    def forget(self, member: int) -> None:
        self._sources.pop(member, None)

    def keep(self, members: Collection[int]) -> None:
        """A retired member's word counts no more."""
        self._sources = {id: each for id, each in self._sources.items() if id in members}
        self._heads = {id: each for id, each in self._heads.items() if id in members}

    def requests(self, members: set[int], now: float) -> list[tuple[int, Watch]]:
        """Fresh credit for each member that has used half of it, or may have lost the watch."""
        limits, due = self._limits, []
        if self._confirmed_bytes >= limits.watch_bytes or self.is_compacted:
            return []
        for id in sorted(members):
            source = self._sources.get(id) or self._sources.setdefault(
                id, _Source(self.position or 0)
            )
            if source.asked_at is None or (
                (
                    source.received_bytes >= limits.watch_bytes // 2
                    or now >= source.asked_at + _REFRESH_TIMEOUTS * limits.timeout_s
                )
                and _size(source) < limits.watch_bytes
            ):
                source.asked_at, source.received_bytes = now, 0
                after = None if self.position is None else source.upto
                due.append((id, Watch(self.id, after, limits.watch_bytes)))
        return due

    def on_notices(self, member: int, notices: Notices, committee: Committee, now: float) -> bool:
        """Returns whether there is news for the reader."""
        source, cursors = self._sources.get(member), notices.cursors
        if len(cursors) != len(notices.values):
            raise ProtocolError("notices lack their cursors")
        if source is None:
            return False
        if self.position is None:
            return self._on_head(member, notices, committee)
        source.received_bytes += notices.size
        if notices.is_compacted:
            source.is_compacted = notices.after >= self.position
            if not source.is_compacted:
                source.asked_at = None
            return self.check_compaction(committee, now)
        is_next = notices.after <= source.upto < notices.upto
        # An honest member stays within its credit.
        if not is_next or (source.values and _size(source) > 4 * self._limits.watch_bytes):
            return False
        new = bisect_right(cursors, source.upto)
        source.cursors += cursors[new:]
        source.values += notices.values[new:]
        source.upto, source.is_compacted = notices.upto, False
        return self._confirm(committee.f + 1)

    def check_compaction(self, committee: Committee, now: float) -> bool:
        """Faulty members may claim it, so the others are given time to show that they have more."""
        claims = sum(source.is_compacted for source in self._sources.values())
        if claims <= committee.f:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        is_overdue = self._stuck_since is not None and (
            now > self._stuck_since + 2 * _REFRESH_TIMEOUTS * self._limits.timeout_s
        )
        self.is_compacted = is_overdue or claims >= len(committee.members) - committee.f
        return self.is_compacted

    def _on_head(self, member: int, notices: Notices, committee: Committee) -> bool:
        """The present is a cursor that a quorum had not passed, and that f+1 members have reached.

        So faulty members can move it neither into the past nor into the future.
        """
        first, latest = self._heads.get(member, (notices.after, 0))
        self._heads[member] = first, max(latest, notices.upto)
        if len(self._heads) < committee.quorum:
            return False
        present = sorted(first for first, _ in self._heads.values())[committee.quorum - 1]
        if sum(latest >= present for _, latest in self._heads.values()) <= committee.f:
            return False
        self.position = present
        self._sources.clear()
        return True

    def _confirm(self, needed: int) -> bool:
        sources, has_news = list(self._sources.values()), False
        while True:
            position = self.position or 0
            if run := _agreed_run([each for each in sources if each.cursors], needed):
                cursors, values = run
                self._confirmed += zip(cursors, values, strict=True)
                self._confirmed_bytes += sum(map(len, values)) + 64 * len(values)
                self.position, has_news = cursors[-1], True
            else:
                # As far as this, enough members say that there is nothing for this client.
                clear = sorted(s.cursors[0] - 1 if s.cursors else s.upto for s in sources)
                if len(clear) < needed or clear[-needed] <= position:
                    return has_news
                self.position = clear[-needed]
            self._stuck_since = None
            for source in sources:
                source.drop(self.position)
                if source.is_compacted:
                    source.is_compacted, source.asked_at = False, None


def _agreed_run(sources: list[_Source], needed: int) -> tuple[list[int], list[bytes]] | None:
    """The first notices of some `needed` sources, as far as they are the same."""
    for one in sources:
        first = one.cursors[0], one.values[0]
        alike = [each for each in sources if (each.cursors[0], each.values[0]) == first]
        if len(alike) >= needed:
            alike = sorted(alike, key=lambda each: len(each.cursors))[-needed:]
            count, (shortest, *others) = len(alike[0].cursors), alike
            while not all(
                each.cursors[:count] == shortest.cursors[:count]
                and each.values[:count] == shortest.values[:count]
                for each in others
            ):
                count //= 2
            return shortest.cursors[:count], shortest.values[:count]
    return None


def _size(source: _Source) -> int:
    return sum(map(len, source.values)) + 64 * len(source.values)
