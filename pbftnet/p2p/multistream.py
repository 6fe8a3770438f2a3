"""multistream-select 1.0: how two peers agree on the next protocol."""

from collections.abc import Callable, Container

from pbftnet.errors import ProtocolError
from pbftnet.p2p.framing import Steps, length_prefix, take_message

HEADER = "/multistream/1.0.0"
NOT_AVAILABLE = "na"
MAX_LINE_BYTES = 1024
MAX_PROPOSALS = 16

Write = Callable[[bytes], None]


def propose(inbox: bytearray, write: Write, protocol: str) -> Steps[bool]:
    """Returns whether the listener speaks `protocol`."""
    write(_line(HEADER) + _line(protocol))
    yield from _expect_header(inbox)
    answer = yield from _take_line(inbox)
    if answer not in (protocol, NOT_AVAILABLE):
        raise ProtocolError("the peer confirmed a protocol that was not proposed")
    return answer == protocol


def choose(inbox: bytearray, write: Write, supported: Container[str]) -> Steps[str]:
    """Returns the first of the dialer's proposals that is supported."""
    write(_line(HEADER))
    yield from _expect_header(inbox)
    for _ in range(MAX_PROPOSALS):
        protocol = yield from _take_line(inbox)
        if protocol in supported:
            write(_line(protocol))
            return protocol
        write(_line(NOT_AVAILABLE))
    raise ProtocolError("the peer proposed too many protocols")


def _line(text: str) -> bytes:
    line = text.encode() + b"\n"
    return length_prefix(len(line)) + line


def _take_line(inbox: bytearray) -> Steps[str]:
    line = yield from take_message(inbox, MAX_LINE_BYTES)
    if not line.endswith(b"\n"):
        raise ProtocolError("a multistream-select line has no end")
    return line[:-1].decode(errors="replace")


def _expect_header(inbox: bytearray) -> Steps[None]:
    if (yield from _take_line(inbox)) != HEADER:
        raise ProtocolError("the peer does not speak multistream-select")
