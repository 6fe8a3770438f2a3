"""A client's side of endorsement: asking every member until a quorum has signed, or cannot."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pbftnet.errors import ProtocolError
from pbftnet.protocol.certificates import Certificate, Tally
from pbftnet.protocol.epochs import Epochs
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.messages import Declined, Endorse, Endorsement


@dataclass(slots=True)
class _Canvass:
    request: Endorse
    tokens: list[Any]
    resend_at: float = 0.0
    endorsements: Tally[Endorsement] = field(default_factory=Tally)
    declined: set[int] = field(default_factory=set)


class Canvasser:
    def __init__(self, epochs: Epochs, limits: Limits) -> None:
        self._epochs = epochs
        self._limits = limits
        self.open: dict[bytes, _Canvass] = {}
        self.finished: list[tuple[list[Any], Certificate | None]] = []
        """Tokens with their endorsement; None where too many members declined."""

    def add(self, token: Any, digest: bytes, request: Endorse) -> None:
        self.open.setdefault(digest, _Canvass(request, [])).tokens.append(token)

    def abandon(self, is_abandoned: Callable[[Any], bool]) -> None:
        for digest, canvass in list(self.open.items()):
            if all(map(is_abandoned, canvass.tokens)):
                del self.open[digest]

    def take_due(self, now: float) -> list[tuple[int, Endorse]]:
        """Whom to ask now, and what."""
        limits, due = self._limits, []
        for canvass in self.open.values():
            if now >= canvass.resend_at:
                size = len(canvass.request.body)
                canvass.resend_at = now + limits.timeout_s + 4 * limits.transfer_s(size)
                for id in self._epochs.current.by_id:
                    if id not in canvass.endorsements.votes and id not in canvass.declined:
                        due.append((id, canvass.request))
        return due

    def hurry(self) -> None:
        for canvass in self.open.values():
            canvass.resend_at = 0.0

    def start_again(self) -> None:
        """Endorsements bind their epoch."""
        self.open = {digest: _Canvass(c.request, c.tokens) for digest, c in self.open.items()}

    def on_verdict(self, member: int, verdict: Endorsement | Declined) -> None:
        canvass, committee = self.open.get(verdict.digest), self._epochs.current
        if canvass is None or verdict.epoch != committee.epoch:
            return
        certificate = None
        if isinstance(verdict, Declined):
            canvass.declined.add(member)
            if len(committee.members) - len(canvass.declined) >= committee.quorum:
                return
        else:
            if (verdict.signer, verdict.view, verdict.sequence) != (member, 0, 0):
                raise ProtocolError("an endorsement is not in its sender's name")
            canvass.endorsements.add(verdict)
            certificate = canvass.endorsements.certify(self._epochs.notary, verdict)
            if certificate is None:
                return
        self.finished.append((self.open.pop(verdict.digest).tokens, certificate))
