"""A replica's account of itself."""

from dataclasses import dataclass

from pbftnet.protocol.execution.changes import Change, Handover
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.messages import EquivocationProof, StableCheckpoint
from pbftnet.protocol.wire.records import Origin


@dataclass(frozen=True)
class ReplicaStatus:
    id: int
    origin: Origin
    committee: Committee
    committees: dict[int, Committee]
    """Of each epoch that it knows."""
    role: str
    view: int
    entered_view: int
    primary: int
    executed: int
    requests: int
    history: bytes
    stable: StableCheckpoint | None
    low_watermark: int
    proofs: list[StableCheckpoint]
    """The checkpoints that ended earlier epochs."""
    state_epoch: int
    has_state: bool
    may_serve: bool
    version: int
    clients: dict[bytes, str]
    observers: tuple[tuple[Member, int | None], ...]
    handovers: tuple[Handover, ...]
    locked: Change | None
    evidence: tuple[EquivocationProof, ...]
    counters: dict[str, int]
    gauges: dict[str, int]
    problems: tuple[str, ...]
