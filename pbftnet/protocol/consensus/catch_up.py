"""Fetching what this replica missed, and serving others. Only certified data is believed.

This is the state transfer that §4.4 of the PBFT paper leaves open.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.backlog import Backlog
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import is_decided
from pbftnet.protocol.wire.encoding import encode, hash_bytes
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import CertifiedSnapshot, Chunk, Decisions, Fetch, FetchChunk
from pbftnet.protocol.wire.records import Archive

_MOST_FAILURES = 2


def serve(
    fetch: Fetch | FetchChunk, archive: Archive, backlog: Backlog, limits: Limits
) -> Decisions | CertifiedSnapshot | Chunk:
    if isinstance(fetch, FetchChunk):
        offset = fetch.index * limits.chunk_bytes
        data = archive.read_snapshot(fetch.sequence, offset, limits.chunk_bytes)
        return Chunk(fetch.sequence, fetch.index, data)
    snapshot = archive.snapshot
    wants_snapshot = fetch.needs_snapshot or not archive.has_decision(fetch.after + 1)
    if wants_snapshot and snapshot is not None and snapshot.manifest.sequence > fetch.after:
        return snapshot
    if fetch.needs_snapshot:
        return Decisions(())
    decisions, size = [], 0
    for sequence in range(fetch.after + 1, fetch.after + 1 + limits.fetch_slots):
        decided = archive.decision(sequence)
        batch = backlog.batch(sequence, decided.certificate.digest) if decided else None
        if decided is None or batch is None or size >= limits.fetch_bytes:
            break
        decisions.append((decided.certificate, batch))
        size += len(encode(decisions[-1]))
    return Decisions(tuple(decisions))


@dataclass
class _Transfer:
    snapshot: CertifiedSnapshot
    offered_by: int
    next_chunk: int = 0
    failures: Counter[int] = field(default_factory=Counter)
    """Each source's, since its last good chunk."""


class CatchUp:
    """Asks one source at a time: of those ahead, the one that has taken the least time so far.

    A source that lies or stalls is charged a whole timeout, so it wastes only its share.
    """

    def __init__(
        self, epochs: Epochs, backlog: Backlog, archive: Archive, limits: Limits, outbox: Outbox
    ) -> None:
        self._epochs = epochs
        self._backlog = backlog
        self._archive = archive
        self._limits = limits
        self._outbox = outbox
        self.heights: dict[int, int] = {}
        self._spent_s: defaultdict[int, float] = defaultdict(float)
        self._asked: tuple[int, float] | None = None
        self._transfer: _Transfer | None = None
        self._executed = 0
        self._waiting_since = self._answered_at = 0.0
        self._on_a_run = False

    def poll(self, now: float, timeout_s: float, needs_snapshot: bool) -> None:
        """Call when there is nothing here to execute."""
        executed = self._backlog.executed
        ahead = [peer for peer, height in self.heights.items() if height > executed]
        if not ahead or executed != self._executed:
            self._executed, self._waiting_since = executed, now
        if self._asked is not None:
            if now - self._asked[1] < timeout_s + self._limits.transfer_s(self._limits.fetch_bytes):
                return
            self._answered(self._asked[0], now, useful=False)
            return
        # A peer is often a slot ahead for a moment. Wait to see whether that slot arrives.
        if not ahead or not (self._on_a_run or now - self._waiting_since >= self._limits.tick_s):
            self._on_a_run = False
            return

        transfer = self._transfer
        if transfer and transfer.snapshot.manifest.sequence <= executed:
            transfer = self._transfer = None
        holders = [p for p in ahead if transfer and transfer.failures[p] < _MOST_FAILURES]
        if transfer and not holders:
            if now - self._answered_at < self._limits.timeout_s:
                return  # A source that failed once is heard of again with its next status.
            # Or it would be asked first again, and offer the same snapshot that nobody has.
            self._charge(transfer.offered_by, 4 * self._limits.timeout_s)
            transfer = self._transfer = None
        source = min(holders or ahead, key=self._spent_s.__getitem__)
        self._asked = (source, now)
        if transfer:
            sequence = transfer.snapshot.manifest.sequence
            self._outbox.send(source, FetchChunk(sequence, transfer.next_chunk))
        else:
            self._outbox.send(source, Fetch(executed, needs_snapshot))

    def on_decisions(self, source: int, message: Decisions, now: float) -> None:
        executed, useful = self._backlog.executed, False
        for certificate, batch in message.decisions[: self._limits.fetch_slots]:
            notary = self._epochs.notaries.get(certificate.epoch)
            if (
                notary is None
                or not 0 < certificate.sequence - executed <= self._limits.fetch_slots
            ):
                continue
            if not is_decided(batch, certificate, notary):
                self._answered(source, now, useful=False)
                raise ProtocolError("a decision is not backed by its certificate")
            self._backlog.decide(certificate)
            self._backlog.offer(certificate.sequence, batch)
            useful = useful or certificate.sequence == executed + 1
        self._answered(source, now, useful)

    def on_offer(self, source: int, snapshot: CertifiedSnapshot, now: float) -> None:
        manifest = snapshot.manifest
        useful = (
            self.awaits(source)
            and self._transfer is None
            and manifest.sequence > self._backlog.executed
            and manifest.digest == snapshot.stable.state.snapshot_digest
            and self._epochs.trusts(snapshot.stable)
        )
        if useful:
            self._transfer = _Transfer(snapshot, source)
            self._archive.begin_snapshot(manifest.sequence)
        self._answered(source, now, useful)

    def on_chunk(self, source: int, chunk: Chunk, now: float) -> CertifiedSnapshot | None:
        """Returns the snapshot once it is whole."""
        transfer = self._transfer
        if transfer is None or transfer.snapshot.manifest.sequence <= self._backlog.executed:
            return None
        manifest = transfer.snapshot.manifest
        is_next = (chunk.sequence, chunk.index) == (manifest.sequence, transfer.next_chunk)
        if not (is_next and self.awaits(source)):
            return None
        useful = hash_bytes(chunk.data) == manifest.chunks[chunk.index]
        self._answered(source, now, useful)
        if not useful:
            return None
        self._archive.extend_snapshot(manifest.sequence, chunk.data)
        transfer.next_chunk += 1
        if transfer.next_chunk < len(manifest.chunks):
            return None
        self._transfer = None
        return transfer.snapshot

    def awaits(self, source: int) -> bool:
        return self._asked is not None and self._asked[0] == source

    def _answered(self, source: int, now: float, useful: bool) -> None:
        if self._asked is None or not self.awaits(source):
            return
        elapsed = now - self._asked[1]
        self._asked, self._on_a_run, self._answered_at = None, True, now
        self._charge(source, elapsed if useful else max(elapsed, self._limits.timeout_s))
        if not useful:
            self.heights.pop(source, None)
        if self._transfer is not None:
            self._transfer.failures[source] = 0 if useful else self._transfer.failures[source] + 1

    def _charge(self, source: int, seconds: float) -> None:
        self._spent_s[source] += seconds
        # A source that was never asked must not gather credit to stall with later.
        least = self._spent_s[source] - 2 * self._limits.timeout_s
        for peer in self._epochs.current.by_id:
            self._spent_s[peer] = max(self._spent_s[peer], least)
