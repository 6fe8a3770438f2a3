"""The replicated state as one stream of length-prefixed pieces, cut into hashed chunks."""

from collections.abc import Iterator
from typing import Any

import msgspec

from pbftnet.errors import PbftnetError, StorageError
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.executor import Executor, SystemState
from pbftnet.protocol.execution.sessions import ClientRecord
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.encoding import Wire, encode, hash_bytes
from pbftnet.protocol.wire.messages import Manifest
from pbftnet.protocol.wire.records import Archive
from pbftnet.protocol.wire.values import decode_value, new_encoder

_LENGTH_BYTES = 8


class _Header(Wire):
    system: SystemState
    clients: dict[bytes, ClientRecord]
    yielded: bool


def application_pieces(app: Application) -> tuple[bool, Iterator[bytes]]:
    """Whether the application yields its state, and that state's encoded values."""

    def failed(error: Exception) -> PbftnetError:
        return PbftnetError(f"{type(app).__name__}.snapshot failed: {error!r}")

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
    return yielded, encoded(state if yielded else [state])


def restore_application(app: Application, yielded: bool, pieces: Iterator[bytes]) -> None:
    values = map(decode_value, pieces)
    try:
        app.restore(values if yielded else next(values))
    except StorageError:
        raise
    except Exception as error:
        raise PbftnetError(f"{type(app).__name__}.restore failed: {error!r}") from error


class SnapshotWriter:
    """Execution must not go on until `step` has returned the manifest."""

    def __init__(self, executor: Executor, archive: Archive, limits: Limits) -> None:
        self.sequence = executor.system.sequence
        self._archive = archive
        self._chunks = _cut(self._pieces(executor), limits.chunk_bytes)
        self._digests: list[bytes] = []
        self._size = 0
        archive.begin_snapshot(self.sequence)

    def step(self) -> Manifest | None:
        chunk = next(self._chunks, None)
        if chunk is None:
            return Manifest(self.sequence, self._size, tuple(self._digests))
        self._archive.extend_snapshot(self.sequence, chunk)
        self._digests.append(hash_bytes(chunk))
        self._size += len(chunk)
        return None

    @staticmethod
    def _pieces(executor: Executor) -> Iterator[bytes]:
        yielded, pieces = application_pieces(executor.app)
        yield encode(_Header(executor.system, executor.sessions.clients, yielded))
        yield from pieces


def restore(executor: Executor, archive: Archive, manifest: Manifest, limits: Limits) -> None:
    pieces = _join(_read(archive, manifest, limits.chunk_bytes))
    header = msgspec.msgpack.decode(next(pieces), type=_Header)
    restore_application(executor.app, header.yielded, pieces)
    executor.system, executor.sessions.clients = header.system, header.clients


def _read(archive: Archive, manifest: Manifest, chunk_bytes: int) -> Iterator[bytes]:
    for index, digest in enumerate(manifest.chunks):
        chunk = archive.read_snapshot(manifest.sequence, index * chunk_bytes, chunk_bytes)
        if hash_bytes(chunk) != digest:
            raise StorageError(
                f"snapshot {manifest.sequence} is damaged or missing at byte {index * chunk_bytes}."
                " Replace this node with `pbftnet member replace`."
            )
        yield chunk


def _cut(pieces: Iterator[bytes], chunk_bytes: int) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in pieces:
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


def _join(chunks: Iterator[bytes]) -> Iterator[bytes]:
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
