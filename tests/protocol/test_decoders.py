"""Bad bytes give a clear error or no effect, and never a crash or a wrong state."""

import msgpack
from hypothesis import given, settings
from hypothesis import strategies as st

from pbftnet.protocol.execution.snapshots import _join, cut
from pbftnet.protocol.wire.values import decode_value, join_values, new_encoder
from tests.protocol import decoders
from tests.protocol.stories import commit

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=10
)


@quick
@given(st.lists(values, max_size=4))
def test_any_values_survive_their_encoding(items):
    assert decode_value(join_values(list(map(new_encoder(), items)))) == items


@quick
@given(st.binary())
def test_any_bytes_are_a_value_or_a_value_error(data):
    try:
        value = decode_value(data)
    except ValueError:
        return
    assert new_encoder()(decode_value(new_encoder()(value))) == new_encoder()(value)


def with_field_changed(tree, path, replacement):
    if not path or not isinstance(tree, list) or not tree:
        return replacement
    index = path[0] % len(tree)
    changed = with_field_changed(tree[index], path[1:], replacement)
    return [*tree[:index], changed, *tree[index + 1 :]]


@st.composite
def mangled_messages(draw):
    sample = decoders.samples()[draw(st.integers(0, 999)) % len(decoders.samples())]
    if draw(st.booleans()):
        at = draw(st.integers(0, len(sample)))
        return sample[:at] + draw(st.binary(max_size=4)) + sample[at + draw(st.integers(0, 4)) :]
    path = draw(st.lists(st.integers(0, 20), min_size=1, max_size=4))
    odd = st.sampled_from([0, 1, 3, 2**60, 2**64 - 1, -1, None, [], b"", bytes(32), bytes(64)])
    tree = msgpack.unpackb(sample, strict_map_key=False)
    return msgpack.packb(with_field_changed(tree, path, draw(odd)))


@settings(quick, max_examples=40)
@given(st.lists(mangled_messages(), min_size=30, max_size=40))
def test_mangled_messages_from_a_faulty_peer_change_nothing(messages):
    cluster = decoders.busy_cluster()
    for data in messages:
        decoders.deliver(cluster, data)
    commit(cluster, "b")
    cluster.run_until_quiet()
    assert [cluster[id].view for id in range(3)] == [1] * 3
    assert cluster[1].executed[-1] == "b"


@quick
@given(st.integers(0, 9), st.integers(0, 1 << 16), st.binary(min_size=1, max_size=8))
def test_an_overwritten_log_or_snapshot_stops_the_start_or_loses_nothing(file, offset, data):
    recovered = decoders.open_overwritten(file, offset, data)
    assert recovered is None or recovered == decoders.open_overwritten(0, 0, b"")


@quick
@given(st.lists(st.binary(max_size=40)), st.integers(1, 50))
def test_snapshot_pieces_survive_any_chunk_size(pieces, size):
    chunks = list(cut(b"header", pieces, size))
    assert all(len(chunk) == size for chunk in chunks[:-1])
    assert list(_join(iter(chunks))) == [b"header", *pieces]
