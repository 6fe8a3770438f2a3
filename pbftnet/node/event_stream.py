"""A node's events, read from its log at each reader's own pace."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from pbftnet.errors import Compacted
from pbftnet.protocol.events import Event, Executed, Milestone, Restored
from pbftnet.protocol.wire.bundles import NULL_BATCH
from pbftnet.protocol.wire.records import Archive

_KEPT_MILESTONES = 1024


class EventStream:
    def __init__(self, archive: Archive, executed: int) -> None:
        self._archive = archive
        self._milestones: deque[tuple[int, Milestone]] = deque(maxlen=_KEPT_MILESTONES)
        """Each with the last sequence number executed before it."""
        self._recorded = 0
        self._announced = executed
        self._changed = asyncio.Event()
        self._is_closed = False

    def record(self, milestone: Milestone, executed: int) -> None:
        at = milestone.sequence if isinstance(milestone, Restored) else executed
        self._milestones.append((at, milestone))
        self._recorded += 1
        self._changed.set()

    def announce(self, executed: int) -> None:
        if self._announced != executed:
            self._announced = executed
            self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    def read(self, since: int | None) -> AsyncIterator[Event]:
        if since is not None and since < 0:
            raise ValueError("since is a sequence number, or 0 for the whole history")
        return self._read(self._announced if since is None else since, self._recorded)

    async def _read(self, sequence: int, seen: int) -> AsyncIterator[Event]:
        while not self._is_closed:
            seen = max(seen, self._recorded - len(self._milestones))
            at, milestone = (
                self._milestones[seen - self._recorded] if seen < self._recorded else (0, None)
            )
            is_due = milestone is not None and at <= sequence
            if not is_due and sequence < self._announced and (batch := self._batch(sequence + 1)):
                sequence += 1
                yield batch
                await asyncio.sleep(0)
            elif milestone is not None:
                seen += 1
                sequence = max(sequence, at) if isinstance(milestone, Restored) else sequence
                yield milestone
            elif sequence < self._announced:
                raise Compacted(
                    f"the batches after sequence number {sequence} have been replaced by a "
                    "snapshot. Read the state with a query, and follow the events from there."
                )
            else:
                self._changed.clear()
                await self._changed.wait()

    def _batch(self, sequence: int) -> Executed | None:
        if (decided := self._archive.decision(sequence)) is None:
            return None
        digest = decided.certificate.digest
        batch = NULL_BATCH if digest == NULL_BATCH.digest else self._archive.batch(sequence, digest)
        return Executed(decided, batch) if batch else None
