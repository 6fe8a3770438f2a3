"""A whole committee and its clients in simulated time. Every promise is checked as it runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.membership import Change
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation.behaviours import Behaviour
from pbftnet.simulation.calls import Call, CallMonitor
from pbftnet.simulation.client import SimulatedClient
from pbftnet.simulation.links import Links
from pbftnet.simulation.network import Network
from pbftnet.simulation.node import SimulatedNode
from pbftnet.simulation.observed import ApplicationFault, Examiner
from pbftnet.simulation.safety import VoteMonitor
from pbftnet.simulation.workloads import Journal
from pbftnet.simulation.world import Violation, World, cheap_signer

CLIENT_NAMES = ("alice", "bob", "carol")
_SMALL = Limits(
    checkpoint_interval=4,
    window=16,
    snapshot_after_bytes=2000,
    slot_weight_bytes=100,
    chunk_bytes=512,
    segment_bytes=4096,
    tick_s=0.05,
)


def new_member(id: int) -> Member:
    return Member(id, cheap_signer(f"node-{id}").public_key, f"simulated-{id}")


class Simulation:
    """Keyword arguments beyond those named change fields of `Limits`."""

    def __init__(
        self,
        nodes: int = 4,
        app: Callable[[], Application] = Journal,
        seed: int = 0,
        *,
        examine: bool = False,
        trace: Callable[[str], None] | None = None,
        **limits: Any,
    ) -> None:
        self.make_app = app
        self.limits = replace(_SMALL, **limits)
        self.world = World(seed, trace)
        self.network = Network(self.world)
        self.links = Links(self)
        self.faulty: set[int] = set()
        self.votes = VoteMonitor(self.faulty)
        self.calls = CallMonitor(Examiner(app) if examine else None)
        self.validation_s = 0.01
        self.committee = Committee(bytes(32), tuple(map(new_member, range(nodes))))
        """The latest that an honest replica has entered."""
        self.nodes: dict[int, SimulatedNode] = {}
        self.twins: dict[int, SimulatedNode] = {}
        self.clients: dict[str, SimulatedClient] = {}
        self.callers: dict[Caller, SimulatedClient] = {}
        self._start_new_members()

    def __getitem__(self, id: int) -> SimulatedNode:
        return self.nodes[id]

    # Clients

    def client(self, label: str = "alice") -> SimulatedClient:
        """Labels such as `alice` and `alice.2` are sessions of one key; `node-0` has a member's."""
        if label not in self.clients:
            client = SimulatedClient(self, label, cheap_signer(label.partition(".")[0]))
            self.clients[label] = self.callers[client.caller] = client
            self.links.reconcile_soon()
        return self.clients[label]

    def submit(self, request: Any, **options: Any) -> Call:
        return self.client().submit(request, **options)

    def approve(self, change: Change, by: list[int] | None = None) -> list[Call]:
        committee = self.committee
        approvers = committee.by_id if by is None else by
        return [self.client(f"node-{id}").approve(change, committee.epoch) for id in approvers]

    # Faults

    def corrupt(self, id: int, behaviour: Behaviour | None = None) -> None:
        self.faulty.add(id)
        self.nodes[id].behaviour = behaviour

    def add_twin(self, id: int) -> None:
        """A second process with the same key. `links.twin_side` says who talks to it."""
        self.faulty.add(id)
        self.twins[id] = SimulatedNode(self, id, self[id].signer, self[id].origin)
        self.twins[id].start()
        self.links.reconcile_soon()

    def crash(self, id: int, loses_power: bool = True) -> None:
        if self[id].is_up:
            self.world.note(f"{id} {'loses power' if loses_power else 'is killed'}")
            self[id].crash(loses_power)
            self.links.reconcile()

    def restart(self, id: int) -> None:
        if not self[id].is_up:
            self.world.note(f"{id} restarts")
            self[id].start()
            self.links.reconcile_soon()

    def pause(self, id: int, seconds: float) -> None:
        self.world.note(f"{id} is paused for {seconds:.2f} s")
        self[id].paused_until = self.world.now + seconds

    # Running

    def run_for(self, seconds: float) -> None:
        try:
            self.world.run_for(seconds)
        except ApplicationFault as fault:
            raise Violation(str(fault)) from None

    def run_until(self, condition: Callable[[], object], within_s: float = 60.0) -> None:
        deadline = self.world.now + within_s
        while not condition():
            if self.world.now > deadline:
                raise Violation(f"no progress within {within_s:g} s: {self._summary()}")
            self.run_for(self.limits.tick_s / 10)

    def run_until_quiet(self, within_s: float = 60.0) -> None:
        """Until honest clients have all their answers, and honest members that are up are level."""
        self.run_until(lambda: not self._open_calls() and self._are_level(), within_s)

    def on_epoch(self, node: SimulatedNode) -> None:
        self.links.reconcile_soon()
        if node.is_honest and node.driver.epochs.current.epoch > self.committee.epoch:
            self.committee = node.driver.epochs.current
            self.world.after(0.05, self._start_new_members)

    def _start_new_members(self) -> None:
        clients = {name: cheap_signer(name).public_key for name in CLIENT_NAMES}
        for member in self.committee.members:
            if member.id not in self.nodes:
                origin = Origin(self.committee, clients)
                node = SimulatedNode(self, member.id, cheap_signer(member.name), origin)
                self.nodes[member.id] = node
                node.start()
        self.links.reconcile_soon()

    def _open_calls(self) -> list[Call]:
        """An operator whose key has been removed is owed no answer."""
        owed = (*CLIENT_NAMES, *(member.name for member in self.committee.members))
        return [
            call
            for call in self.calls.calls
            if not (call.done or self.clients[call.client].mischief)
            and call.client.partition(".")[0] in owed
        ]

    def _are_level(self) -> bool:
        members = [self.nodes.get(id) for id in self.committee.by_id]
        levels = [
            (executor.system.index, executor.epoch if executor.has_state else None)
            for node in members
            if node and node.is_up and node.is_honest and (executor := node.driver.executor)
        ]
        return all(members) and set(levels) <= {(len(self.calls.executed), self.committee.epoch)}

    def _summary(self) -> str:
        nodes = ", ".join(
            f"{id}: view {node.view} sequence {node.sequence}" if node.is_up else f"{id}: down"
            for id, node in self.nodes.items()
        )
        return f"waiting for {[call.tag for call in self._open_calls()][:5]}; replicas {nodes}"
