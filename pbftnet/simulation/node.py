"""A real driver and store on a simulated disk and clock."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pbftnet.errors import ProtocolError
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.events import EpochStarted, Equivocated, Milestone
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.endorsement import Validation
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller, Mode
from pbftnet.protocol.wire.certificates import Signer, Vote
from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation.behaviours import Behaviour
from pbftnet.simulation.disk import SimulatedDisk
from pbftnet.simulation.observed import Observed, ObservedAndValidating
from pbftnet.simulation.safety import check_bounds
from pbftnet.simulation.world import START_OF_TIME_S, Violation
from pbftnet.storage.log import segment_name
from pbftnet.storage.store import Store, Sync

if TYPE_CHECKING:
    from pbftnet.simulation.cluster import Simulation


class SimulatedNode:
    driver: Driver
    app: Any

    def __init__(self, cluster: Simulation, id: int, signer: Signer, origin: Origin) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self.id = id
        self.signer = signer
        self.origin = origin
        self.behaviour: Behaviour | None = None
        self.votes = True
        self.is_up = False
        self.life = 0
        """Rises with each start, so that what was scheduled for an earlier one is dropped."""
        self.paused_until = 0.0
        self.clock_rate = 1.0
        self.clock_error_s = 0.0
        self.sync_s = 0.0005
        self.milestones: list[Milestone] = []
        self.after_sending: Callable[[Vote], None] | None = None
        self.wipe()

    @property
    def is_honest(self) -> bool:
        return self.id not in self._cluster.faulty

    @property
    def executed(self) -> list[Any]:
        """The requests in this node's `Journal`."""
        return list(self.app.entries)

    @property
    def view(self) -> int:
        return self.driver.consensus.ordering.view

    @property
    def sequence(self) -> int:
        return self.driver.backlog.executed

    @property
    def now(self) -> float:
        return 1000 * self.life + self._world.now * self.clock_rate

    def wipe(self) -> None:
        self.disk = SimulatedDisk()
        self.disk.truncate(segment_name(0), 0)
        self.disk.sync_names()
        self.votes = self.life == 0

    def start(self) -> None:
        cluster, self.app = self._cluster, self._cluster.make_app()
        validates = type(self.app).needs_validation is not Application.needs_validation
        observed = (ObservedAndValidating if validates else Observed)(self.app, self._observe)
        self.life += 1
        self._store = Store(self.disk, bytes(32), cluster.limits)
        self.driver = Driver(
            self.origin, self.signer, observed, self._store, cluster.limits, self.votes
        )
        self.is_up, self._is_syncing, self._checked = True, False, -1
        self._tick(self.life)

    def crash(self, loses_power: bool) -> None:
        self.is_up = False
        if loses_power:
            self.disk.crash(self._world.random)

    def run(self, life: int, action: Callable[..., Any], *arguments: Any) -> None:
        """Do something in this node's process, as soon as that is not paused."""
        if life != self.life or not self.is_up:
            return
        if self.paused_until > self._world.now:
            self._world.after(
                self.paused_until - self._world.now, self.run, life, action, *arguments
            )
            return
        action(*arguments)
        self._turn()

    def from_peer(self, sender: int, message: m.PeerMessage) -> None:
        try:
            self.driver.from_peer(sender, message, self.now)
        except ProtocolError as error:
            if sender not in self._cluster.faulty:
                raise Violation(f"replica {self.id} blamed honest {sender}: {error}") from None
            self._world.note(f"{self.id} refuses {sender}: {error}")
            self.driver.outbox.counters["malformed"] += 1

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

    def _observe(self, *execution: Any) -> None:
        if self.is_honest:
            self._cluster.calls.on_execute(*execution)

    def _tick(self, life: int) -> None:
        def tick() -> None:
            self.driver.tick(self.now, START_OF_TIME_S + self._world.now + self.clock_error_s)
            self._world.after(self._cluster.limits.tick_s, self._tick, life)

        self.run(life, tick)

    def _turn(self) -> None:
        driver, outbox = self.driver, self.driver.outbox
        driver.advance(self.now)
        if self._checked != driver.backlog.executed and self.is_honest:
            self._checked = driver.backlog.executed
            self._cluster.votes.on_executed(driver)
            check_bounds(driver)
        while outbox.milestones:
            self._on_milestone(outbox.milestones.pop(0))
        while driver.endorser.new_jobs:
            job = driver.endorser.new_jobs.pop(0)
            self._world.after(self._cluster.validation_s, self.run, self.life, self._validate, job)
        if not self._is_syncing and outbox.awaits_sync and not outbox.can_release:
            self._is_syncing = True
            delay = self.sync_s * (0.5 + self._world.random.random())
            self._world.after(delay, self.run, self.life, self._on_synced, self._store.flush())
        if driver.is_busy:
            self._world.after(0.001, self.run, self.life, lambda: None)
        if outbox.messages:
            self._send()

    def _send(self) -> None:
        messages = self.driver.outbox.take_messages()
        if self.behaviour is not None:
            for to, message, delay_s in self.behaviour.filter(self.driver, messages):
                self._cluster.links.from_node(self, to, message, delay_s)
            return
        for destination, message in messages:
            vote = message.prepare if isinstance(message, m.PrePrepare) else message
            self._cluster.links.from_node(self, destination, message)
            if isinstance(vote, Vote):
                if self.is_honest:
                    self._cluster.votes.on_sent(self.driver, vote)
                if self.after_sending is not None:
                    self.after_sending(vote)
                    if not self.is_up:
                        return

    def _on_synced(self, sync: Sync) -> None:
        sync.run()
        self._store.on_synced(sync)
        self._is_syncing = False

    def _validate(self, job: Validation) -> None:
        app = self.driver.executor.app
        passed = job.mode is Mode.APPROVE or asyncio.run(app.validate(job.request))
        self.driver.validated(job, passed or not self.is_honest)

    def _on_milestone(self, milestone: Milestone) -> None:
        self.milestones.append(milestone)
        if isinstance(milestone, EpochStarted):
            committee = milestone.committee
            self._world.note(f"{self.id} enters epoch {committee.epoch} of {list(committee.by_id)}")
            self._cluster.on_epoch(self)
        elif isinstance(milestone, Equivocated) and milestone.member not in self._cluster.faulty:
            raise Violation(f"honest replica {milestone.member} has signed conflicting votes")
        elif self._world.trace:
            fields = {k: getattr(v, "id", v) for k, v in vars(milestone).items()}
            self._world.note(f"{self.id} {type(milestone).__name__} {fields}")
