"""Inbound connections: who gets in, and how many."""

from collections.abc import Callable

from pbftnet.p2p.connection import Connection
from pbftnet.p2p.services import Handlers, Services
from pbftnet.p2p.yamux import Channel

MAX_HANDSHAKES = 512
MAX_CONNECTIONS_PER_KEY = 1024


class Listener:
    def __init__(
        self, services: Services, allow: Callable[[bytes], bool], handlers: Handlers
    ) -> None:
        self._services = services
        self._allow = allow
        self._handlers = handlers
        # Each list has its oldest connection first.
        self._strangers_by_host: dict[str, list[Connection]] = {}
        self._admitted_by_key: dict[bytes, list[Connection]] = {}

    def connected(self, connection: Connection) -> None:
        self._services.register(connection)
        strangers = self._strangers_by_host
        strangers.setdefault(connection.address.host, []).append(connection)
        if sum(map(len, strangers.values())) > MAX_HANDSHAKES:
            # A flood pushes out its own connections, and not a distant member's slow handshake.
            oldest = max(strangers.values(), key=len)[0]
            _discard(strangers, oldest.address.host, oldest)
            oldest.fail("evicted", "too many handshakes are under way")

    def admit(self, connection: Connection, peer: bytes) -> bool:
        _discard(self._strangers_by_host, connection.address.host, connection)
        if not self._allow(peer):
            connection.fail("refused", f"the key {peer.hex()} is not allowed")
            return False
        admitted = self._admitted_by_key.setdefault(peer, [])
        if len(admitted) >= MAX_CONNECTIONS_PER_KEY:
            connection.fail("overloaded", f"the key {peer.hex()} has too many connections")
            return False
        admitted.append(connection)
        return True

    def upgraded(self, connection: Connection) -> None:
        self._services.counters["accepted"] += 1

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
