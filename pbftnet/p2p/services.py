"""What a host offers on a channel: negotiation, identify, ping and message streams."""

from collections import Counter
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

from pbftnet.errors import ProtocolError
from pbftnet.p2p import multistream
from pbftnet.p2p.connection import Connection, Owner
from pbftnet.p2p.framing import Steps, length_prefix
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.stream import Allowance, Stream
from pbftnet.p2p.yamux import Channel

IDENTIFY = "/ipfs/id/1.0.0"
PING = "/ipfs/ping/1.0.0"
MAX_UNREAD_ECHO_BYTES = 4096

Handlers = Mapping[str, Callable[[Stream], None]]


class Services:
    """The part of a host that its inbound and outbound connections share."""

    def __init__(self, identity: Identity) -> None:
        self.counters: Counter[str] = Counter()
        self.addresses: list[str] = []
        self.connections: set[Connection] = set()
        self.closed = False
        self._identity = identity
        self._allowances: WeakValueDictionary[bytes, Allowance] = WeakValueDictionary()

    def new_connection(self, owner: Owner, *, initiator: bool) -> Connection:
        return Connection(owner, self._identity, self.counters, initiator=initiator)

    def register(self, connection: Connection) -> None:
        self.connections.add(connection)
        if self.closed:
            connection.abort()

    def new_stream(self, connection: Connection, channel: Channel) -> Stream:
        allowance = self._allowances.setdefault(connection.peer, Allowance())
        return Stream(channel, connection.peer, allowance, self.counters)

    def serve(self, connection: Connection, channel: Channel, handlers: Handlers) -> None:
        """Take a channel that the peer opened."""
        protocols = [IDENTIFY, PING, *handlers]

        def run(protocol: str) -> None:
            if protocol == IDENTIFY:
                answer = self._identity.describe(self.addresses, protocols, str(connection.address))
                channel.write(answer, length_prefix(len(answer)))
                channel.close()
            elif protocol == PING:
                channel.on_data = lambda data: self._echo(channel, data)
            else:
                handlers[protocol](self.new_stream(connection, channel))

        inbox = bytearray()
        self.negotiate(channel, inbox, multistream.choose(inbox, channel.write, protocols), run)

    def negotiate[T](
        self, channel: Channel, inbox: bytearray, steps: Steps[T], then: Callable[[T], None]
    ) -> None:
        """Run `steps` on the channel's first bytes. `then` sets the reader of the rest."""

        def advance(data: bytes) -> None:
            inbox.extend(data)
            waiting = len(inbox)
            try:
                next(steps)
            except ProtocolError:
                self.counters["malformed"] += 1
                channel.reset()
                return
            except StopIteration as finished:
                channel.consumed(waiting - len(inbox))
                outcome = finished.value
            else:
                channel.consumed(waiting - len(inbox))
                return
            then(outcome)
            if inbox:
                channel.on_data(bytes(inbox))

        channel.on_data = advance
        advance(b"")

    def _echo(self, channel: Channel, data: bytes) -> None:
        channel.consumed(len(data))
        channel.write(data)
        if channel.buffered > MAX_UNREAD_ECHO_BYTES:
            self.counters["overloaded"] += 1
            channel.reset()
