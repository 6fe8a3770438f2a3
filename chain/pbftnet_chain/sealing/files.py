"""A sealed file: a public header, then the content in chunks of AES-256-GCM."""

import hashlib
import hmac
import io
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pbftnet_chain.sealing.keys import BadSeal, Bytes32, FileKey, Lock, SealingKey

MAGIC = b"pbftnet sealed 1\n"
CHUNK_BYTES = 256 * 1024
MAX_HEADER_BYTES = 16 * 1024
"""With the magic. The wraps of the largest committee take half of it."""

_TAG_BYTES = 16
_FIELDS_START = len(MAGIC) + 2


class _Header(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    lock: Lock
    salt: Bytes32
    wraps: dict[bytes, bytes]


def is_sealed(data: bytes) -> bool:
    """False for the plain files of pbftnet 0.1."""
    return data.startswith(MAGIC)


def max_sealed_bytes(content_bytes: int) -> int:
    """No sealed file with that much content is larger."""
    return MAX_HEADER_BYTES + content_bytes + _TAG_BYTES * (content_bytes // CHUNK_BYTES + 1)


def seal(content: bytes, key: FileKey, readers: Iterable[bytes] = ()) -> bytes:
    """The file that `readers`, and whoever else has `key`, can open.

    With no readers, the same content and key always give the same bytes, as members need.
    """
    # The salt gives each content its own cipher key, so no nonce is used twice.
    salt = hmac.digest(key.subkey(b"salt"), content, "sha256")
    fields = msgspec.msgpack.encode(_Header(key.lock, salt, key.wrap_for(readers)))
    header = MAGIC + len(fields).to_bytes(2) + fields
    cipher, file = _cipher(key, header), io.BytesIO()
    file.write(header)
    for nonce, chunk in _chunks(memoryview(content), CHUNK_BYTES):
        file.write(cipher.encrypt(nonce, chunk, None))
    return file.getvalue()


class SealedFile:
    """A stranger's file, whose header has been read. Raises `BadSeal`."""

    def __init__(self, data: bytes) -> None:
        if not is_sealed(data):
            raise BadSeal("the file is not sealed")
        end = _FIELDS_START + int.from_bytes(data[len(MAGIC) : _FIELDS_START])
        if end > min(len(data), MAX_HEADER_BYTES):
            raise BadSeal("the sealed file's header is truncated or too long")
        try:
            header = msgspec.msgpack.decode(data[_FIELDS_START:end], type=_Header)
        except msgspec.DecodeError, UnicodeError:
            raise BadSeal("the sealed file's header is malformed") from None
        self.lock = header.lock
        self.wraps = header.wraps
        self._header = data[:end]
        self._body = memoryview(data)[end:]

    def key_for(self, reader: SealingKey) -> FileKey | None:
        """The key, if the header has a sound wrap of it for `reader`."""
        return reader.unwrap(self.lock, self.wraps.get(reader.public))

    def open(self, key: FileKey) -> bytes:
        content = io.BytesIO()
        self.open_into(content, key)
        return content.getvalue()

    def open_into(self, output: IO[bytes], key: FileKey) -> None:
        """Write the content. If this raises, what was written must not be used."""
        if key.lock != self.lock:
            raise BadSeal("the file is sealed under another key")
        cipher = _cipher(key, self._header)
        try:
            for nonce, chunk in _chunks(self._body, CHUNK_BYTES + _TAG_BYTES):
                output.write(cipher.decrypt(nonce, chunk, None))
        except InvalidTag:
            raise BadSeal("the sealed file is truncated or altered") from None


def _cipher(key: FileKey, header: bytes) -> AESGCM:
    return AESGCM(key.subkey(b"content" + hashlib.sha256(header).digest()))


def _chunks(data: memoryview, size: int) -> Iterator[tuple[bytes, memoryview]]:
    """Each with its nonce, which marks the last, so that none can be moved or cut off."""
    starts = range(0, len(data) or 1, size)
    for index, start in enumerate(starts):
        yield index.to_bytes(11) + bytes([start == starts[-1]]), data[start : start + size]
