"""Requests, replies and snapshots as MessagePack, with integers of any size."""

from collections.abc import Callable
from typing import Any

import msgpack

_BIG_INTEGER = 1
_array_header = msgpack.Packer(buf_size=8).pack_array_header


def new_encoder() -> Callable[[Any], bytes]:
    """An encoder keeps a buffer, so each of its owners makes its own."""
    encoder: Callable[[Any], bytes] = msgpack.Packer(default=_encode_other, buf_size=4096).pack
    return encoder


def join_values(encoded: list[bytes]) -> bytes:
    """The encoding of a list, from those of its items."""
    return b"".join([_array_header(len(encoded)), *encoded])


def decode_value(data: bytes) -> Any:
    """Raises ValueError for anything that is not one whole value."""
    try:
        try:
            return msgpack.unpackb(data, strict_map_key=False, ext_hook=_decode_other)
        except TypeError:
            # A tuple was a dict's key. What the encoder accepts must decode, or a snapshot is lost.
            return msgpack.unpackb(
                data, strict_map_key=False, ext_hook=_decode_other, object_pairs_hook=_tuple_keyed
            )
    except (TypeError, RecursionError) as error:
        raise ValueError("a dict's key is not hashable") from error


def decode_values(data: bytes, count: int) -> list[Any]:
    values = decode_value(data)
    if type(values) is not list or len(values) != count:
        raise ValueError(f"not a list of {count} values")
    return values


def _encode_other(value: object) -> msgpack.ExtType:
    if not isinstance(value, int):
        raise TypeError(
            f"{type(value).__name__} is not a value: use None, bool, int, float, str, bytes, "
            "list or dict"
        )
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def _decode_other(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown extension type {code}")
    return int.from_bytes(data, signed=True)


def _tuple_keyed(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_frozen(key): value for key, value in pairs}


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if type(key) is list else key
