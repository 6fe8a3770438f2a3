"""One seed: a random committee under random faults, then healing, after which all must end."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from blake3 import blake3

from pbftnet.errors import PbftnetError
from pbftnet.protocol.events import Restored, ViewEntered
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.membership import Change
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.certificates import Vote
from pbftnet.protocol.wire.committee import tolerated_faults
from pbftnet.protocol.wire.values import new_encoder
from pbftnet.simulation.behaviours import BEHAVIOURS
from pbftnet.simulation.client import MISCHIEF, SimulatedClient
from pbftnet.simulation.cluster import Simulation, new_member
from pbftnet.simulation.network import Address, Rule
from pbftnet.simulation.workloads import Journal, Read, VettedJournal, Workload, journal_workload
from pbftnet.simulation.world import cheap_signer

_SIZES = (4,) * 14 + (5, 5, 6, 6, 7, 7, 8, 9, 10)
_LABELS = ("alice", "alice.2", "alice.3", "bob")
_KINDS = (
    m.PrePrepare,
    m.Prepare,
    m.Commit,
    m.Commit,
    m.Checkpoint,
    m.ViewChange,
    m.NewView,
    m.Reply,
)
_FAULTY_S = 2.5


@dataclass(frozen=True)
class Run:
    seed: int
    violation: str | None
    nodes: int
    requests: int
    raised: int
    """How many of those the application answered with an exception."""
    stable: int
    views: int
    epochs: int
    transfers: int
    fingerprint: str
    """Of every request and outcome. The same seed must give the same one."""


def run_seed(
    seed: int,
    app: Callable[[], Application] | None = None,
    workload: Workload = journal_workload,
    trace: Callable[[str], None] | None = None,
) -> Run:
    random = Random(f"schedule {seed}")
    interval, size = random.choice([2, 2, 3, 4]), random.choice(_SIZES)
    cluster = Simulation(
        size,
        app or random.choice([Journal, VettedJournal]),
        seed,
        examine=app is not None,
        trace=trace,
        checkpoint_interval=interval,
        window=interval * random.choice([2, 4, 6]),
        snapshot_after_bytes=random.choice([1, 1500, 100_000]),
        sessions_per_client=random.choice([1, 2, 8, 8]),
        session_reply_bytes=random.choice([200, 100_000]),
        pipeline_depth=random.randint(1, 4),
        batch_bytes=random.choice([300, 4000]),
        bundle_requests=random.choice([1, 4]),
        fetch_slots=random.choice([2, 256]),
        crowded_bundles=1 if seed % 4 == 0 else 16,
        tick_s=0.1,
    )
    violation = None
    try:
        _Schedule(cluster, random, workload, plays_tricks=app is None).run()
    except PbftnetError as error:
        violation = str(error)
    honest = [node for node in cluster.nodes.values() if node.is_honest]
    milestones = [milestone for node in honest for milestone in node.milestones]
    executed = cluster.calls.executed
    return Run(
        seed,
        violation,
        size,
        len(executed),
        sum(seen[0] != "returned" for _, seen in executed),
        max(node.driver.consensus.checkpoints.sequence for node in honest),
        len({(each.epoch, each.view) for each in milestones if isinstance(each, ViewEntered)}),
        cluster.committee.epoch,
        sum(isinstance(each, Restored) for each in milestones),
        blake3(new_encoder()([executed, cluster.calls.final_state()])).hexdigest(8),
    )


class _Schedule:
    def __init__(
        self, cluster: Simulation, random: Random, workload: Workload, plays_tricks: bool
    ) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self._random = random
        self._workload = workload
        self._plays_tricks = plays_tricks
        self._judge = cluster.make_app()
        self._is_healed = False
        self._impaired: set[int] = set()
        """The Byzantine and the wiped, of whom there may be f."""
        self._keyed: dict[str, Any] = {}

    def run(self) -> None:
        cluster, random = self._cluster, self._random
        self._set_the_scene()
        faults: list[Callable[[], None]] = [
            *(self._split, self._drop_a_kind, self._drop_a_kind, self._pause, self._skew_a_clock),
            *(self._crash, self._crash_after_sending, self._crash_after_sending, self._crash_all),
            *(self._unseat_primary, self._unseat_primary, self._strand_a_commit, self._wipe),
            *(self._strand_a_commit, self._leave_one_behind, self._switch_twins),
        ]
        for _ in range(random.randint(2, 7)):
            self._world.after(random.uniform(0, _FAULTY_S), random.choice(faults))
        for _ in range(random.choice([0, 0, 0, 1, 2])):
            self._world.after(random.uniform(0, _FAULTY_S), self._change_members)
        for _ in range(random.randint(10, 20)):
            self._world.after(random.uniform(0, _FAULTY_S), self._call)
        cluster.run_for(_FAULTY_S)

        self._heal()
        cluster.run_until_quiet()
        for _ in range(20):
            cluster.client("bob").submit(self._write())
            cluster.run_until_quiet()
            if all(
                node.driver.consensus.checkpoints.sequence
                for id in cluster.committee.by_id
                if (node := cluster[id]).is_honest
            ):
                break

    def _set_the_scene(self) -> None:
        cluster, random, network = self._cluster, self._random, self._cluster.network
        network.latency_s = random.choice([0.001, 0.005, 0.02])
        network.jitter_s = random.choice([0.0, 0.002, 0.03])
        network.loss = random.choice([0.0, 0.0, 0.02, 0.1])
        network.duplication = random.choice([0.0, 0.03])
        network.straggling = random.choice([0.0, 0.03])
        cluster.validation_s = random.choice([0.01, 1.5])
        for node in cluster.nodes.values():
            node.sync_s = random.choice([0.0005, 0.005, 0.03])
            node.clock_rate = random.uniform(1.0, 1.1)
            node.clock_error_s = random.uniform(-3, 3)
        ids, f = list(cluster.nodes), cluster.committee.f
        # Early ids lead first, so they are the more telling ones to corrupt.
        for id in random.sample(
            ids[: f + 1] if random.random() < 0.7 else ids, random.randint(0, f)
        ):
            self._impaired.add(id)
            name = random.choice([*BEHAVIOURS, "twins", "twins", "equivocate"])
            self._world.note(f"{id} is faulty: {name}")
            if name == "twins":
                cluster.add_twin(id)
                self._switch_twins()
            else:
                cluster.corrupt(id, BEHAVIOURS[name](Random(random.random())))
        for label in _LABELS:
            cluster.client(label)
        if self._plays_tricks and random.random() < 0.3:
            cluster.client("carol").mischief = random.choice(MISCHIEF)

    def _heal(self) -> None:
        cluster = self._cluster
        self._world.note("healed")
        self._is_healed = True
        cluster.network.heal()
        cluster.links.severed.clear()
        for id, node in list(cluster.nodes.items()):
            node.after_sending, node.paused_until = None, 0.0
            node.clock_error_s = min(node.clock_error_s, 3)
            cluster.restart(id)
        cluster.links.reconcile_soon()

    # Clients

    def _write(self) -> Any:
        for _ in range(100):
            request = self._workload(self._random)
            if not isinstance(request, Read) and not self._judge.needs_validation(request):
                return request
        return None

    def _call(self) -> None:
        random, clients = self._random, self._cluster.clients
        client = clients[random.choice([*_LABELS, *(["carol"] if "carol" in clients else [])])]
        for _ in range(random.choice([1, 1, 2, 5])):
            self._make(client, self._workload(random))

    def _make(self, client: SimulatedClient, request: Any) -> None:
        random = self._random
        if isinstance(request, Read):
            client.query(request.request)
        elif self._judge.needs_validation(request):
            client.submit(request, endorse=random.random() < 0.9)
        elif client.label.startswith("alice") and random.random() < 0.15:
            key = f"key-{random.randrange(3)}"
            client.submit(self._keyed.setdefault(key, request), key=key)
        else:
            self._read_once_done(client.submit(request), 0.002)

    def _read_once_done(self, call: Any, wait_s: float) -> None:
        """A read just after an acknowledged write is the one most likely to be stale."""
        if call.done:
            if self._plays_tricks and self._random.random() < 0.2:
                self._cluster.client("bob").query()
        elif wait_s < 0.2:
            self._world.after(wait_s, self._read_once_done, call, wait_s * 1.5)

    # Faults

    def _any_member(self) -> int:
        return self._random.choice(list(self._cluster.nodes))

    def _primary(self) -> int:
        cluster = self._cluster
        members = [node for node in cluster.nodes.values() if node.id in cluster.committee.by_id]
        latest = max(members, key=lambda node: (node.driver.epochs.current.epoch, node.view))
        primary = latest.driver.consensus.ordering.primary
        return primary if primary in cluster.nodes else latest.id

    def _everyone(self) -> list[Address]:
        return [*self._cluster.nodes, *self._cluster.clients]

    def _some(self) -> set[Address]:
        return {address for address in self._everyone() if self._random.random() < 0.5}

    def _for_a_while(self, what: str, *rules: Rule) -> None:
        seconds = self._random.choice([0.1, 0.5, 1.5])
        self._world.note(f"for {seconds} s: {what}")
        self._world.after(seconds, self._cluster.network.lift, *rules)

    def _split(self) -> None:
        network, one = self._cluster.network, self._some()
        other = set(self._everyone()) - one
        is_one_way = self._random.random() < 0.4
        rules = [network.drop(senders=one, to=other)] if is_one_way else network.split(one, other)
        self._for_a_while(f"{sorted(map(str, one))} are cut off, one way: {is_one_way}", *rules)

    def _drop_a_kind(self) -> None:
        kind, to = self._random.choice(_KINDS), self._some()
        rule = self._cluster.network.drop(kind, m.Decisions, to=to)
        self._for_a_while(f"no {kind.__name__} reaches {sorted(map(str, to))}", rule)

    def _leave_one_behind(self) -> None:
        id = self._any_member()
        self._world.note(f"{id} is cut off until the healing")
        self._cluster.network.isolate(id)

    def _strand_a_commit(self) -> None:
        """Let a slot prepare or commit at only a few replicas, then change the view."""
        kind, to = self._random.choice([m.Prepare, m.Commit]), self._some()
        to |= set(self._random.sample(list(self._cluster.nodes), 2))
        rule = self._cluster.network.drop(kind, m.Decisions, to=to)
        self._for_a_while(f"no {kind.__name__} reaches {sorted(map(str, to))}", rule)
        self._call()
        self._world.after(self._random.uniform(0.03, 0.2), self._unseat_primary)

    def _unseat_primary(self) -> None:
        if not self._is_healed:
            links, primary = self._cluster.links, self._primary()
            self._world.note(f"the connections of primary {primary} are reset")
            links.severed.add(primary)
            links.reconcile()
            self._world.after(self._random.choice([0.1, 0.5]), self._rejoin, primary)

    def _rejoin(self, id: int) -> None:
        self._cluster.links.severed.discard(id)
        self._cluster.links.reconcile()

    def _pause(self) -> None:
        self._cluster.pause(self._any_member(), self._random.choice([0.3, 1.5]))

    def _skew_a_clock(self) -> None:
        self._cluster[self._any_member()].clock_error_s = 3600

    def _crash(self, id: int | None = None) -> None:
        id = self._any_member() if id is None else id
        self._cluster.crash(id, loses_power=self._random.random() < 0.8)
        self._world.after(self._random.choice([0.001, 0.001, 0.1, 1.0]), self._cluster.restart, id)

    def _crash_all(self) -> None:
        for id in list(self._cluster.nodes):
            self._crash(id)

    def _crash_after_sending(self) -> None:
        node = self._cluster[self._random.choice([self._primary(), self._any_member()])]
        kind = self._random.choice([m.Prepare, m.Commit, m.ViewChange, m.Checkpoint])

        def after_sending(vote: Vote) -> None:
            if isinstance(vote, kind):
                node.after_sending = None
                self._crash(node.id)

        node.after_sending = after_sending
        self._call()

    def _wipe(self) -> None:
        cluster, id = self._cluster, self._any_member()
        if len(self._impaired | {id}) <= cluster.committee.f and not self._has_changes():
            self._impaired.add(id)
            self._crash(id)
            self._world.note(f"{id} loses its disk")
            cluster[id].wipe()

    def _switch_twins(self) -> None:
        self._cluster.links.twin_side = self._some()
        self._cluster.links.reconcile_soon()

    def _has_changes(self) -> bool:
        return any(call.kind == "approval" for call in self._cluster.calls.calls)

    def _change_members(self) -> None:
        cluster, random = self._cluster, self._random
        committee = cluster.committee
        size, leaving = len(committee.members), random.choice(committee.members).id
        joining = new_member(max(cluster.nodes) + 1)
        changes = [
            Change(add=joining),
            Change(add=joining, remove=leaving),
            Change(add_client=("dave", cheap_signer("dave").public_key)),
            Change(remove_client="carol"),
        ]
        if size > 4 and len(self._impaired) <= tolerated_faults(size - 1):
            changes.append(Change(remove=leaving))
        change = random.choice(changes)
        self._world.note(f"operators approve {change!r:.60}")
        cluster.approve(change, [id for id in committee.by_id if id not in cluster.faulty])
