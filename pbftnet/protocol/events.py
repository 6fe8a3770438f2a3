"""What a replica tells the program around it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pbftnet.protocol.wire.bundles import Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.records import Decided
from pbftnet.protocol.wire.values import decode_value


@dataclass(frozen=True)
class ViewEntered:
    epoch: int
    view: int
    primary: Member
    reason: str


@dataclass(frozen=True)
class EpochStarted:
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


class ExecutedRequest(NamedTuple):
    client: str
    index: int  # type: ignore[assignment]
    request: Any


@dataclass(frozen=True)
class Executed:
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
        ran = []
        for bundle, (client, positions) in zip(self.batch.bundles, self.decided.ran, strict=True):
            if positions:
                values = decode_value(bundle.body)
                chosen = range(positions) if isinstance(positions, int) else positions
                ran += [(client, values[position]) for position in chosen]
        first = self.decided.last_index - len(ran) + 1
        return [ExecutedRequest(who, index, what) for index, (who, what) in enumerate(ran, first)]


Milestone = ViewEntered | EpochStarted | Restored | Equivocated
Event = Milestone | Executed
