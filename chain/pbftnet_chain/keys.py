"""Chain keys, in a plain file that only its owner can read or in a standard encrypted keystore."""

import json
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Self

import eth_keys
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from eth_account import Account
from eth_keys.exceptions import BadSignature
from eth_utils import ValidationError

from pbftnet import Config, ConfigError, write_atomically
from pbftnet_chain.signing import OpenSslBackend

FORMAT = 1
MAX_KEY_FILE_BYTES = 16 * 1024
PASSWORD_VARIABLE = "PBFTNET_KEYSTORE_PASSWORD"
# `ecrecover` numbers the two recovery ids from 27.
RECOVERY_OFFSET = 27


class PasswordNeeded(ConfigError):
    """The key file is encrypted, and no password was given."""


class ChainKey:
    def __init__(self, secret: bytes) -> None:
        self._key = eth_keys.keys.PrivateKey(secret, OpenSslBackend())
        self.address: str = self._key.public_key.to_checksum_address()

    def __repr__(self) -> str:
        return f"ChainKey({self.address})"

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    @classmethod
    def load(cls, path: str | os.PathLike[str], password: str | None = None) -> Self:
        """A keystore's password is `password`, or else $PBFTNET_KEYSTORE_PASSWORD."""
        if re.fullmatch(r"(0x)?[0-9a-fA-F]{64}", str(path)):
            raise ConfigError("give the path of a key file, never the key itself.")
        try:
            with Path(path).open("rb") as file:
                content = json.loads(file.read(MAX_KEY_FILE_BYTES))
            if "private_key" not in content:
                return cls(_decrypt(path, content, password))
            if content["format"] != FORMAT:
                raise ConfigError(f"{path} is from a later pbftnet. Upgrade to use it.")
            return cls(bytes.fromhex(content["private_key"]))
        except OSError as error:
            raise ConfigError(f"cannot read the chain key {path}: {error.strerror}.") from error
        except ValueError, TypeError, KeyError, RecursionError, ValidationError:
            # The cause could quote the file.
            raise ConfigError(f"{path} is neither a chain key nor a version 3 keystore.") from None

    def save(self, path: str | os.PathLike[str], password: str | None = None) -> None:
        """With a password, write a version 3 keystore. Never overwrites."""
        content: object
        if password is None:
            secret = self._key.to_bytes().hex()
            content = {"format": FORMAT, "address": self.address, "private_key": secret}
        else:
            content = Account.encrypt(self._key.to_bytes(), password)
        try:
            Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(Path(path), json.dumps(content).encode(), mode=0o600, replace=False)
        except FileExistsError as error:
            raise ConfigError(f"{path} exists already, and keys are never overwritten.") from error
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}.") from error

    def sign(self, digest: bytes) -> bytes:
        """65 bytes: r, s and v. The same digest always gives the same signature."""
        signature: bytes = self._key.sign_msg_hash(digest).to_bytes()
        return signature[:64] + bytes([signature[64] + RECOVERY_OFFSET])

    def derive(self, label: bytes) -> bytes:
        """32 secret bytes for another purpose, which reveal nothing of this key."""
        return HKDF(SHA256(), 32, salt=b"pbftnet/derive/1", info=label).derive(self._key.to_bytes())

    def sign_transaction(self, fields: dict[str, int | str | bytes]) -> bytes:
        return bytes(Account.sign_transaction(fields, self._key).raw_transaction)


Loader = Callable[[Path], ChainKey]


def recover(digest: bytes, signature: object) -> str | None:
    """The signer's address as a contract would find it, or None if that is no signature."""
    if not isinstance(signature, bytes) or len(signature) != 65 or signature[64] not in (27, 28):
        return None
    try:
        parsed = eth_keys.keys.Signature(signature[:64] + bytes([signature[64] - RECOVERY_OFFSET]))
        return str(parsed.recover_public_key_from_msg_hash(digest).to_checksum_address())
    except BadSignature, ValidationError, ValueError:
        return None


def member_key_path(config: Config, id: int) -> Path:
    return config.node_key_path(id).with_suffix(".chain.json")


def create_key(path: str | os.PathLike[str], password: str | None = None) -> str:
    """Make a chain key and give its address. A password, or the variable, encrypts it."""
    key = ChainKey.generate()
    key.save(path, password or os.environ.get(PASSWORD_VARIABLE) or None)
    return key.address


def load_member_key(config: Config, id: int, load: Loader = ChainKey.load) -> ChainKey:
    path = member_key_path(config, id)
    key = load(path)
    member = config.committee.by_id.get(id)
    if member and member.account and member.account.lower() != key.address.lower():
        raise ConfigError(
            f"{path} is the key of {key.address}, but member {id}'s account is {member.account}."
        )
    return key


def _decrypt(path: object, keystore: dict[str, object], password: str | None) -> bytes:
    if keystore["version"] != 3:
        raise ValueError
    if password is None:
        password = os.environ.get(PASSWORD_VARIABLE)
    if password is None:
        raise PasswordNeeded(f"{path} is encrypted. Put its password in ${PASSWORD_VARIABLE}.")
    try:
        return bytes(Account.decrypt(keystore, password))
    except ValueError:
        raise ConfigError(f"the password does not open {path}.") from None
