"""The libp2p wire on asyncio: TCP, multistream-select, Noise XX, yamux, identify and ping."""

lazy from pbftnet.p2p.dialer import (
    DialError,
    NotAllowed,
    Overloaded,
    Unreachable,
    Unsupported,
    WrongPeer,
)
lazy from pbftnet.p2p.host import Host, nobody
lazy from pbftnet.p2p.stream import MAX_BUFFERED_BYTES, Stream
lazy from pbftnet.protocol.limits import MAX_MESSAGE_BYTES

__all__ = [
    "MAX_BUFFERED_BYTES",
    "MAX_MESSAGE_BYTES",
    "DialError",
    "Host",
    "NotAllowed",
    "Overloaded",
    "Stream",
    "Unreachable",
    "Unsupported",
    "WrongPeer",
    "nobody",
]
