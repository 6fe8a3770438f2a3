"""A client's side of endorsement: asking every member until a quorum has signed, or cannot."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.certificates import Certificate, VoteSet
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import Declined, Endorse, Endorsement


@dataclass(slots=True)
class _Collection:
    request: Endorse
    tokens: list[Any]
    resend_at: float = 0.0
    endorsements: VoteSet[Endorsement] = field(default_factory=VoteSet)
    declined: set[int] = field(default_factory=set)


class EndorsementCollector:
    def __init__(self, epochs: Epochs, limits: Limits) -> None:
        self._epochs = epochs
        self._limits = limits
        self.open: dict[bytes, _Collection] = {}
        self.finished: list[tuple[list[Any], Certificate | None]] = []
        """Tokens with their endorsement; None where too many members declined."""

    def add(self, token: Any, digest: bytes, request: Endorse) -> None:
        self.open.setdefault(digest, _Collection(request, [])).tokens.append(token)

    def abandon(self, is_abandoned: Callable[[Any], bool]) -> None:
        for digest, collection in list(self.open.items()):
            if all(map(is_abandoned, collection.tokens)):
                del self.open[digest]

    def take_due(self, now: float) -> list[tuple[int, Endorse]]:
        """Whom to ask now, and what."""
        limits, due = self._limits, []
        for collection in self.open.values():
            if now >= collection.resend_at:
                size = len(collection.request.body)
                collection.resend_at = now + limits.timeout_s + 4 * limits.transfer_s(size)
                for id in self._epochs.current.by_id:
                    if id not in collection.endorsements.votes and id not in collection.declined:
                        due.append((id, collection.request))
        return due

    def hurry(self) -> None:
        for collection in self.open.values():
            collection.resend_at = 0.0

    def start_again(self) -> None:
        """Endorsements bind their epoch."""
        self.open = {digest: _Collection(c.request, c.tokens) for digest, c in self.open.items()}

    def on_verdict(self, member: int, verdict: Endorsement | Declined) -> None:
        collection, committee = self.open.get(verdict.digest), self._epochs.current
        if collection is None or verdict.epoch != committee.epoch:
            return
        certificate = None
        if isinstance(verdict, Declined):
            collection.declined.add(member)
            if len(committee.members) - len(collection.declined) >= committee.quorum:
                return
        else:
            if (verdict.signer, verdict.view, verdict.sequence) != (member, 0, 0):
                raise ProtocolError("an endorsement is not in its sender's name")
            collection.endorsements.add(verdict)
            certificate = collection.endorsements.certify(self._epochs.notary, verdict)
            if certificate is None:
                return
        self.finished.append((self.open.pop(verdict.digest).tokens, certificate))
