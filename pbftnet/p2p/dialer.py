"""Outbound connections, each for one stream, and the ways in which dialling fails."""

import asyncio
import os
import time
from asyncio.staggered import staggered_race
from functools import partial

from pbftnet.errors import PbftnetError
from pbftnet.p2p import multistream
from pbftnet.p2p.addresses import Address
from pbftnet.p2p.connection import HANDSHAKE_TIMEOUT_S, Connection
from pbftnet.p2p.services import Services
from pbftnet.p2p.stream import Stream
from pbftnet.p2p.yamux import Channel

CONNECT_TIMEOUT_S = 5.0
HEAD_START_S = 0.25
"""What each of a name's IP addresses gets before the next is tried beside it, as in RFC 8305."""


class DialError(PbftnetError):
    """No stream could be opened."""


class Unreachable(DialError):
    """Nothing answered in time, or what answered is not a libp2p host."""


class WrongPeer(DialError):
    """Another key answered at that address."""


class NotAllowed(DialError):
    """The peer hung up as soon as it had seen our key."""


class Overloaded(DialError):
    """The peer allows our key, but has no room for another connection now."""


class Unsupported(DialError):
    """The peer does not speak the protocol."""


async def dial(services: Services, address: Address, peer: bytes, protocol: str) -> Stream:
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            places = await address.resolve()
    except OSError as error:
        raise Unreachable(
            f"cannot look up {address.host}: {error.strerror or 'no answer'}"
        ) from None
    attempts = [partial(Dial(services, address, peer, protocol).run, each) for each in places]
    if len(attempts) == 1:
        return await attempts[0]()
    stream, _, errors = await staggered_race(attempts, HEAD_START_S)
    if isinstance(stream, Stream):
        return stream
    # A place that answered says more than one that did not.
    raise min(filter(None, errors), key=lambda error: isinstance(error, Unreachable))


class Dial:
    """One attempt to open a stream, at one IP address."""

    def __init__(self, services: Services, address: Address, peer: bytes, protocol: str) -> None:
        self._services = services
        self._address = address
        self._peer = peer
        self._protocol = protocol
        self._connection: Connection | None = None
        self._outcome: asyncio.Future[Stream | DialError] = asyncio.Future()

    async def run(self, place: Address) -> Stream:
        try:
            outcome = await self._attempt(place)
            if isinstance(outcome, DialError):
                raise outcome
        except BaseException:
            if self._connection:
                self._connection.abort()
            raise
        return outcome

    async def _attempt(self, place: Address) -> Stream | DialError:
        address = self._address
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await asyncio.get_running_loop().create_connection(
                    lambda: self._services.new_connection(self, initiator=True),
                    place.host,
                    place.port,
                    family=place.family,
                )
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                return await self._outcome
        except TimeoutError:
            return Unreachable(f"{address} did not answer in time")
        except OSError as error:
            # asyncio's own text omits the cause.
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            return Unreachable(f"cannot reach {address}: {reason}")

    def _settle(self, outcome: Stream | DialError) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def connected(self, connection: Connection) -> None:
        self._connection = connection
        self._services.register(connection)

    def admit(self, connection: Connection, peer: bytes) -> bool:
        if peer != self._peer:
            self._settle(
                WrongPeer(
                    f"{self._address} answered with the key {peer.hex()}, not "
                    f"{self._peer.hex()}. Is another committee's node running there?"
                )
            )
        return peer == self._peer

    def upgraded(self, connection: Connection) -> None:
        channel = connection.sole_channel = connection.session.open()

        def agreed(supported: bool) -> None:
            if supported:
                self._settle(self._services.new_stream(connection, channel))
            else:
                text = f"{self._address} does not speak {self._protocol}"
                self._settle(Unsupported(f"{text}, so it runs another release of pbftnet."))
                channel.reset()

        inbox = bytearray()
        steps = multistream.propose(inbox, channel.write, self._protocol)
        self._services.negotiate(channel, inbox, steps, agreed)

    def channel_opened(self, connection: Connection, channel: Channel) -> None:
        # Stock hosts identify and ping whoever dials them. Handlers are only for allowed keys.
        self._services.serve(connection, channel, handlers={})

    def lost(self, connection: Connection) -> None:
        self._services.connections.discard(connection)
        is_late = time.monotonic() - connection.made_at > HANDSHAKE_TIMEOUT_S
        hung_up = not (connection.failure or self._services.closed or is_late)
        if overload := connection.overload:
            self._settle(Overloaded(f"{self._address} turned us away: {overload.reason}."))
        elif hung_up and connection.peer and not connection.sole_channel:
            self._settle(NotAllowed(f"{self._address} hung up on seeing this key."))
        else:
            reason = connection.failure or "the connection was closed"
            self._settle(Unreachable(f"cannot reach {self._address}: {reason}"))
