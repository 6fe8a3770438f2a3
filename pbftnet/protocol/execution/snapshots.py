"""The replicated state as one stream of length-prefixed pieces, cut into hashed chunks."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from blake3 import blake3

from pbftnet.errors import PbftnetError, StorageError
from pbftnet.protocol.execution.application import Application, Frozen
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.state import Header, decode_header, encode_header
from pbftnet.protocol.wire.encoding import hash_bytes
from pbftnet.protocol.wire.messages import Manifest
from pbftnet.protocol.wire.records import Archive
from pbftnet.protocol.wire.values import decode_value, new_encoder

_LENGTH_BYTES = 8


class Unsavable(PbftnetError):
    """The application's `snapshot` raised, or gave something that is not a value."""


class Pieces(NamedTuple):
    yielded: bool
    encoded: Iterator[bytes]
    is_frozen: bool


def application_pieces(app: Application) -> Pieces:
    def failed(error: Exception) -> Unsavable:
        return Unsavable(f"{type(app).__name__}.snapshot failed: {error!r}")

    def encoded(values: Any) -> Iterator[bytes]:
        try:
            yield from map(new_encoder(), values)
        except Exception as error:
            raise failed(error) from error

    try:
        state = app.snapshot()
    except Exception as error:
        raise failed(error) from error
    yielded = isinstance(state, Iterator)
    return Pieces(yielded, encoded(state if yielded else [state]), isinstance(state, Frozen))


def restore_application(app: Application, yielded: bool, pieces: Iterator[bytes]) -> None:
    values = map(decode_value, pieces)
    try:
        app.restore(values if yielded else next(values))
    except StorageError:
        raise
    except Exception as error:
        raise PbftnetError(f"{type(app).__name__}.restore failed: {error!r}") from error


class Tally:
    """An application's encoded pieces, whose digest and size are known once all have been read."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._hasher = blake3()
        self.size = 0

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            self._hasher.update(piece)
            self.size += len(piece)
            yield piece

    @property
    def digest(self) -> bytes:
        return self._hasher.digest()


class StateReader(Tally):
    """The pieces of an application's present state."""

    def __init__(self, app: Application) -> None:
        self.yielded, pieces, self.is_frozen = application_pieces(app)
        super().__init__(pieces)


def state_chunks(executor: Executor, state: StateReader, chunk_bytes: int) -> Iterator[bytes]:
    header = Header(executor.system, executor.sessions.clients, state.yielded)
    return cut(encode_header(header), state, chunk_bytes)


class SnapshotWriter:
    """Unless the state is frozen, execution must not go on until `step` has given the manifest."""

    def __init__(self, executor: Executor, archive: Archive, chunk_bytes: int) -> None:
        self.sequence, self.index = executor.system.sequence, executor.system.index
        self.history = executor.system.history
        self.state = StateReader(executor.app)
        self.digests: list[bytes] = []
        self._archive = archive
        self._chunks = state_chunks(executor, self.state, chunk_bytes)
        self._size = 0
        archive.begin_snapshot(self.sequence)

    def step(self) -> Manifest | None:
        chunk = next(self._chunks, None)
        if chunk is None:
            return Manifest(self.sequence, self._size, tuple(self.digests))
        self._archive.extend_snapshot(self.sequence, chunk)
        self.digests.append(hash_bytes(chunk))
        self._size += len(chunk)
        return None


def read_state(chunks: Iterable[bytes]) -> tuple[Header, Iterator[bytes]]:
    """A snapshot's header, and the application's encoded pieces."""
    pieces = _join(chunks)
    return decode_header(next(pieces)), pieces


def restore(executor: Executor, chunks: Iterable[bytes]) -> Tally | None:
    """The application is given no state of a version that its code lacks; then this gives None."""
    header, pieces = read_state(chunks)
    executor.is_restored = False
    executor.system, executor.sessions.clients = header.system, header.clients
    if header.system.version and header.system.version not in executor.versions:
        return None
    tally = Tally(pieces)
    restore_application(executor.app, header.yielded, iter(tally))
    deque(tally, maxlen=0)
    executor.is_restored = True
    executor.plan_tick()
    return tally


def stored_chunks(archive: Archive, manifest: Manifest, chunk_bytes: int) -> Iterator[bytes]:
    for index, digest in enumerate(manifest.chunks):
        chunk = archive.read_snapshot(manifest.sequence, index * chunk_bytes, chunk_bytes)
        if hash_bytes(chunk) != digest:
            raise StorageError(
                f"snapshot {manifest.sequence} is damaged or missing at byte {index * chunk_bytes}."
                " Replace this node with `pbftnet member replace`."
            )
        yield chunk


def cut(header: bytes, pieces: Iterable[bytes], chunk_bytes: int) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in chain([header], pieces):
        buffer += len(piece).to_bytes(_LENGTH_BYTES)
        rest = memoryview(piece)
        while len(buffer) + len(rest) >= chunk_bytes:
            taken = max(0, chunk_bytes - len(buffer))
            buffer += rest[:taken]
            rest = rest[taken:]
            yield bytes(memoryview(buffer)[:chunk_bytes])
            del buffer[:chunk_bytes]
        buffer += rest
    if buffer:
        yield bytes(buffer)


def _join(chunks: Iterable[bytes]) -> Iterator[bytes]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
            if len(buffer) < end:
                break
            piece = bytes(memoryview(buffer)[_LENGTH_BYTES:end])
            del buffer[:end]
            yield piece
