import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from pbftnet_learner.formats.container import BadFile
from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.formats.update import encode_update, max_update_bytes, read_update
from tests.scoring.rounds import first_model, noise

BASE = first_model()
LABEL = {"author": "zoë", "task": "task", "round": 3}
TRAINED = {name: BASE.tensors[name] + change for name, change in noise(1).items()}
GOOD = encode_update(BASE, TRAINED, **LABEL)


def rewritten(label=None, **tensors):
    """The good file, written again by the safetensors library with some parts replaced."""
    merged = safetensors.numpy.load(GOOD) | tensors
    fields = LABEL | {"format": 1, "base": BASE.digest} | (label or {})
    kept = {name: values for name, values in merged.items() if values is not None}
    return safetensors.numpy.save(kept, {"pbftnet": json.dumps(fields)})


def scales(*values):
    return rewritten(__scales__=np.array(values, np.float32))


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def test_an_update_arrives_to_within_half_a_step():
    for source in (GOOD, rewritten()):
        update = read_update(source, BASE, **LABEL)
        for name, change in noise(1).items():
            assert update.change(name) == pytest.approx(change, abs=0.01 / 32767)


def test_a_model_is_plain_safetensors_and_keeps_its_order_and_integers():
    file = encode_model({"z": np.ones(3), "a.running_mean": np.ones(2), "count": np.array(5)})
    model = read_model(file)
    assert list(model.tensors) == ["z", "a.running_mean", "count"]
    assert (model.parameters, model.buffers) == (("z",), ("a.running_mean",))
    assert safetensors.numpy.load(file)["count"] == 5


def test_the_size_cap_admits_long_names_and_labels():
    base = read_model(encode_model({"层\n" * 40 + str(i): np.ones((1,) * 8) for i in range(50)}))
    file = encode_update(base, base.tensors, author="é" * 200, task="t" * 200, round=2**63)
    assert len(file) <= max_update_bytes(base)


BAD_FILES = {
    "empty": (b"", "not in the safetensors format"),
    "pickle": (b"\x80\x04\x95" + bytes(40), "not in the safetensors format"),
    "cut in the header": (GOOD[:40], "truncated"),
    "cut in the data": (GOOD[:-1], "truncated"),
    "padded": (GOOD + b"\0", "bytes after"),
    "oversized": (GOOD + bytes(10_000), "larger than"),
    "nested": (with_header(b'{"a":{"b":' + b"[" * 9000), "header"),
    "not UTF-8": (with_header(b'{"\xff":{}}'), "header"),
    "no label": (safetensors.numpy.save(safetensors.numpy.load(GOOD)), "header"),
    "later format": (rewritten({"format": 2}), "format 1"),
    "overlapping": (GOOD.replace(b'"data_offsets":[16,', b'"data_offsets":[14,'), "do not match"),
    "author": (rewritten({"author": "eve\x1b[2J"}), r"another author, 'eve\\x1b"),
    "task": (rewritten({"task": "other"}), "another task"),
    "round": (rewritten({"round": 2}), "another round"),
    "base": (rewritten({"base": "0" * 64}), "another model"),
    "missing": (rewritten(bias=None), "'bias' is missing"),
    "extra": (rewritten(extra=np.zeros(1, "i2")), "no float tensor named 'extra'"),
    "shape": (rewritten(weight=np.zeros((101, 90), "i2")), r"shape \(101, 90\)"),
    "NaN values": (rewritten(bias=np.full(90, np.nan, "f4")), "'bias' is not int16"),
    "no scales": (rewritten(__scales__=None), "scale for each"),
    "few scales": (scales(1, 1), "scale for each"),
    "NaN scale": (scales(np.nan, 0, 0, 0), "scale of tensor 'weight'"),
    "infinite scale": (scales(0, np.inf, 0, 0), "scale of tensor 'bias'"),
    "negative scale": (scales(0, 0, -1, 0), "scale of tensor 'gain'"),
    "huge scale": (scales(1e36, 0, 0, 0), "too large"),
    "negative variance": (scales(0, 0, 0, 1), "variance 'norm.running_var' negative"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_with_its_reason(fault):
    file, reason = BAD_FILES[fault]
    with pytest.raises(BadFile, match=reason):
        read_update(file, BASE, **LABEL)


@settings(max_examples=300, deadline=None, database=None)
@given(st.integers(0, 520), st.binary(min_size=1, max_size=3) | st.sampled_from([b"9", b"0"]))
def test_a_damaged_header_is_refused_in_printable_words_or_harmless(position, damage):
    file = GOOD[:position] + damage + GOOD[position + len(damage) :]
    try:
        update = read_update(file, BASE, **LABEL)
    except BadFile as reason:
        assert str(reason).isascii() and str(reason).isprintable()
    else:
        assert all(np.isfinite(update.change(name)).all() for name in BASE.updated)


def test_a_trainer_is_told_of_diverged_weights_before_uploading():
    with pytest.raises(BadFile, match="NaN or infinite values in 'bias'"):
        encode_update(BASE, TRAINED | {"bias": np.full(90, np.inf)}, **LABEL)


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        ({"w": np.array([np.nan])}, "NaN"),
        ({"w": np.array([1])}, "no floating-point parameters"),
        ({"w": np.array([1j])}, "complex128"),
        ({"__scales__": np.ones(1)}, "reserved"),
    ],
)
def test_an_unusable_model_is_refused(weights, reason):
    with pytest.raises(BadFile, match=reason):
        encode_model(weights)
