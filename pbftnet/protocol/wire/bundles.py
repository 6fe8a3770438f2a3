"""A bundle is one client's requests under one signature; a batch is the bundles of one slot."""

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from hmac import compare_digest
from typing import Annotated

from blake3 import blake3
from msgspec import Meta, structs

from pbftnet.protocol.limits import (
    MAX_BATCH_BUNDLES,
    MAX_BATCH_BYTES,
    MAX_BUNDLE_BYTES,
    MAX_BUNDLE_REQUESTS,
)
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary, Signer
from pbftnet.protocol.wire.committee import MAX_MEMBERS
from pbftnet.protocol.wire.encoding import (
    MAC_BYTES,
    Count,
    Name,
    PublicKey,
    Signature,
    Wire,
    digest_of,
    encode,
    mac,
)

SessionId = Annotated[bytes, Meta(min_length=16, max_length=16)]
Macs = Annotated[bytes, Meta(max_length=MAC_BYTES * MAX_MEMBERS)]
"""One for each member, in their order."""
_FormatOneTags = Annotated[
    dict[Count, Annotated[bytes, Meta(max_length=MAC_BYTES)]], Meta(max_length=MAX_MEMBERS)
]
RequestCount = Annotated[int, Meta(ge=1, le=MAX_BUNDLE_REQUESTS)]
Caller = tuple[bytes, bytes]
"""A client's public key, and one of its sessions."""


class Mode(IntEnum):
    EXECUTE = 0
    QUERY = 1
    APPROVE = 2
    SNAPSHOT = 3
    """A member asks for a certified snapshot of the present state."""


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
    body: Annotated[bytes, Meta(max_length=MAX_BUNDLE_BYTES)]
    signature: Signature = bytes(64)
    tags: Macs | _FormatOneTags = b""
    """For each member, a MAC that spares it the signature. No digest covers these."""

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
        """Without the tags, in which replicas' copies may differ."""
        size = 160 + len(self.body)
        if self.idempotency_keys or self.endorsement:
            size += len(encode((self.idempotency_keys, self.endorsement)))
        return size

    @property
    def weight(self) -> int:
        """The work of ordering it, in bytes. A full batch of any kind weighs about 1 MiB."""
        return MAC_BYTES * MAX_MEMBERS + self.size + 256 * self.count

    @cached_property
    def digest(self) -> bytes:
        hasher = blake3(encode(structs.astuple(self)[:-3]))
        return hasher.update(self.body).digest()

    def signed(self, committee: bytes, signer: Signer, keys: Iterable[bytes] = ()) -> Bundle:
        """`keys` are those that the session has given the members, in their order."""
        signature = signer.sign(self._statement(committee))
        tagged = self.digest + signature
        tags = b"".join([mac(key, tagged) for key in keys])
        return structs.replace(self, signature=signature, tags=tags)

    def is_tagged_for(self, position: int, key: bytes) -> bool:
        return type(self.tags) is bytes and compare_digest(
            mac_at(self.tags, position), mac(key, self.digest + self.signature)
        )

    def is_authentic(self, committee: bytes, signer: Signer) -> bool:
        return signer.verify(self.client, self._statement(committee), self.signature)

    def _statement(self, committee: bytes) -> bytes:
        return b"pbftnet/bundle/1" + committee + self.digest


class Batch(Wire, dict=True):
    timestamp_ms: Count
    bundles: Annotated[tuple[Bundle, ...], Meta(max_length=MAX_BATCH_BUNDLES)]
    version: Count = 0
    """The newest version of its primary's application; 0 in a batch of format 1."""

    def __post_init__(self) -> None:
        if self.size > MAX_BATCH_BYTES:
            raise ValueError("a batch is past the size limit")

    @cached_property
    def size(self) -> int:
        return sum([bundle.size for bundle in self.bundles])

    @cached_property
    def digest(self) -> bytes:
        signed = [bundle.digest + bundle.signature for bundle in self.bundles]
        version = [self.version] if self.version else []
        return digest_of("batch", self.timestamp_ms, signed, *version)


NULL_BATCH = Batch(0, ())
"""What a new view puts in a slot where nothing was prepared."""


def mac_at(macs: bytes, position: int) -> bytes:
    return macs[MAC_BYTES * position : MAC_BYTES * (position + 1)]


def is_decided(batch: Batch, certificate: Certificate, notary: Notary) -> bool:
    """By a quorum's commits, or by the prepares of every member.

    View-changes of format 1 do not say what was accepted, so only commits decide its batches.
    """
    everyone = len(notary.committee.members)
    return certificate.digest == batch.digest and (
        notary.is_valid(certificate, Kind.COMMIT)
        or (batch.version > 0 and notary.is_valid(certificate, Kind.PREPARE, everyone))
    )


def endorsed_digest(client: bytes, mode: Mode, body: bytes) -> bytes:
    return digest_of("endorsement", client, mode, body)
