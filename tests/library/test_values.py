"""What a value is, byte for byte, and what decoding one may cost."""

import decimal
import sys
import tracemalloc
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import reduce
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pbftnet.protocol.wire.values import (
    MAX_ITEMS,
    decode_value,
    decode_values,
    join_values,
    new_encoder,
)

MODULUS = 2**61 - 1
encode = new_encoder()


def as_request(value, **options):
    return decode_values(join_values([encode(value)]), 1, **options)[0]


def nested(depth, kind=list):
    return reduce(lambda inner, _: kind([inner]), range(depth), 0)


@pytest.mark.parametrize(
    ("value", "layout"),
    [
        (2**64, "c7 09 01 010000000000000000"),
        (Decimal("-1.50"), "c7 07 02" + b"-150E-2".hex()),
        (Decimal("Infinity"), "d7 02" + b"Infinity".hex()),
        (datetime(2027, 1, 5, 19, 30, 1, 2), "c7 0b 03 07eb 01 05 13 1e 01 00000002"),
        (date(2027, 1, 5), "d6 04 07eb 01 05"),
        (UUID(int=1), "d8 05" + "00" * 15 + "01"),
    ],
)
def test_the_layouts_are_fixed(value, layout):
    with decimal.localcontext(prec=1, capitals=0):
        assert encode(value) == bytes.fromhex(layout)
        assert repr(as_request(value)) == repr(value)


zones = st.timedeltas(timedelta(hours=-23), timedelta(hours=23)).map(timezone)
scalars = st.decimals(allow_nan=False) | st.datetimes(timezones=st.none() | zones)
scalars |= st.dates() | st.uuids() | st.integers()


@given(scalars)
def test_a_scalar_comes_back_equal_and_encodes_the_same_again(value):
    back = decode_value(encode({value: value}))
    assert back == {value: value} == as_request({value: value})
    assert encode(back) == encode({value: value})


def test_a_time_zone_comes_back_as_its_offset():
    second_half_past_two = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    back = as_request(second_half_past_two)
    assert back.isoformat() == "2026-10-25T02:30:00+01:00"
    assert as_request(datetime(2027, 1, 1, tzinfo=UTC)).tzinfo is UTC


@pytest.mark.parametrize("value", [Decimal("sNaN"), Decimal("1E999999999"), timedelta(1), {1}])
def test_what_could_not_be_decoded_is_not_encoded(value):
    with pytest.raises(TypeError, match="not a value"):
        encode(value)


@given(st.integers(0, 7), st.binary(max_size=24))
def test_any_extension_decodes_to_a_value_or_raises_value_error(code, data):
    try:
        [value] = decode_values(msgpack.packb([msgpack.ExtType(code, data)]), 1)
    except ValueError:
        return
    assert repr(as_request(value)) == repr(value)


def test_a_log_of_the_first_format_is_read_by_its_rules():
    assert as_request([0] * (MAX_ITEMS + 1) + [2**70], first_format=True)[-1] == 2**70
    with pytest.raises(ValueError):
        as_request(Decimal(1), first_format=True)
    with pytest.raises(TypeError):
        new_encoder(first_format=True)(Decimal(1))


def test_items_are_counted_exactly_whatever_their_kind():
    kinds = [None, -1, 200, -200, 2**20, 2**40, 2**70, 0.5, date.min, UUID(int=0), [], {}]
    kinds += [size * each for size in (1, 40, 300, 70_000) for each in ("\x90", b"\x90")]
    kinds += [1 << bits for bits in (3000, 600_000)]
    request = kinds + [True] * (MAX_ITEMS - 1 - len(kinds))
    assert as_request(request) == request
    with pytest.raises(ValueError, match="more than 1,048,576 items"):
        as_request([*request, 0])


@pytest.mark.parametrize(
    "data",
    [
        b"\x91\xdd" + (2**24).to_bytes(4) + b"\x90" * 2**24,
        (b"\xdd" + (900_000).to_bytes(4)) * 1000 + bytes(900_000),
        (b"\xdd" + (2**24).to_bytes(4)) * 1000 + encode(bytes(2**24)),
    ],
    ids=["empty lists", "lengths that lie", "the same, padded"],
)
def test_a_harmful_request_is_refused_before_it_takes_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            decode_values(data, 1)
        assert tracemalloc.get_traced_memory()[1] < 128 * MAX_ITEMS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "keys",
    [
        [Decimal(number * MODULUS) for number in range(10)],
        [UUID(int=number * MODULUS) for number in range(10)],
        [Decimal(0), MODULUS << 10_000],
    ],
)
def test_keys_that_would_make_a_dict_slow_are_refused(keys):
    with pytest.raises(ValueError, match="have one hash"):
        as_request(dict.fromkeys(keys))


def test_depth_limits_are_the_same_with_no_stack_to_spare():
    def at_the_top_of_the_stack(room):
        if room > 20:
            return at_the_top_of_the_stack(room - 1)
        assert as_request(nested(100))
        assert decode_value(encode({nested(900, tuple): 1}))
        assert decode_value(encode(nested(1024)))
        return True

    frame, depth = sys._getframe(), 0
    while frame := frame.f_back:
        depth += 1
    assert at_the_top_of_the_stack(sys.getrecursionlimit() - depth)
    for depth in (101, 1024):
        with pytest.raises(ValueError, match="nested more than 100 deep"):
            as_request(nested(depth))
    with pytest.raises(ValueError):
        encode(nested(1025))
