"""Taking a fresh certified snapshot from a running committee. No one member is trusted."""

import asyncio
import secrets
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from pbftnet.client.client import Client
from pbftnet.config.address_book import origin_of
from pbftnet.errors import PbftnetError
from pbftnet.history.backup_file import Kind, backup_writer
from pbftnet.history.past import Outline, is_certified, proven_epochs
from pbftnet.keys import Key
from pbftnet.p2p import DialError, Host, Stream
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.encoding import Wire, encode, hash_bytes

_PATIENCE_S = 10.0
_POLL_S = 0.1
_POLLS = 30


class _Source:
    """One member's stream, on which one question is open at a time."""

    def __init__(self, stream: Stream, opening: m.Open) -> None:
        self.proofs: dict[int, m.StableCheckpoint] = {}
        self._stream = stream
        self._answer: asyncio.Future[Wire | None] = asyncio.Future()
        self._is_closed = False
        stream.start(self._on_message, self._on_close)
        stream.send(encode(opening))

    async def ask(self, question: Wire) -> Wire | None:
        self._answer = asyncio.Future()
        with suppress(TimeoutError):
            if not self._is_closed and self._stream.send(encode(question)):
                return await asyncio.wait_for(self._answer, _PATIENCE_S)
        self._stream.close()
        return None

    def _on_message(self, data: bytes) -> None:
        message = m.decode_to_client(data)
        if isinstance(message, m.StableCheckpoint) and len(self.proofs) < 2**16:
            self.proofs[message.certificate.epoch] = message
        elif isinstance(message, m.CertifiedSnapshot | m.Chunk | m.Decisions):
            self._settle(message)

    def _on_close(self) -> None:
        self._is_closed = True
        self._settle(None)

    def _settle(self, answer: Wire | None) -> None:
        if not self._answer.done():
            self._answer.set_result(answer)


async def fetch_backup(path: Path, client: Client, key: Key, timeout: float) -> None:
    """It holds every request that was acknowledged before the call. `key` is a member's."""
    reports = filter(None, (await client.status()).values())
    names = Counter(report.application for report in reports)
    wanted = await client.ask_for_snapshot(timeout)
    name = next((name for name, _ in names.most_common(1)), "")
    outline = Outline(
        (origin_of(client.config),), (), None, app=client.config.app, application=name
    )
    async with _sources(client, key) as sources:
        while (offer := await _await_offer(sources, outline, wanted)) is None:
            # Members take a large snapshot only so often.
            await client.ask_for_snapshot(timeout)
        assert offer.certified is not None
        with backup_writer(path, offer) as write:
            await _fetch_chunks(sources, offer.certified.manifest, write)


@asynccontextmanager
async def _sources(client: Client, key: Key) -> AsyncIterator[deque[_Source]]:
    host, listed, sources = Host(key), client.config.committee, deque[_Source]()
    reachable = (each for each in client.committee.members if each.id not in client.unreachable)
    try:
        for member in reachable:
            with suppress(DialError):
                stream = await host.dial(member.address, member.public_key, m.CLIENT_PROTOCOL)
                session, tag_key = secrets.token_bytes(16), secrets.token_bytes(32)
                sources.append(_Source(stream, m.Open(listed.id, listed.epoch, session, tag_key)))
        yield sources
    finally:
        await host.close()


async def _await_offer(sources: deque[_Source], outline: Outline, wanted: int) -> Outline | None:
    for _ in range(_POLLS):
        answers = 0
        for source in sources:
            offer = await source.ask(m.Fetch(wanted - 1, needs_snapshot=True))
            answers += offer is not None
            if isinstance(offer, m.CertifiedSnapshot) and offer.manifest.sequence >= wanted:
                proofs = tuple(source.proofs[epoch] for epoch in sorted(source.proofs))
                offered = replace(outline, checkpoints=proofs, certified=offer)
                if is_certified(offer, proven_epochs(offered)):
                    return offered
        if not answers:
            raise _no_source()
        await asyncio.sleep(_POLL_S)
    return None


async def _fetch_chunks(
    sources: deque[_Source], manifest: m.Manifest, write: Callable[[Kind, bytes], None]
) -> None:
    for index, digest in enumerate(manifest.chunks):
        for _ in range(2 * len(sources)):
            chunk = await sources[0].ask(m.FetchChunk(manifest.sequence, index))
            if isinstance(chunk, m.Chunk) and hash_bytes(chunk.data) == digest:
                write(Kind.CHUNK, chunk.data)
                break
            sources.rotate()
        else:
            raise _no_source()


def _no_source() -> PbftnetError:
    return PbftnetError("no member sent the snapshot. See `pbftnet status`, and try again.")
