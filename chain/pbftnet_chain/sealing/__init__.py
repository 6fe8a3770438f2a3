"""Encrypting the files in the store, so that only their intended readers can open them."""

from pbftnet_chain.sealing.files import SealedFile, is_sealed, max_sealed_bytes, seal
from pbftnet_chain.sealing.keys import (
    WRAP_BYTES,
    BadSeal,
    FileKey,
    Label,
    Lock,
    SealingKey,
    member_keys,
)
from pbftnet_chain.sealing.models import publishers_key, seal_initial_model

__all__ = [
    "WRAP_BYTES",
    "BadSeal",
    "FileKey",
    "Label",
    "Lock",
    "SealedFile",
    "SealingKey",
    "is_sealed",
    "max_sealed_bytes",
    "member_keys",
    "publishers_key",
    "seal",
    "seal_initial_model",
]
