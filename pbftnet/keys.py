"""Ed25519 keys, which sign protocol messages and identify libp2p peers, and their files."""

import os
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from nacl.bindings import (
    crypto_sign,
    crypto_sign_ed25519_sk_to_curve25519,
    crypto_sign_open,
    crypto_sign_seed_keypair,
)
from nacl.exceptions import BadSignatureError

from pbftnet.errors import ConfigError
from pbftnet.files import shortage, write_atomically
from pbftnet.protocol.wire.certificates import Signer

KEY_BYTES = 32
SIGNATURE_BYTES = 64
MAX_KEY_FILE_BYTES = 16 * 1024


class Key:
    """A private key. `Key(seed)` derives it from 32 secret bytes."""

    __slots__ = ("_secret", "public_key")

    def __init__(self, seed: bytes) -> None:
        self.public_key, self._secret = crypto_sign_seed_keypair(seed)

    @classmethod
    def generate(cls) -> Self:
        """A new random key."""
        return cls(os.urandom(KEY_BYTES))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a key file."""
        try:
            with Path(path).open("rb") as file:
                pem = file.read(MAX_KEY_FILE_BYTES)
        except OSError as error:
            raise shortage(error) or ConfigError(
                f"cannot read the key {path}: {error.strerror}. "
                "Check the path, or make a key with `pbftnet keygen`."
            ) from error
        try:
            private = serialization.load_pem_private_key(pem, password=None)
        except ValueError, TypeError, UnsupportedAlgorithm:
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise ConfigError(
                f"{path} is not an unencrypted Ed25519 private key in PEM form. "
                "Use a file made by `pbftnet init` or `pbftnet keygen`."
            )
        return cls(private.private_bytes_raw())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new PKCS#8 file that only its owner can read. An existing file is left alone."""
        pem = Ed25519PrivateKey.from_private_bytes(self._secret[:KEY_BYTES]).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        path = Path(path)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, pem, mode=0o600, replace=False)
        except FileExistsError as error:
            raise ConfigError(
                f"{path} exists, and a key is never overwritten. Move it or choose another name."
            ) from error
        except OSError as error:
            raise ConfigError(f"cannot write the key {path}: {error.strerror}.") from error

    def sign(self, data: bytes) -> bytes:
        """An Ed25519 signature, which `public_key` verifies."""
        return crypto_sign(data, self._secret)[:SIGNATURE_BYTES]

    def exchange_secret(self) -> bytes:
        """This key as an X25519 secret, which opens what was sealed to its public key."""
        return crypto_sign_ed25519_sk_to_curve25519(self._secret)

    def __repr__(self) -> str:
        return f"<Key {self.public_key.hex()}>"


def verify(public_key: bytes, data: bytes, signature: bytes) -> bool:
    """Whether the Ed25519 key signed exactly this data."""
    # The binding checks neither length, and would read past the end of a short key.
    if len(public_key) != KEY_BYTES or len(signature) != SIGNATURE_BYTES:
        return False
    try:
        crypto_sign_open(signature + data, public_key)
    except BadSignatureError:
        return False
    return True


def signer_of(key: Key) -> Signer:
    return Signer(key.public_key, key.sign, verify)
