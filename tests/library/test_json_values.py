"""Values as JSON."""

import json
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pbftnet.client.json_values import from_json, to_json
from pbftnet.protocol.wire.values import new_encoder

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
scalars |= st.text() | st.sampled_from(["$bytes", "$map"]) | st.dates() | st.uuids()
scalars |= st.decimals(allow_nan=False) | st.datetimes(timezones=st.sampled_from([None, UTC]))
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner))


@given(values)
def test_any_value_comes_back_with_the_same_bytes_from_one_line(value):
    [line] = to_json(value).splitlines()
    assert new_encoder()(from_json(line.encode())) == new_encoder()(value)


def test_integers_are_plain_numbers_as_far_as_parsers_take_them():
    assert json.loads(to_json([2**64 + 1, -(10**4000)])) == [2**64 + 1, -(10**4000)]
    assert from_json(to_json(-(10**5000)).encode()) == -(10**5000)


def test_text_cannot_steer_a_terminal():
    assert to_json("é\x1b\x9b\u202e") == r'"é\u001b\u009b\u202e"'


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": 1, "a": 2}', "same key twice"),
        (b'{"$bytes": "?"}', "takes base64"),
        (b'{"$map": [[[], 1]]}', "scalar keys"),
        (b"[1e999]", "not finite"),
        (b"NaN", "not finite"),
        (b"1" * 5000, "too many digits"),
        ("1".encode("utf-16"), "not UTF-8"),
        (b"[" * 10**6, "too deep"),
        (b"[" + b"[]," * 2**21 + b"0]", "more than 1,048,576 items"),
    ],
    ids=range(9),
)
def test_what_would_be_misread_is_refused_with_its_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        from_json(data)
