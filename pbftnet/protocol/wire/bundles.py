"""A bundle is one client's requests under one signature; a batch is the bundles of one slot."""

from collections.abc import Mapping
from enum import IntEnum
from functools import cached_property
from hmac import compare_digest
from typing import Annotated

from blake3 import blake3
from msgspec import Meta, field, structs

from pbftnet.protocol.limits import (
    MAX_BATCH_BUNDLES,
    MAX_BATCH_BYTES,
    MAX_BUNDLE_BYTES,
    MAX_BUNDLE_REQUESTS,
)
from pbftnet.protocol.wire.certificates import Certificate, Signer
from pbftnet.protocol.wire.committee import MAX_MEMBERS
from pbftnet.protocol.wire.encoding import (
    Count,
    Name,
    PublicKey,
    Signature,
    Wire,
    digest_of,
    encode,
)

SessionId = Annotated[bytes, Meta(min_length=16, max_length=16)]
Tag = Annotated[bytes, Meta(min_length=16, max_length=16)]
RequestCount = Annotated[int, Meta(ge=1, le=MAX_BUNDLE_REQUESTS)]
Caller = tuple[bytes, bytes]
"""A client's public key, and one of its sessions."""


class Mode(IntEnum):
    EXECUTE = 0
    QUERY = 1
    APPROVE = 2


class Bundle(Wire, tag=20, dict=True):
    client: PublicKey
    session: SessionId
    first: Count
    """The number of its first request. A session numbers its requests without gaps."""
    count: RequestCount
    acknowledged: Count
    """The client wants no reply below this number any more."""
    first_sent_after: Count
    """A sequence number that had been executed before these requests were first sent."""
    mode: Mode
    idempotency_keys: Annotated[dict[Count, Name], Meta(max_length=MAX_BUNDLE_REQUESTS)]
    endorsement: Certificate | None
    body: bytes
    signature: Signature = bytes(64)
    tags: Annotated[dict[Count, Tag], Meta(max_length=MAX_MEMBERS)] = field(default_factory=dict)
    """For each member, a MAC that spares it the signature. No digest or size covers these."""

    def __post_init__(self) -> None:
        if self.acknowledged > self.first:
            raise ValueError("a bundle acknowledges its own requests")
        if self.size > MAX_BUNDLE_BYTES:
            raise ValueError("a bundle is past the size limit")

    @property
    def caller(self) -> Caller:
        return self.client, self.session

    @property
    def size(self) -> int:
        size = 160 + len(self.body)
        if self.idempotency_keys or self.endorsement:
            size += len(encode((self.idempotency_keys, self.endorsement)))
        return size

    @cached_property
    def digest(self) -> bytes:
        hasher = blake3(encode(structs.astuple(self)[:-3]))
        return hasher.update(self.body).digest()

    def signed(self, committee: bytes, signer: Signer, keys: Mapping[int, bytes] = {}) -> Bundle:
        """`keys` are those that the session has given each member."""
        tags = {member: self._tag(key) for member, key in keys.items()}
        return structs.replace(self, signature=signer.sign(self._statement(committee)), tags=tags)

    def is_tagged_for(self, member: int, key: bytes) -> bool:
        return compare_digest(self.tags.get(member, b""), self._tag(key))

    def is_authentic(self, committee: bytes, signer: Signer) -> bool:
        return signer.verify(self.client, self._statement(committee), self.signature)

    def _tag(self, key: bytes) -> bytes:
        return blake3(self.digest, key=key).digest(16)

    def _statement(self, committee: bytes) -> bytes:
        return b"pbftnet/bundle/1" + committee + self.digest


class Batch(Wire, dict=True):
    timestamp_ms: Count
    bundles: Annotated[tuple[Bundle, ...], Meta(max_length=MAX_BATCH_BUNDLES)]

    def __post_init__(self) -> None:
        if self.size > MAX_BATCH_BYTES:
            raise ValueError("a batch is past the size limit")

    @cached_property
    def size(self) -> int:
        return sum([bundle.size for bundle in self.bundles])

    @cached_property
    def digest(self) -> bytes:
        signed = [bundle.digest + bundle.signature for bundle in self.bundles]
        return digest_of("batch", self.timestamp_ms, signed)


NULL_BATCH = Batch(0, ())
"""What a new view puts in a slot where nothing was prepared."""


def endorsed_digest(client: bytes, mode: Mode, body: bytes) -> bytes:
    return digest_of("endorsement", client, mode, body)
