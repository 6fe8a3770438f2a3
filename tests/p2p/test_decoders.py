"""Properties of the wire's decoders, however TCP cuts the bytes."""

import asyncio
from contextlib import suppress
from itertools import pairwise

import pytest
from google.protobuf.internal.encoder import _VarintBytes
from hypothesis import given, settings
from hypothesis import strategies as st
from nacl.bindings import (
    crypto_aead_chacha20poly1305_ietf_decrypt as sodium_decrypt,
)
from nacl.bindings import (
    crypto_aead_chacha20poly1305_ietf_encrypt as sodium_encrypt,
)

from pbftnet.errors import ProtocolError
from pbftnet.p2p import multistream, yamux
from pbftnet.p2p.framing import MessageReader, length_prefix
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.noise import MAX_PLAINTEXT_BYTES, Records

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
payloads = st.lists(
    st.binary(max_size=20) | st.integers(100, MAX_PLAINTEXT_BYTES).map(lambda n: b"\x81" * n),
    max_size=6,
)
cuts = st.lists(st.integers(0, 60) | st.integers(0, 200_000), max_size=12)
OUT, IN = bytes(range(32)), bytes(range(32, 64))


def encode_varint_prefixed(message):
    return _VarintBytes(len(message)) + message


def cut(data, places):
    return [data[a:b] for a, b in pairwise([0, *sorted(places), None])]


def nonce(count):
    return bytes(4) + count.to_bytes(8, "little")


@quick
@given(payloads, cuts)
def test_messages_survive_any_cuts(messages, places):
    wire = b"".join(map(encode_varint_prefixed, messages))
    assert wire == b"".join(length_prefix(len(message)) + message for message in messages)
    reader = MessageReader(MAX_PLAINTEXT_BYTES)
    assert [message for piece in cut(wire, places) for message in reader.feed(piece)] == messages
    assert reader.held == 0


@quick
@given(st.binary(max_size=300), cuts)
def test_any_bytes_give_messages_that_spell_them_or_a_protocol_error(data, places):
    reader, messages = MessageReader(200), []
    with suppress(ProtocolError):
        for piece in cut(data, places):
            messages += reader.feed(piece)
    assert data.startswith(b"".join(map(encode_varint_prefixed, messages)))
    assert reader.held <= 200


@quick
@given(payloads)
def test_libsodium_opens_our_records(plaintexts):
    records = Records(OUT, IN)
    for count, plaintext in enumerate(plaintexts):
        record = records.seal(plaintext)
        assert int.from_bytes(record[:2]) == len(record) - 2
        assert sodium_decrypt(record[2:], None, nonce(count), OUT) == plaintext


@quick
@given(payloads, cuts)
def test_we_open_libsodiums_records(plaintexts, places):
    sealed = [sodium_encrypt(text, None, nonce(n), IN) for n, text in enumerate(plaintexts)]
    wire = b"".join(len(record).to_bytes(2) + record for record in sealed)
    records = Records(OUT, IN)
    assert [text for piece in cut(wire, places) for text in records.open(piece)] == plaintexts


def test_a_changed_or_replayed_record_is_refused():
    record = Records(IN, OUT).seal(b"pay 5")
    for at in range(2, len(record)):
        with pytest.raises(ProtocolError):
            Records(OUT, IN).open(record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :])
    with pytest.raises(ProtocolError):
        Records(OUT, IN).open(record * 2)


@quick
@given(st.binary(max_size=120))
def test_no_made_up_handshake_payload_authenticates(payload):
    for prefix in (b"", b"\x0a\x24\x08\x01\x12\x20"):
        with pytest.raises(ProtocolError):
            Identity.authenticate(prefix + payload, bytes(32))


@quick
@given(st.lists(st.binary(max_size=20), max_size=20), st.binary(max_size=10), cuts)
def test_negotiation_confirms_only_what_is_supported(lines, noise, places):
    offers = [multistream.HEADER.encode(), *lines]
    wire = b"".join(encode_varint_prefixed(line + b"\n") for line in offers) + noise
    inbox, answers = bytearray(), []
    steps = multistream.choose(inbox, answers.append, {"/supported/by/this/test"})
    with suppress(ProtocolError):
        for piece in cut(wire, places):
            inbox += piece
            next(steps)
    assert answers[1:][: len(lines)] == [b"\x03na\n"] * min(len(lines), multistream.MAX_PROPOSALS)


class RecordingCarrier:
    writable = True

    def __init__(self):
        self.received = {}
        self.answers = []
        self.write = self.write_control = self.answers.append

    def channel_opened(self, channel):
        channel.on_data = self.received.setdefault(channel.id, bytearray()).extend

    def channel_removed(self, channel):
        pass

    def peer_goes_away(self, code):
        pass


async def outcome_of(pieces):
    carrier = RecordingCarrier()
    session = yamux.Session(carrier, initiator=False)
    try:
        for piece in pieces:
            session.receive(piece)
    except ProtocolError as error:
        return carrier.received, carrier.answers, str(error)
    return carrier.received, carrier.answers, sorted(session.channels)


@quick
@given(st.lists(st.tuples(st.sampled_from([1, 3, 5]), st.binary(max_size=30)), max_size=8), cuts)
def test_interleaved_yamux_streams_survive_any_cuts(writes, places):
    expected, wire = {}, b""
    for id, data in writes:
        flags = 0 if id in expected else yamux.SYN
        wire += yamux.HEADER.pack(0, yamux.DATA, flags, id, len(data)) + data
        expected[id] = expected.get(id, b"") + data
    assert asyncio.run(outcome_of(cut(wire, places)))[0] == expected


frames = st.builds(
    lambda kind, flags, id, data: (
        yamux.HEADER.pack(0, kind, flags, id, len(data)) + data * (not kind)
    ),
    st.integers(0, 3),
    st.sampled_from([0, 0, 1, 1, 1, 2, 4, 5, 8, 9, 15]),
    st.sampled_from([0, 1, 1, 1, 2, 3, 3, 3]),
    st.binary(max_size=10),
)


@quick
@given(st.lists(frames, max_size=10), st.binary(max_size=20))
def test_any_yamux_frames_mean_the_same_whole_or_byte_by_byte(frames, noise):
    wire = b"".join(frames) + noise
    whole = asyncio.run(outcome_of([wire]))
    assert asyncio.run(outcome_of(cut(wire, range(len(wire))))) == whole
