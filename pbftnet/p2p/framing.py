"""Messages prefixed with their length as an unsigned varint, which is libp2p's usual framing."""

from collections.abc import Generator
from functools import lru_cache
from io import BytesIO

import varint

from pbftnet.errors import ProtocolError

type Steps[T] = Generator[None, None, T]
"""A dialogue with no I/O of its own. It yields when its inbox, a bytearray, needs more bytes."""

MAX_PREFIX_BYTES = 4


@lru_cache(maxsize=4096)
def length_prefix(size: int) -> bytes:
    return bytes(varint.encode(size))


def read_prefix(data: bytes | bytearray, at: int, limit: int) -> tuple[int, int]:
    """The message's size and where it starts. Raises IndexError if the prefix is incomplete."""
    byte = data[at]
    size, shift = byte & 0x7F, 7
    while byte > 0x7F:
        if shift == 7 * MAX_PREFIX_BYTES:
            raise ProtocolError("a length prefix is too long")
        at += 1
        byte = data[at]
        if not byte:
            raise ProtocolError("a length prefix is padded")
        size |= (byte & 0x7F) << shift
        shift += 7
    if size > limit:
        raise ProtocolError(f"a message of {size} bytes is past the limit of {limit}")
    return size, at + 1


def take(inbox: bytearray, size: int) -> Steps[bytes]:
    while len(inbox) < size:
        yield
    taken = bytes(inbox[:size])
    del inbox[:size]
    return taken


def take_message(inbox: bytearray, limit: int) -> Steps[bytes]:
    while True:
        try:
            size, start = read_prefix(inbox, 0, limit)
            break
        except IndexError:
            yield
    return (yield from take(inbox, start + size))[start:]


class MessageReader:
    """Cuts a byte stream into messages. Memory follows the bytes received, not those announced."""

    __slots__ = ("_limit", "_missing", "_partial", "_prefix", "held")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._prefix = b""
        # BytesIO hands over its contents without the last copy that a bytearray would need.
        self._partial = BytesIO()
        self._missing = 0
        self.held = 0

    def feed(self, data: bytes) -> list[bytes]:
        messages = []
        at = 0
        if self._missing:
            at = self._partial.write(data[: self._missing])
            self._missing -= at
            self.held += at
            if self._missing:
                return []
            messages.append(self._partial.getvalue())
            self._partial, self.held = BytesIO(), 0
        elif self._prefix:
            data, self._prefix = self._prefix + data, b""
        end = len(data)
        while at < end:
            try:
                size, start = read_prefix(data, at, self._limit)
            except IndexError:
                self._prefix = data[at:]
                break
            at = start + size
            if at <= end:
                messages.append(data[start:at])
            else:
                self.held = self._partial.write(data[start:])
                self._missing = at - end
        return messages
