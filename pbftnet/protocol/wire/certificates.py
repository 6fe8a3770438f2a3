"""Signed votes, and the certificates that a quorum of them makes."""

import struct
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta

from pbftnet.protocol.wire.committee import MAX_MEMBERS, Committee
from pbftnet.protocol.wire.encoding import Count, Digest, Signature, Wire

_STATEMENT = struct.Struct(">14s32sBQQQ32s").pack
_REMEMBERED_SIGNATURES = 16_384


class Signer(NamedTuple):
    public_key: bytes
    sign: Callable[[bytes], bytes]
    verify: Callable[[bytes, bytes, bytes], bool]
    """Takes the public key, the data and the signature."""


class Kind(IntEnum):
    PREPARE = 1
    COMMIT = 2
    CHECKPOINT = 3
    VIEW_CHANGE = 4
    NEW_VIEW = 5
    ENDORSEMENT = 6
    SUSPICION = 7


class Vote(Wire):
    """What every signed message between replicas starts with."""

    kind: ClassVar[Kind]
    epoch: Count
    view: Count
    sequence: Count
    digest: Digest
    signer: Count
    signature: Signature


class Certificate(Wire):
    """One statement under the signatures of a quorum, or of every member."""

    kind: Kind
    epoch: Count
    view: Count
    sequence: Count
    digest: Digest
    signatures: Annotated[tuple[tuple[Count, Signature], ...], Meta(max_length=MAX_MEMBERS)]


def statement(
    committee: bytes, kind: Kind, epoch: int, view: int, sequence: int, digest: bytes
) -> bytes:
    """The bytes that are signed. They bind a vote to its whole context."""
    return _STATEMENT(b"pbftnet/vote/1", committee, kind, epoch, view, sequence, digest)


class Notary:
    """Signs and checks the votes of one epoch."""

    def __init__(self, committee: Committee, signer: Signer) -> None:
        self.committee = committee
        self._signer = signer
        # A view change shows the same signatures many times over.
        self._verified: set[tuple[int, bytes, bytes]] = set()

    def sign[V: Vote](
        self, kind: type[V], view: int, sequence: int, digest: bytes, *content: Any
    ) -> V:
        committee = self.committee
        signer = committee.by_key[self._signer.public_key].id
        data = statement(committee.id, kind.kind, committee.epoch, view, sequence, digest)
        signature = self._signer.sign(data)
        self._remember((signer, data, signature))
        return kind(committee.epoch, view, sequence, digest, signer, signature, *content)

    def is_authentic(self, vote: Vote) -> bool:
        return self._all_signed(vote, [(vote.signer, vote.signature)])

    def is_valid(self, certificate: Certificate, kind: Kind, needed: int = 0) -> bool:
        """`needed` is the number of signatures, if it is not a quorum."""
        signatures = certificate.signatures
        return (
            certificate.kind == kind
            and len(dict(signatures)) == len(signatures) == (needed or self.committee.quorum)
            and self._all_signed(certificate, signatures)
        )

    def _all_signed(
        self, claim: Vote | Certificate, signatures: Iterable[tuple[int, bytes]]
    ) -> bool:
        committee = self.committee
        if claim.epoch != committee.epoch:
            return False
        data = statement(
            committee.id, claim.kind, claim.epoch, claim.view, claim.sequence, claim.digest
        )
        for signer, signature in signatures:
            if (signer, data, signature) not in self._verified:
                member = committee.by_id.get(signer)
                if member is None or not self._signer.verify(member.public_key, data, signature):
                    return False
                self._remember((signer, data, signature))
        return True

    def _remember(self, signed: tuple[int, bytes, bytes]) -> None:
        if len(self._verified) >= _REMEMBERED_SIGNATURES:
            self._verified.clear()
        self._verified.add(signed)


class VoteSet[V: Vote]:
    """Each member's latest vote on one question.

    A vote comes from its signer's own stream, so its signature is checked only when it would
    complete a certificate.
    """

    __slots__ = ("votes",)

    def __init__(self) -> None:
        self.votes: dict[int, V] = {}

    def add(self, vote: V) -> V | None:
        """Returns the signer's standing vote, if the new one does not replace it."""
        standing = self.votes.get(vote.signer)
        if standing is not None and standing.view >= vote.view:
            return standing
        self.votes[vote.signer] = vote
        return None

    def matching(self, like: V) -> list[V]:
        view, digest = like.view, like.digest
        return [v for v in self.votes.values() if v.digest == digest and v.view == view]

    def certify(self, notary: Notary, like: V, needed: int = 0) -> Certificate | None:
        """A certificate for the statement of `like`, if a quorum, or `needed`, have made it."""
        quorum = needed or notary.committee.quorum
        if len(self.votes) < quorum:
            return None
        matching = self.matching(like)
        if len(matching) < quorum:
            return None
        signatures = []
        for vote in matching:
            if not notary.is_authentic(vote):
                del self.votes[vote.signer]
                continue
            signatures.append((vote.signer, vote.signature))
            if len(signatures) == quorum:
                return Certificate(
                    like.kind, like.epoch, like.view, like.sequence, like.digest, tuple(signatures)
                )
        return None
