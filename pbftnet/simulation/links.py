"""Who is connected to whom, by the rules of real nodes, and delivery over those connections."""

from collections.abc import Callable
from typing import Any

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import MAX_MESSAGE_BYTES
from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.encoding import Wire, encode
from pbftnet.simulation.client import SimulatedClient
from pbftnet.simulation.network import Address, Network
from pbftnet.simulation.node import SimulatedNode
from pbftnet.simulation.scene import Scene
from pbftnet.simulation.trace import describe
from pbftnet.simulation.world import Violation


class Links:
    def __init__(self, scene: Scene, network: Network) -> None:
        self._scene = scene
        self._world = scene.world
        self._network = network
        self.nodes: dict[int, SimulatedNode] = {}
        self.twins: dict[int, SimulatedNode] = {}
        self.clients: dict[Caller, SimulatedClient] = {}
        self._peers: dict[SimulatedNode, dict[int, SimulatedNode]] = {}
        self._members: dict[SimulatedClient, dict[int, SimulatedNode]] = {}
        self._is_reconcile_due = False
        self.severed: set[int] = set()
        """Members whose connections to other members are reset and refused."""
        self.twin_side: set[Address] = set()
        """Those who are connected to a member's twin, where it has one."""

    def reconcile_soon(self) -> None:
        if not self._is_reconcile_due:
            self._is_reconcile_due = True
            self._world.after(self._network.latency_s, self.reconcile)

    def reconcile(self) -> None:
        self._is_reconcile_due = False
        for node in (*self.nodes.values(), *self.twins.values()):
            peers = {
                id: peer
                for id in self.nodes
                if (peer := self._seen_by(node.id, id)) and self._are_linked(node, peer)
            }
            for id, connected in _changes(self._peers.get(node, {}), peers):
                self._world.after(0, node.run, node.life, node.on_link, id, connected)
            self._peers[node] = peers
            self._show_proofs(node, peers)
        for client in self.clients.values():
            members = {
                id: member
                for id in client.core.committee.by_id
                if (member := self._seen_by(client.label, id)) and member.is_up
            }
            changes = _changes(self._members.get(client, {}), members)
            self._members[client] = members
            for id, connected in changes:
                client.on_link(id, connected)

    def from_node(
        self, node: SimulatedNode, to: Destination, message: Wire, delay_s: float = 0.0
    ) -> None:
        data = encode(message)
        try:
            if node.is_honest:
                self._check_size(message, len(data))
            self._deliver(node, to, data, delay_s)
        except ProtocolError as error:
            if node.is_honest:
                raise Violation(f"honest replica {node.id} sent a {error}") from None

    def _check_size(self, message: Wire, size: int) -> None:
        # Runs are small, so the budget for a fetch is checked as well as the transport's limit.
        if isinstance(message, m.Decisions) and message.decisions:
            spare = MAX_MESSAGE_BYTES - self._scene.limits.fetch_bytes - 16
            size += spare - len(encode(message.decisions[-1]))
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"{type(message).__name__} that is past its size limit")

    def _deliver(self, node: SimulatedNode, to: Destination, data: bytes, delay_s: float) -> None:
        peers = self._peers.get(node, {})
        if isinstance(to, tuple):
            client = self.clients.get(to)
            if client and self._members.get(client, {}).get(node.id) is node:
                reply = m.decode_to_client(data)
                self._carry(node.id, client.label, reply, delay_s, client.receive, node.id, reply)
            return
        decoded = m.decode_peer_message(data)
        for id in peers if to is None else (to,):
            if peer := peers.get(id):
                arguments = (peer.life, peer.from_peer, node.id, decoded)
                self._carry(node.id, id, decoded, delay_s, peer.run, *arguments)

    def from_client(self, client: SimulatedClient, member: int, message: Wire) -> None:
        if node := self._members.get(client, {}).get(member):
            decoded = m.decode_from_client(encode(message))
            arguments = (node.life, node.from_client, client.caller, decoded, not client.mischief)
            self._carry(client.label, member, decoded, 0.0, node.run, *arguments)

    def _carry(
        self,
        sender: Address,
        to: Address,
        message: Wire,
        held_s: float,
        deliver: Callable[..., None],
        *arguments: Any,
    ) -> None:
        delays = self._network.delays(sender, to, message)
        if self._world.trace:
            self._world.note(f"{sender} {'->' if delays else '-x'} {to}  {describe(message)}")
        for delay in delays:
            self._world.after(held_s + delay, deliver, *arguments)

    def _show_proofs(self, node: SimulatedNode, peers: dict[int, SimulatedNode]) -> None:
        """To each node that it dials, but that does not know it."""
        for other in self.nodes.values():
            is_dialled = (
                other.id < node.id and other.id not in peers and self._can_reach(node, other)
            )
            if (
                is_dialled
                and node.is_honest
                and node.driver.id_of(other.signer.public_key) is not None
            ):
                for proof in node.status.proofs:
                    self._world.after(0, other.run, other.life, other.driver.from_stranger, proof)

    def _seen_by(self, viewer: Address, id: int) -> SimulatedNode | None:
        twin = self.twins.get(id) if viewer in self.twin_side else None
        return twin or self.nodes.get(id)

    def _can_reach(self, one: SimulatedNode, other: SimulatedNode) -> bool:
        return (
            one.id != other.id
            and one.is_up
            and other.is_up
            and not self.severed & {one.id, other.id}
            and self._seen_by(other.id, one.id) is one
        )

    def _are_linked(self, one: SimulatedNode, other: SimulatedNode) -> bool:
        return (
            self._can_reach(one, other)
            and one.driver.id_of(other.signer.public_key) is not None
            and other.driver.id_of(one.signer.public_key) is not None
        )


def _changes(
    old: dict[int, SimulatedNode], new: dict[int, SimulatedNode]
) -> list[tuple[int, bool]]:
    lost = [(id, False) for id, node in old.items() if new.get(id) is not node]
    return lost + [(id, True) for id, node in new.items() if old.get(id) is not node]
