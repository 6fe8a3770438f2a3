"""Reading a node's data folder without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbftnet.errors import StorageError
from pbftnet.history.past import Outline, Past, Step, Undecided, latest_votes
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch
from pbftnet.protocol.wire.messages import Manifest, StableCheckpoint
from pbftnet.protocol.wire.records import (
    Accepted,
    Doubt,
    LogRecord,
    Origin,
    Prepared,
    SavedState,
    StateDigest,
)
from pbftnet.storage.folder import read_data_folder
from pbftnet.storage.store import Store


@contextmanager
def open_folder(path: Path, *, must_be_stopped: bool) -> Iterator[Past]:
    with read_data_folder(path, must_be_stopped=must_be_stopped) as (disk, mark):
        limits = Limits()
        store = Store(disk, bytes.fromhex(mark.secret), limits)
        records = store.recover()
        outline = _outline(path, store, records)
        digests = {each.sequence: each.digest for each in records if isinstance(each, StateDigest)}

        def step(sequence: int) -> Step:
            decided = store.decision(sequence)
            batch = _batch(store, sequence, decided.certificate.digest) if decided else None
            if decided is None or batch is None:
                raise StorageError(f"{path} has lost batch {sequence}")
            return Step(decided, batch, digests.get(sequence, b""))

        def read_chunk(manifest: Manifest, index: int) -> bytes:
            size = limits.chunk_bytes
            return store.read_snapshot(manifest.sequence, index * size, size)

        first = last = outline.latest_state.sequence if outline.latest_state else 0
        while store.has_decision(last + 1):
            last += 1
        while store.has_decision(first):
            first -= 1
        votes = latest_votes(_votes(store, records, after=last))
        sequences = range(first + 1, last + 1)
        yield Past(str(path), outline, sequences, step, read_chunk, votes, store.earlier_snapshot)


def _outline(path: Path, store: Store, records: list[LogRecord]) -> Outline:
    origins = {each.committee.epoch: each for each in records if isinstance(each, Origin)}
    first = next(iter(origins.values()), None)
    if first is None or (first.committee.epoch > 0 and store.snapshot is None):
        raise StorageError(f"{path} holds no history: its node has not run, or has no state yet")
    floor = store.snapshot.manifest.sequence if store.snapshot else 0
    saved, doubt = None, Doubt(is_open=False)
    for record in records:
        if isinstance(record, SavedState) and not (
            record.manifest and not record.manifest.sequence
        ):
            saved = record.manifest
        elif isinstance(record, Doubt):
            doubt = record
    stable = {each.sequence: each for each in records if isinstance(each, StableCheckpoint)}
    doubted_after = doubt.void_after if doubt.is_open else None
    if saved and doubted_after is not None and saved.sequence > doubted_after:
        saved = None
    return Outline(
        tuple(origins.values()),
        tuple(stable[sequence] for sequence in sorted(stable)),
        store.snapshot,
        None if floor and not store.has_decision(1) else store.initial_state,
        saved if saved and saved.sequence > floor else None,
        doubted_after,
    )


def _votes(store: Store, records: list[LogRecord], after: int) -> Iterator[Undecided]:
    for record in records:
        if isinstance(record, Accepted | Prepared):
            vote = record if isinstance(record, Accepted) else record.certificate
            if vote.sequence > after and (batch := _batch(store, vote.sequence, vote.digest)):
                yield Undecided(vote.epoch, vote.sequence, vote.view, vote is not record, batch)


def _batch(store: Store, sequence: int, digest: bytes) -> Batch | None:
    return NULL_BATCH if digest == NULL_BATCH.digest else store.batch(sequence, digest)
