"""Values as JSON, exactly.

What JSON has no type for is an object with one key, such as `{"$bytes": "AAE="}`.
"""

import base64
import json
import math
import re
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from pbftnet.client.watch import Notice
from pbftnet.errors import PbftnetError
from pbftnet.protocol.limits import MIB
from pbftnet.protocol.wire.values import MAX_ITEMS

MAX_JSON_BYTES = 24 * MIB
"""Room for the largest request, as base64."""

_LONGEST_NUMBER_BITS = 14_000
"""Past about 4,300 digits, Python converts no integer to decimal text or from it."""
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_CONTROL = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Those that `json` leaves as they are."""


def to_json(value: Any) -> str:
    """One line, with nothing in it that steers a terminal. Raises ValueError if it is too deep."""
    try:
        text = _encode(_tagged(value))
    except RecursionError:
        raise ValueError("it is nested too deep for JSON") from None
    return text if text.isprintable() else _CONTROL.sub(lambda m: f"\\u{ord(m[0]):04x}", text)


def notice_to_json(notice: Notice) -> str:
    try:
        return to_json({"cursor": notice.cursor, "value": notice.value})
    except ValueError as error:
        raise PbftnetError(f"cannot give notice {notice.cursor}: {error}") from None


def from_json(data: bytes | bytearray) -> Any:
    """Raises ValueError, with the cause, for anything but one value in UTF-8."""
    if len(data) > MAX_ITEMS and _STRING.sub(b"", data).count(b",") > MAX_ITEMS:
        raise ValueError(f"it holds more than {MAX_ITEMS:,} items; send bulk data as bytes")
    try:
        return _decode(data.decode().removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None


def _tagged(value: Any) -> Any:
    match value:
        case dict():
            looks_tagged = len(value) == 1 and next(iter(value)) in _READERS
            if looks_tagged or set(map(type, value)) - {str}:
                return {"$map": list(map(_tagged, value.items()))}
            return {key: _tagged(each) for key, each in value.items()}
        case str() | bool() | None:
            return value
        case int():
            return value if value.bit_length() <= _LONGEST_NUMBER_BITS else {"$int": hex(value)}
        case float():
            return value if math.isfinite(value) else {"$float": str(value)}
        case list() | tuple():
            return list(map(_tagged, value))
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case Decimal():
            return {"$decimal": str(value)}
        case datetime():
            return {"$datetime": value.isoformat()}
        case date():
            return {"$date": value.isoformat()}
        case UUID():
            return {"$uuid": str(value)}
    raise TypeError(f"{type(value).__name__} is not a value")


def _unique(pairs: list[Any]) -> dict[Any, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "$bytes": (lambda text: base64.b64decode(text, validate=True), "base64 text"),
    "$int": (lambda text: int(text, 0), 'text like "12" or "0xff"'),
    "$float": (float, 'text like "inf" or "nan"'),
    "$decimal": (Decimal, 'text like "9.90"'),
    "$datetime": (datetime.fromisoformat, 'text like "2027-01-05T19:30:00Z"'),
    "$date": (date.fromisoformat, 'text like "2027-01-05"'),
    "$uuid": (UUID, "a UUID as text"),
    "$map": (_unique, "a list of [key, value] pairs with different scalar keys"),
}


def _read_object(pairs: list[tuple[str, Any]]) -> Any:
    if len(pairs) != 1 or pairs[0][0] not in _READERS:
        return _unique(pairs)
    [(tag, content)] = pairs
    read, wanted = _READERS[tag]
    is_map = type(content) is list and all(type(each) is list for each in content)
    try:
        if is_map if tag == "$map" else type(content) is str:
            return read(content)
    except ValueError, TypeError, ArithmeticError:
        pass
    raise ValueError(f"{tag} takes {wanted}")


def _read_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError('an integer has too many digits; write it as {"$int": "0x…"}') from None


def _read_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError('a number is not finite; write {"$float": "inf"} if that is meant')
    return number


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_decode = json.JSONDecoder(
    object_pairs_hook=_read_object,
    parse_int=_read_integer,
    parse_float=_read_float,
    parse_constant=_read_float,
).decode
