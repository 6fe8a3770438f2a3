"""Requests, replies and snapshots as MessagePack."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from pbftnet.protocol.limits import MAX_DEPTH
from pbftnet.protocol.wire.extensions import (
    CollisionGuard,
    decode_extension,
    encode_extension,
    encode_integer,
)

MAX_ITEMS = 2**20
"""In one body of requests. Each scalar, list, dict and dict's key is an item."""

_array_header = msgpack.Packer(buf_size=8).pack_array_header
_unpack = partial(msgpack.unpackb, strict_map_key=False, ext_hook=decode_extension)

# By an item's first byte: its size without the items inside it, or 0 if a length follows.
_FIXED_SIZE = bytes(
    [1] * 0xA0
    + [1 + length for length in range(32)]
    + [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 5, 9, 2, 3, 5, 9]
    + [2, 3, 5, 9, 3, 4, 6, 10, 18, 0, 0, 0, 3, 5, 3, 5]
    + [1] * 32
)
# For those: the width of the length, and the size of the whole header.
_HEADERS = {
    **{0xC4: (1, 2), 0xC5: (2, 3), 0xC6: (4, 5)},
    **{0xC7: (1, 3), 0xC8: (2, 4), 0xC9: (4, 6)},
    **{0xD9: (1, 2), 0xDA: (2, 3), 0xDB: (4, 5)},
}


def new_encoder(
    other: Callable[[Any], Any] = encode_extension, *, first_format: bool = False
) -> Callable[[Any], bytes]:
    """An encoder keeps a buffer, so each of its owners makes its own.

    `other` is given what MessagePack has no type for. `first_format` is for replaying a log of
    that format, in which big integers were the only extension.
    """
    packer = msgpack.Packer(default=encode_integer if first_format else other, buf_size=4096)
    encoder: Callable[[Any], bytes] = packer.pack
    return encoder


def join_values(encoded: list[bytes]) -> bytes:
    """The encoding of a list, from those of its items."""
    return b"".join([_array_header(len(encoded)), *encoded])


def decode_value(data: bytes) -> Any:
    """A reply or a piece of a state. Raises ValueError for anything but one whole value."""
    try:
        try:
            return _unpack(data)
        except TypeError:
            # A tuple was a dict's key. What the encoder accepts must decode, or a snapshot is lost.
            return _unpack(data, object_pairs_hook=_tuple_keyed)
    except TypeError as error:
        raise ValueError("a dict's key is not hashable") from error


def decode_values(data: bytes, count: int, *, first_format: bool = False) -> list[Any]:
    """Requests. Their shape is bounded, so that none is slow to decode or overflows a stack."""
    if len(data) > MAX_ITEMS and not first_format and _has_too_many_items(data):
        raise ValueError(f"it holds more than {MAX_ITEMS:,} items; send bulk data as bytes")
    guard = CollisionGuard(first_format)
    try:
        values = msgpack.unpackb(data, strict_map_key=False, ext_hook=guard.decode, timestamp=1)
    except TypeError:
        raise ValueError("a dict's key is not a scalar") from None
    except msgpack.StackError:
        raise _too_deep() from None
    if type(values) is not list or len(values) != count:
        raise ValueError(f"not a list of {count} values")
    level = [value for value in values if type(value) is list or type(value) is dict]
    if not level or len(data) <= MAX_DEPTH:
        return values
    for _ in range(MAX_DEPTH):
        level = [
            item
            for each in level
            for item in (each.values() if isinstance(each, dict) else each)
            if type(item) is list or type(item) is dict
        ]
        if not level:
            return values
    raise _too_deep()


def _too_deep() -> ValueError:
    return ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _has_too_many_items(data: bytes) -> bool:
    """Steps from header to header, and builds nothing."""
    position, end = 0, len(data)
    for _ in range(1 + MAX_ITEMS):  # The list around the requests is not counted.
        if size := _FIXED_SIZE[data[position]]:
            position += size
        else:
            width, size = _HEADERS[data[position]]
            position += size + int.from_bytes(data[position + 1 : position + 1 + width])
        if position >= end:
            return False
    return True


def _tuple_keyed(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_frozen(key) if type(key) is list else key: value for key, value in pairs}


def _frozen(key: list[Any]) -> Any:
    """Nested lists as tuples. The codec does it, since it needs none of Python's stack."""
    return _unpack(msgpack.packb(key, default=encode_extension, buf_size=256), use_list=False)
