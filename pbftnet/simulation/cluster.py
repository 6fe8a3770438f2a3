"""A whole committee and its clients in simulated time. Every promise is checked as it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pbftnet.protocol.execution.application import Application, versions_of
from pbftnet.protocol.execution.changes import Change
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.records import Origin
from pbftnet.simulation.client import SimulatedClient
from pbftnet.simulation.faults.insider import Behaviour
from pbftnet.simulation.links import Links
from pbftnet.simulation.monitors.calls import Call, CallMonitor
from pbftnet.simulation.monitors.observed import ApplicationFault, Examiner
from pbftnet.simulation.network import Network
from pbftnet.simulation.node import SimulatedNode
from pbftnet.simulation.scene import Scene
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
    early_batch_bytes=-1,
)


def new_member(id: int) -> Member:
    return Member(id, cheap_signer(f"node-{id}").public_key, f"simulated-{id}")


class Simulation:
    """Keyword arguments beyond those named change fields of `Limits`.

    The committee starts at the application's oldest version, so that `upgrade` can be tried.
    """

    def __init__(
        self,
        nodes: int = 4,
        app: Callable[[], Application] = Journal,
        seed: int = 0,
        *,
        clients: Sequence[str] = CLIENT_NAMES,
        examine: bool = False,
        trace: Callable[[str], None] | None = None,
        **limits: Any,
    ) -> None:
        self.limits = replace(_SMALL, **limits)
        self.world = World(seed, trace)
        self.calls = CallMonitor(Examiner(app) if examine else None)
        committee = Committee(bytes(32), tuple(map(new_member, range(nodes))))
        self.scene = Scene(self.world, self.limits, app, self.calls, committee)
        self.network = Network(self.world)
        self.links = Links(self.scene, self.network)
        self.faulty, self.nodes, self.twins = self.scene.faulty, self.links.nodes, self.links.twins
        self.client_names = tuple(clients)
        self.clients: dict[str, SimulatedClient] = {}
        self.observers: tuple[Member, ...] = ()
        self.versions = versions_of(app())
        self._installed = self.versions[:1]
        self._furthest = 0
        self._start_newcomers()

    @property
    def committee(self) -> Committee:
        """The latest that an honest replica has entered."""
        return self.scene.committee

    def __getitem__(self, id: int) -> SimulatedNode:
        return self.nodes[id]

    # Clients

    def client(self, label: str | None = None) -> SimulatedClient:
        """Labels such as `alice` and `alice.2` are sessions of one key; `node-0` has a member's."""
        label = label or self.client_names[0]
        if label not in self.clients:
            name = label if label in self.client_names else label.rpartition(".")[0] or label
            links, signer = self.links, cheap_signer(name)
            client = SimulatedClient(
                self.scene, name, label, signer, links.from_client, links.reconcile_soon
            )
            self.clients[label] = links.clients[client.caller] = client
            links.reconcile_soon()
        return self.clients[label]

    def submit(self, request: Any, **options: Any) -> Call:
        return self.client().submit(request, **options)

    def approve(self, change: Change, by: list[int] | None = None) -> list[Call]:
        committee = self.committee
        approvers = committee.by_id if by is None else by
        return [self.client(f"node-{id}").approve(change, committee.epoch) for id in approvers]

    def install(self, id: int, versions: range | None = None) -> None:
        """Restart a node with code that has these versions; by default, all."""
        self[id].versions, self._installed = versions or self.versions, self.versions
        self.stop(id)
        self.restart(id)

    def upgrade(self) -> list[Call]:
        """Install the whole code everywhere, and approve its newest version."""
        for id in list(self.nodes):
            self.install(id)
        return self.approve(Change(version=self.versions[-1]))

    # Faults

    def corrupt(self, id: int, behaviour: Behaviour | None = None) -> None:
        self.faulty.add(id)
        self.nodes[id].behaviour = behaviour

    def add_twin(self, id: int) -> None:
        """A second process with the same key. `links.twin_side` says who talks to it."""
        self.faulty.add(id)
        self.twins[id] = self._new_node(id, self[id].origin)
        self.twins[id].start()
        self.links.reconcile_soon()

    def crash(self, id: int, loses_power: bool = True) -> None:
        if self[id].is_up:
            self.world.note(f"{id} {'loses power' if loses_power else 'is killed'}")
            self[id].crash(loses_power)
            self.links.reconcile()

    def stop(self, id: int) -> None:
        if self[id].is_up:
            self.world.note(f"{id} stops cleanly")
            self[id].stop()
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
        self.run_until(
            lambda: not self.open_calls() and self._are_level() and self._have_heard_all(), within_s
        )

    def _on_change(self, node: SimulatedNode) -> None:
        self.links.reconcile_soon()
        if node.is_up and node.is_honest:
            status = node.status
            if status.committee.epoch > self.committee.epoch:
                self.scene.committee = status.committee
                self.world.after(0.05, self._start_newcomers)
            if status.executed >= self._furthest and status.has_state:
                self._furthest = status.executed
                self.observers = tuple(each for each, _ in status.observers)
                self.world.after(0.05, self._start_newcomers)

    def _new_node(self, id: int, origin: Origin) -> SimulatedNode:
        signer, transmit = cheap_signer(f"node-{id}"), self.links.from_node
        return SimulatedNode(
            self.scene, id, signer, origin, self._installed, transmit, self._on_change
        )

    def _start_newcomers(self) -> None:
        clients = {name: cheap_signer(name).public_key for name in self.client_names}
        for member in (*self.committee.members, *self.observers):
            if member.id not in self.nodes:
                self.nodes[member.id] = self._new_node(member.id, Origin(self.committee, clients))
                self.nodes[member.id].start()
                self.links.reconcile_soon()

    def open_calls(self) -> list[Call]:
        """An operator whose key has been removed is owed no answer."""
        owed = (*self.client_names, *(member.name for member in self.committee.members))
        return [
            call
            for call in self.calls.calls
            if not (call.done or (client := self.clients[call.client]).mischief)
            and client.name in owed
        ]

    def _are_level(self) -> bool:
        nodes = [self.nodes.get(each.id) for each in (*self.committee.members, *self.observers)]
        statuses = (node.status for node in nodes if node and node.is_up and node.is_honest)
        level = (len(self.calls.executed), self.committee.epoch, True)
        return all(nodes) and all(
            (s.requests, s.state_epoch, s.has_state) == level for s in statuses
        )

    def _have_heard_all(self) -> bool:
        return all(
            watching.state.is_compacted
            or (
                watching.since is not None
                and len(watching.received)
                == len(self.calls.owed_notices(client.name, watching.since))
            )
            for client in self.clients.values()
            for watching in client.watches
        )

    def _summary(self) -> str:
        nodes = ", ".join(
            f"{id}: view {node.view} sequence {node.sequence}" if node.is_up else f"{id}: down"
            for id, node in self.nodes.items()
        )
        return f"waiting for {[call.tag for call in self.open_calls()][:5]}; replicas {nodes}"
