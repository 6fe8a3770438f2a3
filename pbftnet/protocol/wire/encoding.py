"""The field types and the hash that all wire and disk structures share."""

from typing import Annotated, dataclass_transform

import msgspec
from blake3 import blake3

from pbftnet.protocol.limits import MAX_NAME_LENGTH, MAX_TEXT_LENGTH

# Far enough below 2^63 that no sum of two counts overflows MessagePack's integers.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
PublicKey = Digest
Signature = Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]

MAC_BYTES = 16

encode = msgspec.msgpack.Encoder().encode


@dataclass_transform(frozen_default=True)
class Wire(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A MessagePack array whose fields are type-checked as it is decoded."""


def hash_bytes(data: bytes) -> bytes:
    return blake3(data).digest()


def digest_of(*fields: object) -> bytes:
    return blake3(encode(fields)).digest()


def mac(key: bytes, data: bytes) -> bytes:
    return blake3(data, key=key).digest(MAC_BYTES)
