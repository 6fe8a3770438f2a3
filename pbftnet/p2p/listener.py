"""Inbound connections: who gets in, and how many."""

import logging
import time
from collections.abc import Callable

from pbftnet.p2p.connection import Connection, Overload
from pbftnet.p2p.services import Handlers, Services
from pbftnet.p2p.sockets import Ceilings
from pbftnet.p2p.yamux import Channel

log = logging.getLogger(__name__)

MAX_HANDSHAKES = 512
MAX_CONNECTIONS_PER_KEY = 1024
FEW_CONNECTIONS = 8
SLOW_HANDSHAKE_S = 1.0
_QUIET_S = 60.0


class Listener:
    def __init__(
        self,
        services: Services,
        allow: Callable[[bytes], bool],
        reserved: Callable[[bytes], bool],
        handlers: Handlers,
    ) -> None:
        self._services = services
        self._allow = allow
        self._reserved = reserved
        self._handlers = handlers
        self._quiet_until = 0.0
        # Each list has its oldest connection first.
        self._strangers_by_host: dict[str, list[Connection]] = {}
        self._admitted_by_key: dict[bytes, list[Connection]] = {}

    def connected(self, connection: Connection) -> None:
        self._services.register(connection)
        strangers = self._strangers_by_host
        strangers.setdefault(connection.address.host, []).append(connection)
        if sum(map(len, strangers.values())) > MAX_HANDSHAKES:
            self._evict(older_than_s=0)

    def make_room(self) -> None:
        """A caller found no descriptor. In an honest crowd, each handshake must get its time."""
        self._services.counters["overloaded"] += 1
        while self._strangers_by_host and self._evict(older_than_s=SLOW_HANDSHAKE_S):
            pass

    def _evict(self, older_than_s: float) -> bool:
        # A flood pushes out its own connections, and not a distant member's slow handshake.
        oldest = max(self._strangers_by_host.values(), key=len)[0]
        if time.monotonic() - oldest.made_at < older_than_s:
            return False
        _discard(self._strangers_by_host, oldest.address.host, oldest)
        oldest.evict()
        return True

    def admit(self, connection: Connection, peer: bytes) -> bool:
        is_allowed = self._allow(peer)
        if is_allowed and (overload := self._overload(connection, peer)):
            # It stays among the strangers, who may be evicted, until it has heard why.
            connection.overload = overload
            self._warn(overload)
            return True
        _discard(self._strangers_by_host, connection.address.host, connection)
        if is_allowed:
            self._admitted_by_key.setdefault(peer, []).append(connection)
        else:
            connection.fail("refused", f"the key {peer.hex()} is not allowed")
        return is_allowed

    def _overload(self, connection: Connection, peer: bytes) -> Overload | None:
        held, ceilings = len(self._admitted_by_key.get(peer, ())), Ceilings.of_this_process()
        if held >= MAX_CONNECTIONS_PER_KEY:
            return Overload.KEY
        if held >= FEW_CONNECTIONS:
            ceiling = ceilings.key_with_many
        else:
            ceiling = ceilings.handshake if self._reserved(peer) else ceilings.key_with_few
        return Overload.DESCRIPTORS if connection.descriptor >= ceiling else None

    def _warn(self, overload: Overload) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_S
            log.warning("this node is turning clients away: %s", overload.reason)

    def upgraded(self, connection: Connection) -> None:
        self._services.counters["overloaded" if connection.overload else "accepted"] += 1

    def channel_opened(self, connection: Connection, channel: Channel) -> None:
        self._services.serve(connection, channel, self._handlers)

    def lost(self, connection: Connection) -> None:
        if connection in self._services.connections:
            self._services.connections.remove(connection)
            _discard(self._strangers_by_host, connection.address.host, connection)
            _discard(self._admitted_by_key, connection.peer, connection)

    def disconnect_disallowed(self) -> None:
        for peer, connections in self._admitted_by_key.items():
            if not self._allow(peer):
                for connection in connections:
                    connection.close()


def _discard[Group](
    groups: dict[Group, list[Connection]], group: Group, connection: Connection
) -> None:
    if connection in groups.get(group, ()):
        groups[group].remove(connection)
        if not groups[group]:
            del groups[group]
