"""A node's streams: who may open them, what arrives on them, and a fair share for each client."""

import asyncio
import logging
import time
from collections.abc import Callable

from pbftnet.errors import ConfigError, ProtocolError
from pbftnet.keys import Key
from pbftnet.node.engine import Engine
from pbftnet.p2p import Host, Stream
from pbftnet.p2p.redial import Links
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Wire, encode

log = logging.getLogger("pbftnet.node")

_CLIENT_SHARE_S = 0.004
"""How much of one turn of the loop a client key may take before its streams are paused."""
_USELESS_MESSAGE_S = 0.0002
_QUERY_S = 1e-6
_CONGESTED_BYTES = 8 * MIB


class Gateway:
    def __init__(
        self, key: Key, engine: Engine, hello: m.Hello, report: Callable[[], m.Report]
    ) -> None:
        self._engine = engine
        self._driver = engine.driver
        self._hello = hello
        self._report = report
        self._loop = asyncio.get_running_loop()
        handlers = {m.REPLICA_PROTOCOL: self._on_inbound_peer, m.CLIENT_PROTOCOL: self._on_client}
        self.host = Host(
            key,
            allow=self._driver.admits,
            reserved=lambda peer: peer in self._driver.epochs.current.by_key,
            handlers=handlers,
        )
        self._links = Links(self.host, m.REPLICA_PROTOCOL, self._on_peer, longest_pause_s=0.1)
        self.peers: dict[int, Stream] = {}
        self._callers: dict[Caller, Stream] = {}
        self._spent_s: dict[bytes, float] = {}
        self.mismatches: dict[int, str] = {}

    @property
    def unreachable(self) -> dict[int, str]:
        return {id: str(error) for id, error in self._links.errors.items()}

    def follow(self, committee: Committee) -> None:
        """Of two members, the one with the higher id dials."""
        self._links.keep(member for member in committee.members if member.id < self._driver.id)
        self.host.disconnect_disallowed()

    async def close(self) -> None:
        await self._links.close()
        await self.host.close()

    def transmit(self, messages: list[tuple[Destination, Wire]]) -> None:
        touched: dict[Stream, None] = {}
        for to, message in messages:
            if to is None:
                streams = list(self.peers.values())
            else:
                stream = self.peers.get(to) if isinstance(to, int) else self._callers.get(to)
                if stream is None:
                    continue
                streams = [stream]
            data = encode(message)
            for stream in streams:
                stream.queue(data)
                touched[stream] = None
        for stream in touched:
            stream.flush()

    def end_turn(self) -> None:
        self._spent_s.clear()
        forgers = self._driver.mempool.forgers
        while forgers:
            self._driver.outbox.counters["forged_bundles"] += 1
            if stream := self._callers.get(forgers.pop()):
                stream.close()

    def _guarded(self, handle: Callable[[bytes], None]) -> Callable[[bytes], None]:
        """A peer's fault closes its stream. Any other error is this node's own, and stops it."""
        engine = self._engine

        def on_message(data: bytes) -> None:
            if engine.is_running:
                engine.wake()
                try:
                    handle(data)
                except ProtocolError:
                    raise
                except Exception as error:
                    engine.fail(error)

        return on_message

    # Members

    def _on_inbound_peer(self, stream: Stream) -> None:
        member = self._driver.epochs.current.by_key.get(stream.peer)
        if member is None or member.id == self._driver.id:
            stream.close()
        else:
            self._on_peer(member.id, stream, lambda: None)

    def _on_peer(self, id: int, stream: Stream, on_closed: Callable[[], None]) -> None:
        driver = self._driver

        def handle(data: bytes) -> None:
            message = m.decode_peer_message(data)
            if self.peers.get(id) is not stream:
                self._on_hello(id, stream, message)
            elif not (isinstance(message, m.Fetch | m.FetchChunk) and _is_congested(stream)):
                driver.from_peer(id, message, time.monotonic())

        def on_close() -> None:
            if self.peers.get(id) is stream:
                del self.peers[id]
                driver.on_link(id, False, time.monotonic())
                if self._engine.is_running:
                    log.info("node %d lost its connection to node %d", driver.id, id)
                    self._engine.wake()
            on_closed()

        stream.start(self._guarded(handle), on_close)
        stream.send(encode(self._hello))

    def _on_hello(self, id: int, stream: Stream, hello: m.PeerMessage) -> None:
        if not isinstance(hello, m.Hello):
            raise ProtocolError("a stream did not start with a hello")
        mismatch = _mismatch(self._hello, hello)
        if mismatch is None:
            self.mismatches.pop(id, None)
            if former := self.peers.get(id):
                former.close()
            self.peers[id] = stream
            self._driver.on_link(id, True, time.monotonic())
            return
        stream.close()
        if id not in self.mismatches:
            log.error("node %d will not work with node %d: %s", self._driver.id, id, mismatch)
        self.mismatches[id] = mismatch
        if len(self.mismatches) > len(self._driver.epochs.current.members) // 2:
            raise ConfigError(f"node {self._driver.id} differs from most members: {mismatch}")

    # Clients

    def _on_client(self, stream: Stream) -> None:
        driver, caller = self._driver, None

        def handle(data: bytes) -> None:
            nonlocal caller
            started, message, surcharge = time.monotonic(), m.decode_from_client(data), 0.0
            if isinstance(message, m.Open):
                caller = caller or (stream.peer, message.session)
                if (message.committee, message.session) != (self._hello.committee, caller[1]):
                    raise ProtocolError("an opening names another committee or session")
                if (former := self._callers.get(caller, stream)) is not stream:
                    former.close()
                self._callers[caller] = stream
                driver.on_open(caller, message)
            elif caller is None:
                raise ProtocolError("a stream must start with an opening")
            elif isinstance(message, m.AskReport):
                stream.send(encode(self._report()))
            elif isinstance(message, m.Query):
                is_taken = not _is_congested(stream) and driver.from_client(caller, message)
                surcharge = message.count * _QUERY_S if is_taken else _USELESS_MESSAGE_S
            elif not driver.from_client(caller, message):
                surcharge = _USELESS_MESSAGE_S
            self._charge(stream, time.monotonic() - started + surcharge)

        def on_close() -> None:
            if caller is not None and self._callers.get(caller) is stream:
                del self._callers[caller]
                driver.on_close(caller)

        stream.start(self._guarded(handle), on_close)

    def _charge(self, stream: Stream, seconds: float) -> None:
        spent = self._spent_s[stream.peer] = self._spent_s.get(stream.peer, 0.0) + seconds
        if spent > _CLIENT_SHARE_S:
            self._driver.outbox.counters["client_pauses"] += 1
            stream.pause_reading()
            self._loop.call_later(spent, stream.resume_reading)


def _is_congested(stream: Stream) -> bool:
    return stream.buffered > _CONGESTED_BYTES


def _mismatch(own: m.Hello, other: m.Hello) -> str | None:
    if own.committee != other.committee or (
        own.origin_epoch == other.origin_epoch and own.origin_digest != other.origin_digest
    ):
        return "they first started from different committee files. Give every node the same one."
    if own.application != other.application:
        return (
            f"it runs {own.application!r} and the other {other.application!r}. "
            "Start every node with the same --app."
        )
    return None
