"""A libp2p host: one key, the addresses that it listens on, and its connections."""

import asyncio
from collections.abc import Callable
from functools import partial
from types import MappingProxyType

from pbftnet.keys import Key
from pbftnet.p2p.addresses import parse_address
from pbftnet.p2p.dialer import dial
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.listener import Listener
from pbftnet.p2p.services import Handlers, Services
from pbftnet.p2p.sockets import Acceptor, bind
from pbftnet.p2p.stream import Stream


def nobody(public_key: bytes) -> bool:
    return False


class Host:
    """`allow` gets each inbound peer's public key; a key that it refuses is sent nothing more.

    `handlers` maps protocol names to functions that are given each inbound stream.
    `reserved` picks the keys that still get in once all others are turned away for want of room.
    """

    def __init__(
        self,
        key: Key,
        *,
        allow: Callable[[bytes], bool] = nobody,
        reserved: Callable[[bytes], bool] = nobody,
        handlers: Handlers = MappingProxyType({}),
    ) -> None:
        self._services = Services(Identity(key))
        self._listener = Listener(self._services, allow, reserved, handlers)
        self._acceptors: list[Acceptor] = []
        self.counters = self._services.counters
        """accepted, refused, malformed, handshake_timeouts, evicted, overloaded and dropped."""

    async def listen(self, multiaddr: str) -> str:
        """Returns the address with the port that was bound. Raises OSError if it is in use."""
        address, services = parse_address(multiaddr), self._services
        new_connection = partial(services.new_connection, self._listener, initiator=False)
        for server in await bind(address):
            self._acceptors.append(Acceptor(server, new_connection, self._listener.make_room))
            services.addresses.append(str(self._acceptors[-1].address))
        return str(address._replace(port=self._acceptors[-1].address.port))

    async def dial(self, multiaddr: str, public_key: bytes, protocol: str) -> Stream:
        """Open a stream on a connection of its own. Raises a DialError, within 20 s."""
        return await dial(self._services, parse_address(multiaddr), public_key, protocol)

    def disconnect_disallowed(self) -> None:
        """Ask `allow` again about every inbound connection, and close those that it refuses."""
        self._listener.disconnect_disallowed()

    async def close(self) -> None:
        """Stop listening and close every connection, giving what was sent a second to leave."""
        self._services.closed = True
        while self._acceptors:
            await self._acceptors.pop().close()
        connections = list(self._services.connections)
        for connection in connections:
            connection.close()
        for connection in connections:
            await connection.closed.wait()
        await asyncio.sleep(0)  # The streams' `on_close` callbacks are next in the loop's queue.
