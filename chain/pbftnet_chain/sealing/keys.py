"""The keys of sealed files, and how one party hands such a key to another.

A file is encrypted under a `FileKey`. Its header shows a `Lock`, which that key alone fits. A
*wrap* is the key encrypted with HPKE to one reader's `SealingKey`.
"""

import contextlib
import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from nacl.bindings import crypto_sign_ed25519_pk_to_curve25519
from nacl.exceptions import CryptoError

import pbftnet
from pbftnet_chain.keys import ChainKey

KEY_BYTES = 32
WRAP_BYTES = 80

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_WRAP_INFO = b"pbftnet/seal/1/wrap"

Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
_Address = Annotated[str, msgspec.Meta(max_length=64)]
_Number = Annotated[int, msgspec.Meta(ge=0)]


class BadSeal(pbftnet.PbftnetError):
    """A file is not properly sealed. The text is the same for every reader."""


class Label(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """What a key is for. A key fits under one label only, so it cannot be taken elsewhere."""

    kind: Literal["update", "memory", "model"]
    chain: _Number
    contract: _Address
    """The task's address; for a model, which is sealed before that is known, the meta's."""
    author: _Address = ""
    round: _Number = 0
    nonce: Annotated[bytes, msgspec.Meta(max_length=32)] = b""


class Lock(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A public commitment to one key. Without it, a file could open to two different contents."""

    label: Label
    commitment: Bytes32

    def key_from(self, secret: bytes | None) -> FileKey | None:
        """None unless `secret` is the one that fits."""
        if secret is None or len(secret) != KEY_BYTES:
            return None
        key = FileKey(self.label, secret)
        return key if hmac.compare_digest(key.lock.commitment, self.commitment) else None


@dataclass(frozen=True)
class FileKey:
    """The secret under which one update, one memory, or all of a task's models are sealed."""

    label: Label
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(KEY_BYTES), repr=False)

    @classmethod
    def derived(cls, label: Label, sources: Iterable[Self]) -> Self:
        """The same for all who hold every one of `sources`, and unknown to anyone else."""
        material = b"".join(source.secret for source in sources)
        if not material:
            raise ValueError("a key needs at least one source")
        return cls(label, _hkdf(material, b"derived" + msgspec.msgpack.encode(label)))

    @property
    def lock(self) -> Lock:
        return Lock(self.label, self.subkey(b"commitment" + msgspec.msgpack.encode(self.label)))

    def subkey(self, purpose: bytes) -> bytes:
        return _hkdf(self.secret, purpose)

    def wrap_for(self, readers: Iterable[bytes]) -> dict[bytes, bytes]:
        """A wrap for each of these public keys. One that is no usable key gets none."""
        info, wraps = _WRAP_INFO + self.lock.commitment, {}
        for reader in readers:
            with contextlib.suppress(ValueError):
                public = X25519PublicKey.from_public_bytes(reader)
                wraps[reader] = _HPKE.encrypt(self.secret, public, info)
        return wraps


class SealingKey:
    """A reader's X25519 key. It is derived from a key that the reader already has."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._private.public_key().public_bytes_raw()

    @classmethod
    def of_account(cls, key: ChainKey) -> Self:
        return cls(key.derive(b"sealing key"))

    @classmethod
    def of_member(cls, key: pbftnet.Key) -> Self:
        return cls(key.exchange_secret())

    def unwrap(self, lock: Lock, wrap: bytes | None) -> FileKey | None:
        """None unless `wrap` is for this reader, and holds the key that fits `lock`."""
        if wrap is None or len(wrap) != WRAP_BYTES:
            return None
        try:
            return lock.key_from(_HPKE.decrypt(wrap, self._private, _WRAP_INFO + lock.commitment))
        except InvalidTag, ValueError:
            return None


def member_keys(committee: pbftnet.Committee) -> dict[int, bytes]:
    """Each member's public sealing key, which follows from its public node key."""
    keys = {}
    for member in committee.members:
        with contextlib.suppress(CryptoError):
            keys[member.id] = crypto_sign_ed25519_pk_to_curve25519(member.public_key)
    return keys


def _hkdf(material: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=b"pbftnet/seal/1", info=purpose).derive(material)
