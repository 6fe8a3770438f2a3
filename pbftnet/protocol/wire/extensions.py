"""The values that MessagePack has no type for. Each is laid out here, and by no library."""

import re
import struct
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from msgpack import ExtType

_INTEGER, _DECIMAL, _DATETIME, _DATE, _UUID = range(1, 6)

_DATE_FIELDS = struct.Struct(">HBB")
_NAIVE_FIELDS = struct.Struct(">HBBBBBI")
_MICROSECOND = timedelta(microseconds=1)
_OFFSET_BYTES = 8
_DECIMAL_TEXT = re.compile(rb"-?(?:[0-9]+E-?[0-9]{1,8}|Infinity|NaN)")

_HASH_MODULUS = 2**61 - 1
_MOST_EQUAL_HASHES = {_INTEGER: 64, _DECIMAL: 4, _UUID: 4}
_LONG_INTEGER_BYTES = 64


def encode_integer(value: object) -> ExtType:
    if not isinstance(value, int):
        raise TypeError(
            f"{type(value).__name__} is not a value: use None, bool, int, float, str, bytes, "
            "Decimal, datetime, date, UUID, list or dict"
        )
    return ExtType(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


def encode_extension(value: object) -> ExtType:
    """Raises TypeError for what is not a value."""
    match value:
        case Decimal():
            return ExtType(_DECIMAL, _encode_decimal(value))
        case datetime():
            fields = _NAIVE_FIELDS.pack(*value.timetuple()[:6], value.microsecond)
            if (offset := value.utcoffset()) is not None:
                fields += (offset // _MICROSECOND).to_bytes(_OFFSET_BYTES, signed=True)
            return ExtType(_DATETIME, fields)
        case date():
            return ExtType(_DATE, _DATE_FIELDS.pack(value.year, value.month, value.day))
        case UUID():
            return ExtType(_UUID, value.bytes)
    return encode_integer(value)


def decode_extension(code: int, data: bytes) -> Any:
    """Raises ValueError for what `encode_extension` cannot have written."""
    if code == _INTEGER:
        return int.from_bytes(data, signed=True)
    try:
        if code == _DECIMAL and _DECIMAL_TEXT.fullmatch(data):
            return Decimal(data.decode())
        if code == _DATETIME and len(data) - _NAIVE_FIELDS.size in (0, _OFFSET_BYTES):
            offset = data[_NAIVE_FIELDS.size :]
            zone = timezone(int.from_bytes(offset, signed=True) * _MICROSECOND) if offset else None
            return datetime(*_NAIVE_FIELDS.unpack_from(data)).replace(tzinfo=zone)
        if code == _DATE and len(data) == _DATE_FIELDS.size:
            return date(*_DATE_FIELDS.unpack(data))
        if code == _UUID:
            return UUID(bytes=data)
    except ValueError, OverflowError:
        pass
    raise ValueError(f"it holds a malformed extension of type {code}")


def _encode_decimal(value: Decimal) -> bytes:
    """Not `str(value)`, which follows the thread's decimal context."""
    sign, digits, exponent = value.as_tuple()
    text = {"F": "Infinity", "n": "NaN"}.get(str(exponent))
    data = ("-" * sign + (text or f"{''.join(map(str, digits))}E{exponent}")).encode()
    if not _DECIMAL_TEXT.fullmatch(data):
        raise TypeError("a Decimal is not a value if it signals, or its exponent has over 8 digits")
    return data


class CollisionGuard:
    """Decodes the extensions of one body of requests.

    The hashes of numbers and UUIDs are not salted, so a sender could choose keys that make a dict
    slow to build.
    """

    __slots__ = ("_alike", "_first_format")

    def __init__(self, first_format: bool) -> None:
        self._first_format = first_format
        self._alike: dict[tuple[int | None, int], set[Any]] = {}

    def decode(self, code: int, data: bytes) -> Any:
        if self._first_format and code != _INTEGER:
            raise ValueError(f"unknown extension type {code}")
        value = decode_extension(code, data)
        if code == _DECIMAL and value.is_nan():
            return value  # Its hash is its address, which differs between replicas.
        if most := _MOST_EQUAL_HASHES.get(code):
            residue = value % _HASH_MODULUS if code == _INTEGER else hash(value)
            alike = self._alike.setdefault((code, residue), set())
            alike.add(value)
            if len(alike) > most:
                kind = "big integers" if code == _INTEGER else f"{type(value).__name__}s"
                raise ValueError(f"too many of its {kind} have one hash")
        if code == _DECIMAL or (code == _INTEGER and len(data) > _LONG_INTEGER_BYTES):
            # Comparing these two takes time that is quadratic in the integer's length.
            codes = self._alike.setdefault((None, hash(value)), set())
            codes.add(code)
            if len(codes) > 1:
                raise ValueError("a Decimal and a very long integer in it have one hash")
        return value
