"""A client's calls that have not been sent, grouped as they will travel."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Mode
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.messages import Cause, Failure
from pbftnet.protocol.wire.values import decode_values, join_values


@dataclass(slots=True)
class Calls:
    """Calls of one kind that travel together. A token is whatever the caller knows a call by."""

    mode: Mode = Mode.EXECUTE
    endorsement: Certificate | None = None
    tokens: list[Any] = field(default_factory=list)
    requests: list[bytes] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)
    size: int = 0

    def only(self, positions: Sequence[int]) -> Calls:
        keys = {new: self.keys[old] for new, old in enumerate(positions) if old in self.keys}
        tokens = [self.tokens[i] for i in positions]
        requests = [self.requests[i] for i in positions]
        return Calls(self.mode, self.endorsement, tokens, requests, keys, sum(map(len, requests)))

    def without_first(self, count: int) -> Calls:
        return self.only(range(count, len(self.tokens)))


class CallQueue(deque[Calls]):
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits

    def add(
        self,
        token: Any,
        request: bytes,
        key: str | None = None,
        mode: Mode = Mode.EXECUTE,
        endorsement: Certificate | None = None,
    ) -> None:
        calls = self[-1] if self else None
        if (
            calls is None
            or calls.size + len(request) > self._limits.bundle_bytes
            or len(calls.tokens) >= self._limits.bundle_requests
            or calls.mode is not mode
            or calls.endorsement is not None
            or endorsement is not None
        ):
            calls = Calls(mode, endorsement)
            self.append(calls)
        if key is not None:
            calls.keys[len(calls.tokens)] = key
        calls.size += len(request)
        calls.tokens.append(token)
        calls.requests.append(request)

    def abandon(self, is_abandoned: Callable[[Any], bool]) -> None:
        queued = list(self)
        self.clear()
        for calls in queued:
            for position, token in enumerate(calls.tokens):
                if not is_abandoned(token):
                    request, key = calls.requests[position], calls.keys.get(position)
                    self.add(token, request, key, calls.mode, calls.endorsement)


def flaw_in(requests: list[bytes]) -> Failure | None:
    """Why replicas would refuse a bundle of these."""
    try:
        decode_values(join_values(requests), len(requests))
    except ValueError as error:
        return Failure(Cause.REFUSED, f"the request was not sent: {str(error) or 'it is too deep'}")
    return None
