"""Requests, replies and snapshots as MessagePack, with integers of any size."""

from collections.abc import Callable
from typing import Any

import msgpack

from pbftnet.protocol.limits import MAX_DEPTH

_BIG_INTEGER = 1
_HASH_MODULUS = 2**61 - 1
_MOST_EQUAL_HASHES = 64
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
    """Requests. Their shape is bounded, so that none is slow to decode or overflows a stack."""
    big_integers: dict[int, set[int]] = {}

    def decode_other(code: int, data: bytes) -> int:
        number = _decode_other(code, data)
        alike = big_integers.setdefault(number % _HASH_MODULUS, set())
        alike.add(number)
        if len(alike) > _MOST_EQUAL_HASHES:
            raise ValueError("too many of its big integers have one hash")
        return number

    try:
        values = msgpack.unpackb(data, strict_map_key=False, ext_hook=decode_other, timestamp=1)
    except TypeError:
        raise ValueError("a dict's key is not a scalar") from None
    if type(values) is not list or len(values) != count:
        raise ValueError(f"not a list of {count} values")
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH + 1):
        level = [
            item
            for each in level
            for item in (each.values() if isinstance(each, dict) else each)
            if type(item) is list or type(item) is dict
        ]
        if not level:
            return values
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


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
