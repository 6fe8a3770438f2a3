"""A node's streams: who may open them, and what arrives on them."""

import logging
import time
from collections.abc import Callable

from pbftnet.errors import ConfigError, ProtocolError
from pbftnet.keys import Key
from pbftnet.node.engine import Engine
from pbftnet.node.shares import Shares
from pbftnet.node.strangers import Strangers
from pbftnet.p2p import Host, Stream, Unsupported
from pbftnet.p2p.redial import Links
from pbftnet.protocol.limits import KIB, MIB
from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Wire, encode

log = logging.getLogger("pbftnet.node")

_CONGESTED_BYTES = 8 * MIB
_PROOF_BYTES = 256 * KIB
_OTHER_WIRE = "it speaks another version of the wire protocol. Run one release on every node."


class Streams:
    def __init__(
        self,
        id: int,
        key: Key,
        engine: Engine,
        hello: m.Hello,
        timeout_s: float,
        report: Callable[[], m.Report],
    ) -> None:
        self._id = id
        self._engine = engine
        self._driver = driver = engine.driver
        self._hello = hello
        self._report = report
        self.host = Host(
            key,
            allow=lambda peer: driver.admits(peer) or self._strangers.allow(peer),
            reserved=lambda peer: driver.id_of(peer) is not None,
            handlers={
                m.REPLICA_PROTOCOL: self._on_inbound_peer,
                m.CLIENT_PROTOCOL: self._on_client,
                m.FORMER_REPLICA_PROTOCOL: self._on_former_peer,
            },
        )
        self._strangers: Strangers = Strangers(timeout_s, self.host.disconnect_disallowed)
        self._shares = Shares(self.host.counters)
        self.end_turn = self._shares.end_turn
        self._links = Links(self.host, m.REPLICA_PROTOCOL, self._on_peer, longest_pause_s=0.1)
        self._committee = driver.status().committee
        self.peers: dict[int, Stream] = {}
        self._callers: dict[Caller, Stream] = {}
        self._mismatches: dict[int, str] = {}

    def mismatches(self) -> dict[int, str]:
        """Why this node will not work with each of these."""
        for id, error in self._links.errors.items():
            if isinstance(error, Unsupported):
                self._note_mismatch(id, _OTHER_WIRE)
        return {id: why for id, why in self._mismatches.items() if id in self._committee.by_id}

    def follow(self, committee: Committee, is_observer: bool) -> None:
        """Of two members, the one with the higher id dials. An observer dials them all."""
        self._committee = committee
        self._links.keep(each for each in committee.members if is_observer or each.id < self._id)
        self._count_company()
        self.host.disconnect_disallowed()

    async def close(self) -> None:
        await self._links.close()
        await self.host.close()

    def transmit(self, messages: list[tuple[Destination, Wire]]) -> None:
        touched: dict[Stream, None] = {}
        for to, message in messages:
            if to is None:
                data = encode(message)
                for each in self.peers.values():
                    each.queue(data)
                    touched[each] = None
            elif stream := (self.peers.get(to) if isinstance(to, int) else self._callers.get(to)):
                stream.queue(encode(message))
                touched[stream] = None
        for each in touched:
            each.flush()

    def expel(self, forger: Caller) -> None:
        self.host.counters["forged_bundles"] += 1
        if stream := self._callers.get(forger):
            stream.close()

    def _guarded(self, handle: Callable[[bytes, float], None]) -> Callable[[bytes], None]:
        """A peer's fault closes its stream. Any other error is this node's own, and stops it."""
        engine = self._engine

        def on_message(data: bytes) -> None:
            if engine.is_running:
                engine.wake()
                try:
                    handle(data, time.monotonic())
                except ProtocolError:
                    raise
                except Exception as error:
                    engine.fail(error)

        return on_message

    # Members and observers

    def _on_inbound_peer(self, stream: Stream) -> None:
        id = self._driver.id_of(stream.peer)
        if id is not None and id != self._id:
            self._on_peer(id, stream, lambda: None)
        elif self._driver.admits(stream.peer):
            stream.close()
        else:
            self._strangers.on_visit(stream)
            stream.start(self._guarded(self._from_stranger), lambda: None)

    def _from_stranger(self, data: bytes, _: float) -> None:
        if len(data) > _PROOF_BYTES:
            raise ProtocolError("a stranger sent more than a proof")
        if isinstance(message := m.decode_peer_message(data), m.StableCheckpoint):
            self._driver.from_stranger(message)

    def _on_former_peer(self, stream: Stream) -> None:
        if (id := self._driver.id_of(stream.peer)) is not None:
            self._note_mismatch(id, _OTHER_WIRE)
        stream.close()

    def _on_peer(self, id: int, stream: Stream, on_closed: Callable[[], None]) -> None:
        driver = self._driver

        def handle(data: bytes, now: float) -> None:
            if self._shares.peers.defers(stream, data):
                return
            owed_bytes, message = 0, None
            try:
                try:
                    message = m.decode_peer_message(data)
                finally:
                    # A backup must forward a client's bundle, however large.
                    is_bulk = len(data) > MIB and not isinstance(message, m.Forward)
                    if is_bulk and not driver.expects_much_from(id):
                        owed_bytes = Shares.for_unasked(now)
                if self.peers.get(id) is not stream:
                    self._on_hello(id, stream, message)
                elif not isinstance(message, m.Fetch | m.FetchChunk):
                    driver.from_peer(id, message, now)
                elif not _is_congested(stream):
                    driver.from_peer(id, message, now)
                    owed_bytes = 4 * MIB if isinstance(message, m.Fetch) else MIB
            finally:
                # Together, the faulty members then leave the node time for its work.
                self._shares.charge_peer(stream, now, 1 / (self._committee.f + 1), owed_bytes)

        def on_close() -> None:
            if self.peers.get(id) is stream:
                del self.peers[id]
                driver.on_link(id, False, time.monotonic())
                self._count_company()
                if self._engine.is_running:
                    log.info("node %d lost its connection to node %d", self._id, id)
                    self._engine.wake()
            on_closed()

        stream.start(self._guarded(handle), on_close)
        for opening in (self._hello, *driver.status().proofs):
            stream.send(encode(opening))

    def _on_hello(self, id: int, stream: Stream, hello: m.PeerMessage) -> None:
        if not isinstance(hello, m.Hello):
            raise ProtocolError("a stream did not start with a hello")
        mismatch = _mismatch(self._hello, hello)
        if mismatch is None:
            self._mismatches.pop(id, None)
            if former := self.peers.get(id):
                former.close()
            self.peers[id] = stream
            self._driver.on_link(id, True, time.monotonic())
            self._count_company()
            return
        stream.close()
        self._note_mismatch(id, mismatch)
        mistaken = [why for why in self.mismatches().values() if why != _OTHER_WIRE]
        if len(mistaken) > len(self._committee.members) // 2:
            raise ConfigError(f"node {self._id} differs from most members: {mismatch}")

    def _note_mismatch(self, id: int, why: str) -> None:
        if id not in self._mismatches:
            log.error("node %d will not work with node %d: %s", self._id, id, why)
        self._mismatches[id] = why

    def _count_company(self) -> None:
        reached = self._committee.by_id.keys() & {self._id, *self.peers}
        self._strangers.on_company(len(reached) >= self._committee.quorum)

    # Clients

    def _on_client(self, stream: Stream) -> None:
        driver, caller = self._driver, None
        if not driver.admits(stream.peer):
            stream.close()
            return

        def handle(data: bytes, now: float) -> None:
            if not self._shares.clients.defers(stream, data):
                owed_bytes = 0
                try:
                    owed_bytes = take(data)
                finally:
                    self._shares.charge_client(stream, now, owed_bytes)

        def take(data: bytes) -> int:
            nonlocal caller
            message, owed_bytes = m.decode_from_client(data), 0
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
            elif _is_congested(stream):
                # It is not reading its replies. If it is honest, it will ask again.
                owed_bytes = MIB
            else:
                started = time.monotonic()
                owed_bytes = driver.from_client(caller, message)
                if isinstance(message, m.Endorse) and len(data) > 64 * KIB:
                    owed_bytes += Shares.for_unasked(started)
            return owed_bytes

        def on_close() -> None:
            if caller is not None and self._callers.get(caller) is stream:
                del self._callers[caller]
                driver.on_close(caller)

        stream.start(self._guarded(handle), on_close)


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
