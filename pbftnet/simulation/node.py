"""A real driver and store on a simulated disk and clock."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pbftnet.errors import Diverged, ProtocolError
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.events import EpochStarted, Equivocated, Milestone
from pbftnet.protocol.outbox import Destination, NewKeys, Validation
from pbftnet.protocol.status import ReplicaStatus
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller, Mode
from pbftnet.protocol.wire.certificates import Signer, Vote
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation.disk import SimulatedDisk
from pbftnet.simulation.faults.insider import Behaviour, Insider
from pbftnet.simulation.monitors.observed import observed
from pbftnet.simulation.monitors.votes import check_bounds
from pbftnet.simulation.scene import Scene
from pbftnet.simulation.world import START_OF_TIME_S, Violation
from pbftnet.storage.log import segment_name
from pbftnet.storage.store import Store, Sync

type Transmit = Callable[[SimulatedNode, Destination, Wire, float], None]


@contextmanager
def _quiet() -> Iterator[None]:
    """A torn log is routine here, and worth no warning."""
    log = logging.getLogger("pbftnet.storage")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class SimulatedNode:
    driver: Driver
    store: Store
    app: Any

    def __init__(
        self,
        scene: Scene,
        id: int,
        signer: Signer,
        origin: Origin,
        versions: range,
        transmit: Transmit,
        on_change: Callable[[SimulatedNode], None],
    ) -> None:
        """`on_change` is called when it admits other keys than before, or stops by itself."""
        self._scene = scene
        self._world = scene.world
        self._transmit = transmit
        self._on_change = on_change
        self.id = id
        self.signer = signer
        self.origin = origin
        self.versions = versions
        """Those that its code will have at its next start."""
        self.behaviour: Behaviour | None = None
        self.may_vote = True
        self.is_up = False
        self.failure: Diverged | None = None
        self.life = 0
        """Rises with each start, so that what was scheduled for an earlier one is dropped."""
        self.paused_until = 0.0
        self.clock_rate = 1.0
        self.clock_error_s = 0.0
        self.sync_s = 0.0005
        self.refusals = 0
        self.sequence = 0
        self.milestones: list[Milestone] = []
        self.after_sending: Callable[[Wire], None] | None = None
        self.wipe()

    @property
    def is_honest(self) -> bool:
        return self.id not in self._scene.faulty

    @property
    def executed(self) -> list[Any]:
        """The requests in this node's `Journal`."""
        return list(self.app.entries)

    @property
    def status(self) -> ReplicaStatus:
        return self.driver.status()

    @property
    def view(self) -> int:
        return self.status.view

    @property
    def now(self) -> float:
        return 1000 * self.life + self._world.now * self.clock_rate

    def wipe(self) -> None:
        self.disk = SimulatedDisk()
        self.disk.truncate(segment_name(0), 0)
        self.disk.sync_names()
        self.may_vote, self._announced_epoch = self.life == 0, 0

    def start(self) -> None:
        scene, self.app = self._scene, self._scene.make_app()
        self._observed = observed(self.app, self.versions, self._observe)
        self.life += 1
        self.store, self.failure = Store(self.disk, bytes(32), scene.limits), None
        self._sync: Sync | None = None
        arguments = (self.signer, self._observed, self.store, scene.limits, self.may_vote)
        with _quiet():
            self.driver = Driver(self.id, self.origin, *arguments, stopwatch=lambda: 0.0)
        self.insider = Insider(self.driver.status, self.signer)
        self.is_up, self.sequence = True, -1
        try:
            while self.driver.replay():
                pass
        except Diverged as error:
            self._stop_for(error)
        if self.status.committee.epoch < self._announced_epoch:
            raise Violation(f"replica {self.id} has forgotten an epoch that it announced")
        scene.votes.committees |= self.status.committees
        self._tick(self.life)

    def crash(self, loses_power: bool) -> None:
        self.is_up = False
        if loses_power:
            self.disk.crash(self._world.random)

    def stop(self) -> None:
        """Cleanly, as on SIGTERM."""
        self._finish_sync()
        try:
            self.driver.save()
        except Diverged as error:
            self._stop_for(error)
        else:
            self.is_up = False
            self.store.close()

    def run(self, life: int, action: Callable[..., Any], *arguments: Any) -> None:
        """Do something in this node's process, as soon as that is not paused."""
        if life != self.life or not self.is_up:
            return
        if self.paused_until > self._world.now:
            self._world.after(
                self.paused_until - self._world.now, self.run, life, action, *arguments
            )
            return
        try:
            action(*arguments)
            self._turn()
        except Diverged as error:
            self._stop_for(error)

    def from_peer(self, sender: int, message: m.PeerMessage) -> None:
        if self.behaviour is not None:
            self.insider.begin_turn(self.now)
            self.behaviour.hear(self.insider, sender, message)
        before = self.status if isinstance(message, m.NewView) and self.is_honest else None
        try:
            self.driver.from_peer(sender, message, self.now)
        except ProtocolError as error:
            if sender not in self._scene.faulty:
                raise Violation(f"replica {self.id} blamed honest {sender}: {error}") from None
            self._world.note(f"{self.id} refuses {sender}: {error}")
            self.refusals += 1
        if (
            isinstance(message, m.NewView)
            and before
            and self.status.entered_view > before.entered_view
        ):
            self._scene.votes.on_entered(self.id, message)

    def from_client(self, caller: Caller, message: Any, is_honest: bool) -> None:
        try:
            if isinstance(message, m.Open):
                self.driver.on_open(caller, message)
            else:
                self.driver.from_client(caller, message)
        except ProtocolError as error:
            if is_honest:
                raise Violation(f"replica {self.id} blamed an honest client: {error}") from None

    def on_link(self, peer: int, connected: bool) -> None:
        self.driver.on_link(peer, connected, self.now)

    def _stop_for(self, error: Diverged) -> None:
        if self.is_honest:
            raise Violation(f"honest replica {self.id} stopped: {error}")
        self._world.note(f"{self.id} stops: {error}")
        self.is_up, self.failure = False, error
        self._finish_sync()
        self.store.close()
        self._on_change(self)

    def _observe(self, *execution: Any) -> None:
        if self.is_honest:
            self._scene.calls.on_execute(*execution)

    def _tick(self, life: int) -> None:
        def tick() -> None:
            self._world.after(self._scene.limits.tick_s, self._tick, life)
            self.driver.tick(self.now, START_OF_TIME_S + self._world.now + self.clock_error_s)

        self.run(life, tick)

    def _turn(self) -> None:
        output, scene = self.driver.take_output(self.now), self._scene
        if self.sequence != output.executed:
            self.sequence = output.executed
            if self.is_honest:
                scene.votes.on_executed(status := self.status)
                check_bounds(status, scene.limits)
        for news in output.news:
            if isinstance(news, Milestone):
                self._on_milestone(news)
            elif isinstance(news, NewKeys):
                scene.votes.committees |= self.status.committees
                self._on_change(self)
            elif isinstance(news, Validation):
                self._world.after(scene.validation_s, self.run, self.life, self._validate, news)
        if self._sync is None and output.awaits_sync:
            self._sync, delay = (
                self.store.flush(),
                self.sync_s * (0.5 + self._world.random.random()),
            )
            self._world.after(delay, self.run, self.life, self._finish_sync)
        if output.is_busy or output.wake_in_s:
            delay_s = 0.001 if output.is_busy else max(output.wake_in_s or 0, 0.001)
            self._world.after(delay_s, self.run, self.life, lambda: None)
        if self.behaviour is not None:
            for to, message, delay_s in self.behaviour.filter(
                self.insider, output.messages, self.now
            ):
                self._transmit(self, to, message, delay_s)
        elif output.messages:
            self._send(output.messages)

    def _send(self, messages: list[tuple[Destination, Wire]]) -> None:
        for destination, message in messages:
            vote = message.prepare if isinstance(message, m.PrePrepare) else message
            self._transmit(self, destination, message, 0.0)
            if isinstance(vote, Vote) and self.is_honest:
                self._scene.votes.on_sent(self.id, vote)
            if self.after_sending is not None:
                self.after_sending(vote)
                if not self.is_up:
                    return

    def _finish_sync(self) -> None:
        if self._sync is not None:
            self._sync.run()
            self.store.on_synced(self._sync)
            self._sync = None

    def _validate(self, job: Validation) -> None:
        passed = job.mode is Mode.APPROVE
        with suppress(Exception):
            passed = passed or asyncio.run(self._observed.validate(job.request))
        self.driver.validated(job, passed or not self.is_honest)

    def _on_milestone(self, milestone: Milestone) -> None:
        self.milestones.append(milestone)
        if isinstance(milestone, EpochStarted):
            committee = milestone.committee
            self._world.note(f"{self.id} enters epoch {committee.epoch} of {list(committee.by_id)}")
            self._announced_epoch = committee.epoch
        elif isinstance(milestone, Equivocated) and milestone.member not in self._scene.faulty:
            raise Violation(f"honest replica {milestone.member} has signed conflicting votes")
        elif self._world.trace:
            fields = {k: getattr(v, "id", v) for k, v in vars(milestone).items()}
            self._world.note(f"{self.id} {type(milestone).__name__} {fields}")
