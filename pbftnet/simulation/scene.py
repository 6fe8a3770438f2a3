"""What the parts of one simulation share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee
from pbftnet.simulation.monitors.calls import CallMonitor
from pbftnet.simulation.monitors.votes import VoteMonitor
from pbftnet.simulation.world import World


@dataclass
class Scene:
    world: World
    limits: Limits
    make_app: Callable[[], Application]
    calls: CallMonitor
    committee: Committee
    """The latest that an honest replica has entered."""
    faulty: set[int] = field(default_factory=set)
    validation_s: float = 0.01

    def __post_init__(self) -> None:
        self.votes = VoteMonitor(self.faulty)
