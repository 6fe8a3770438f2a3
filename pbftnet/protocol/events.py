"""What a replica tells the program around it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pbftnet.errors import OutcomeUnknown, PbftnetError
from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.messages import Results, error_of
from pbftnet.protocol.wire.records import Decided
from pbftnet.protocol.wire.values import decode_value


@dataclass(frozen=True)
class ViewEntered:
    """The committee has a new primary."""

    epoch: int
    view: int
    primary: Member
    reason: str


@dataclass(frozen=True)
class EpochStarted:
    """The members have changed."""

    committee: Committee


@dataclass(frozen=True)
class Restored:
    """The state was replaced by the committee's snapshot at `sequence`."""

    sequence: int


@dataclass(frozen=True)
class Equivocated:
    """A member signed two conflicting votes. `pbftnet status --json` has them."""

    member: int
    view: int
    sequence: int


class _Request(NamedTuple):
    client: str
    index: int  # type: ignore[assignment]
    request: Any


class ExecutedRequest(_Request):
    """A request that reached `execute`, and what came of it."""

    reply: Any = None
    error: PbftnetError | None = None
    """What the caller's `submit` raised, if anything."""

    @property
    def outcome(self) -> Any:
        """The error if there was one, and otherwise the reply."""
        return self.error or self.reply


@dataclass(frozen=True)
class Executed:
    """One batch has run."""

    decided: Decided
    batch: Batch

    @property
    def certificate(self) -> Certificate:
        return self.decided.certificate

    @property
    def sequence(self) -> int:
        return self.certificate.sequence

    @property
    def timestamp(self) -> float:
        return self.decided.timestamp_ms / 1000

    @cached_property
    def requests(self) -> list[ExecutedRequest]:
        """Those that reached `execute`, so without repeats, queries and refusals."""
        decided = self.decided
        positions = [range(each) if isinstance(each, int) else each for _, each in decided.ran]
        index, requests = decided.last_index - sum(map(len, positions)), []
        for number, bundle in enumerate(self.batch.bundles):
            if positions[number]:
                values, client = decode_value(bundle.body), decided.ran[number][0]
                results = decided.results[number] if decided.results else None
                outcomes = _outcomes(results, bundle.count)
                for position in positions[number]:
                    index += 1
                    requests.append(request := ExecutedRequest(client, index, values[position]))
                    request.reply, request.error = outcomes[position]
        return requests


def _outcomes(results: Results | None, count: int) -> list[tuple[Any, PbftnetError | None]]:
    if results is None:
        return [(None, OutcomeUnknown("a log of format 1 holds no outcomes"))] * count
    errors = {position: error_of(failure) for position, failure in results.failures.items()}
    return [(reply, errors.get(n)) for n, reply in enumerate(decode_value(results.body))]


Milestone = ViewEntered | EpochStarted | Restored | Equivocated
Event = Executed | ViewEntered | EpochStarted | Restored | Equivocated
"""Anything that `node.events()` gives."""
