"""Sealed files and their keys, without a network."""

import hashlib
import hmac

import msgpack
import pytest
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

import pbftnet
from pbftnet_chain import ChainKey
from pbftnet_chain.sealing import (
    BadSeal,
    FileKey,
    Label,
    SealedFile,
    SealingKey,
    max_sealed_bytes,
    member_keys,
    publishers_key,
    seal,
    seal_initial_model,
)
from pbftnet_chain.sealing.files import CHUNK_BYTES, MAGIC

LABEL = Label("update", 1, "0xTask", "0xAuthor", 3)
KEY = FileKey(LABEL, bytes(range(32)))
READER = SealingKey(b"r" * 32)
SMALL = seal(b"content", KEY, [READER.public])


def committee_of(keys):
    members = tuple(pbftnet.Member(id, key.public_key, "") for id, key in enumerate(keys))
    return pbftnet.Committee(bytes(32), members)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1])
def test_every_member_of_the_largest_committee_opens_a_file_and_nobody_else(size):
    keys, content = [pbftnet.Key.generate() for _ in range(64)], b"x" * size
    data = seal(content, KEY, member_keys(committee_of(keys)).values())
    file = SealedFile(data)
    assert {file.key_for(SealingKey.of_member(key)) for key in keys} == {KEY}
    assert file.open(KEY) == content and len(data) <= max_sealed_bytes(size)
    assert file.key_for(READER) is None and b"x" * 16 not in data


def test_a_program_written_from_the_specification_opens_a_file():
    def derive(secret, purpose):
        extracted = hmac.digest(b"pbftnet/seal/1", secret, "sha256")
        return hmac.digest(extracted, purpose + b"\1", "sha256")

    content = bytes(262_144) + b"end"
    data = seal(content, KEY, [READER.public])
    assert data[:17] == b"pbftnet sealed 1\n"
    end = 19 + int.from_bytes(data[17:19])
    (label, commitment), salt, wraps = msgpack.unpackb(data[19:end])
    assert label == ["update", 1, "0xTask", "0xAuthor", 3, b""]
    suite = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    private = X25519PrivateKey.from_private_bytes(b"r" * 32)
    key = suite.decrypt(wraps[READER.public], private, b"pbftnet/seal/1/wrap" + commitment)
    assert commitment == derive(key, b"commitment" + msgpack.packb(label))
    assert salt == hmac.digest(derive(key, b"salt"), content, "sha256")
    cipher = AESGCM(derive(key, b"content" + hashlib.sha256(data[:end]).digest()))
    first, last = data[end : end + 262_160], data[end + 262_160 :]
    opened = cipher.decrypt(bytes(12), first, None) + cipher.decrypt(
        bytes(10) + b"\1\1", last, None
    )
    assert opened == content


def test_one_key_seals_equal_content_alike_and_other_content_under_another_keystream():
    zeros, again, other = (seal(each, KEY) for each in (bytes(64), bytes(64), bytes(63) + b"!"))
    assert zeros == again and zeros[-80:-64] != other[-80:-64]


def test_no_byte_can_change_and_no_end_can_go():
    flipped = (SMALL[:at] + bytes([SMALL[at] ^ 1]) + SMALL[at + 1 :] for at in range(len(SMALL)))
    for data in (*flipped, *(SMALL[:end] for end in range(len(SMALL))), SMALL + b"\0"):
        with pytest.raises(BadSeal):
            SealedFile(data).open(KEY)


def test_whole_chunks_cannot_be_swapped_or_dropped():
    data, size = seal(bytes(3 * CHUNK_BYTES), KEY), CHUNK_BYTES + 16
    header, (a, b, c) = data[: -3 * size], (data[-n * size :][:size] for n in (3, 2, 1))
    assert SealedFile(header + a + b + c).open(KEY)
    for body in (b + a + c, a + b, a + c):
        with pytest.raises(BadSeal, match="truncated or altered"):
            SealedFile(header + body).open(KEY)


def test_a_key_fits_only_its_own_lock():
    [wrap] = KEY.wrap_for([READER.public]).values()
    assert READER.unwrap(KEY.lock, wrap) == KEY
    stolen = type(KEY.lock)(Label("update", 1, "0xTask", "0xThief", 3), KEY.lock.commitment)
    assert READER.unwrap(stolen, wrap) is None and stolen.key_from(KEY.secret) is None
    assert KEY.lock.key_from(bytes(32)) is None


def test_unusable_public_keys_and_wraps_are_passed_over():
    assert list(KEY.wrap_for([bytes(32), b"\1" + bytes(31), b"short", READER.public])) == [
        READER.public
    ]
    assert [READER.unwrap(KEY.lock, wrap) for wrap in (None, b"", bytes(80), b"x" * 80)] == [
        None
    ] * 4
    assert not member_keys(pbftnet.Committee(bytes(32), (pbftnet.Member(0, bytes(32), ""),)))


def test_only_the_publisher_derives_a_tasks_key_and_each_task_has_its_own():
    publisher, member = ChainKey.generate(), pbftnet.Key.generate()
    place = {"chain_id": 1, "meta": "0xMeta", "committee": committee_of([member])}
    first, second = (
        SealedFile(seal_initial_model(b"weights", publisher=publisher, **place)) for _ in range(2)
    )
    key = publishers_key(publisher, first.lock.label)
    assert first.open(key) == b"weights" and first.key_for(SealingKey.of_member(member)) == key
    assert second.lock.key_from(key.secret) is None
    assert publishers_key(ChainKey.generate(), first.lock.label).lock != first.lock
    assert key.secret.hex() not in repr(key) and repr(key.secret) not in repr(key)


@given(st.binary(max_size=200) | st.just(b"\x93" + b"\x91" * 9000))
def test_any_header_is_refused_with_a_reason(fields):
    with pytest.raises(BadSeal):
        SealedFile(MAGIC + len(fields).to_bytes(2) + fields).open(KEY)
