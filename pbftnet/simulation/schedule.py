"""One seed: a random committee under random faults, then healing, after which all must end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

from blake3 import blake3

from pbftnet.errors import PbftnetError
from pbftnet.protocol.events import Restored, ViewEntered
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.snapshots import Unsavable
from pbftnet.protocol.wire.values import new_encoder
from pbftnet.simulation.client import MISCHIEF, SimulatedClient
from pbftnet.simulation.cluster import CLIENT_NAMES, Simulation
from pbftnet.simulation.faults.behaviours import BEHAVIOURS
from pbftnet.simulation.mishaps import Mishaps
from pbftnet.simulation.monitors.observed import needs_validation
from pbftnet.simulation.plots import Plots
from pbftnet.simulation.workloads import (
    Journal,
    LastingJournal,
    Read,
    VettedJournal,
    Workload,
    journal_workload,
)
from pbftnet.simulation.world import START_OF_TIME_S, Violation

_SIZES = (4,) * 14 + (5, 5, 6, 6, 7, 7, 8, 9, 10)
_FAULTY_S = 2.5
_TIMEOUTS_PER_PRIMARY = 3
"""How long each faulty primary may hold a request up, once the network is well."""


@dataclass(frozen=True)
class Run:
    """What came of one seed."""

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
    clients: Sequence[str] = CLIENT_NAMES,
) -> Run:
    """Run one random schedule. `clients` are the names that the callers have."""
    random = Random(f"schedule {seed}")
    interval, size = random.choice([2, 2, 3, 4]), random.choice(_SIZES)
    # A plot of several steps seldom plays out amid other faults, so some runs have few.
    is_calm = random.random() < 0.4
    try:
        cluster = Simulation(
            size,
            app or random.choice([Journal, VettedJournal, LastingJournal]),
            seed,
            clients=clients,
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
            fetch_bytes=random.choice([2000, 100_000]),
            watch_bytes=random.choice([400, 100_000]),
            crowded_bundles=random.choice([0, 1, 4]),
            takes_fast_path=random.random() < 0.8,
            early_batch_bytes=-1 if is_calm else random.choice([-1, 2000]),
            tick_s=0.1,
        )
    except Unsavable as error:
        return Run(seed, str(error), size, 0, 0, 0, 0, 0, 0, "")
    violation = None
    try:
        _Schedule(cluster, random, workload, plays_tricks=app is None).run(is_calm)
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
        max(node.status.low_watermark for node in honest),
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
        self._judge = cluster.scene.make_app()
        unused = (name for n in count() if (name := f"spare-{n}") not in cluster.client_names)
        spare = "carol" if plays_tricks else next(unused)
        self._mishaps = Mishaps(cluster, random, self._call, spare)
        first, *others = cluster.client_names
        others = others[:1] if plays_tricks else others
        self._labels = (first, f"{first}.2", f"{first}.3", *others)
        self._keyed: dict[str, Any] = {}

    def run(self, is_calm: bool) -> None:
        cluster, random = self._cluster, self._random
        self._set_the_scene(is_calm)
        faults = self._mishaps.choices(self._plays_tricks)
        for _ in range(0 if is_calm else random.randint(2, 7)):
            self._world.after(random.uniform(0, _FAULTY_S), random.choice(faults))
        if is_calm:
            plots = Plots(cluster, random, self._mishaps, self._call).choices(self._plays_tricks)
            self._world.after(random.uniform(0.1, 1), random.choice(plots))
        for _ in range(random.choice([0, 0, 0, 1, 2])):
            self._world.after(random.uniform(0, _FAULTY_S), self._mishaps.change_members)
        if len(cluster.versions) > 1 and random.random() < 0.7:
            self._world.after(random.uniform(0, _FAULTY_S - 0.7), self._mishaps.upgrade)
        for _ in range(random.randint(10, 20)):
            self._world.after(random.uniform(0, _FAULTY_S), self._call)
        cluster.run_for(_FAULTY_S)

        self._heal()
        cluster.run_until(self._is_upgrade_settled)
        cluster.run_until_quiet()
        for _ in range(20):
            self._check_latency()
            members = [cluster[id] for id in cluster.committee.by_id]
            if all(node.status.low_watermark for node in members if node.is_honest):
                break
        if self._plays_tricks:
            cluster.run_until(self._has_ticked)
            cluster.run_until(self._is_mended)

    def _check_latency(self) -> None:
        cluster, started = self._cluster, self._world.now
        call = cluster.client(self._labels[-1]).submit(self._write())
        cluster.run_until(lambda: call.done)
        bound_s = (
            _TIMEOUTS_PER_PRIMARY * (len(self._mishaps.impaired) + 1) * cluster.limits.timeout_s
        )
        if (waited_s := self._world.now - started) > bound_s:
            raise Violation(f"{call.tag} waited {waited_s:.1f} s, past the bound of {bound_s:g} s")
        if self._plays_tricks:
            cluster.client(self._labels[-1]).query()
        cluster.run_until_quiet()

    def _is_upgrade_settled(self) -> bool:
        """Each node then gets code that has the agreed version, if it lacks that."""
        cluster = self._cluster
        if any(call.kind == "approval" and not call.done for call in cluster.open_calls()):
            return False
        version = max(node.status.version for node in cluster.nodes.values() if node.is_honest)
        for id, node in cluster.nodes.items():
            if max(version, 1) not in node.versions:
                cluster.install(id)
        return True

    def _has_ticked(self) -> bool:
        cluster = self._cluster
        members = (cluster[id] for id in cluster.committee.by_id)
        due = [node.app.next_tick() for node in members if node.is_honest]
        if any(at and at + 30 < START_OF_TIME_S + self._world.now for at in due):
            raise Violation("a tick is long overdue")
        return not any(due)

    def _is_mended(self) -> bool:
        """A node whose state went wrong stops, is started again, and then has the right one."""
        cluster = self._cluster
        right = next(cluster[id] for id in cluster.committee.by_id if cluster[id].is_honest)
        # It takes a quorum of honest voices to outvote one.
        is_heard = len(self._mishaps.impaired) == 1 and not cluster.calls.has_approvals
        for id in self._mishaps.corrupted if is_heard else ():
            cluster.restart(id)
            status = cluster[id].status
            is_ill = status.problems and cluster[id].may_vote
            if status.requests and (is_ill or cluster[id].executed != right.executed):
                cluster.client(self._labels[-1]).submit(self._write())
                cluster.run_for(0.5)
                return False
        return True

    def _set_the_scene(self, is_calm: bool) -> None:
        cluster, random, network = self._cluster, self._random, self._cluster.network
        for label in self._labels:
            cluster.client(label)
        if random.random() < 0.5:
            self._world.after(random.choice([0, 1]), self._watch)
        if is_calm:
            return
        network.latency_s = random.choice([0.001, 0.005, 0.02])
        network.jitter_s = random.choice([0.0, 0.002, 0.03])
        network.loss = random.choice([0.0, 0.0, 0.02, 0.1])
        network.duplication = random.choice([0.0, 0.03])
        network.straggling = random.choice([0.0, 0.03])
        cluster.scene.validation_s = random.choice([0.01, 1.5])
        for node in cluster.nodes.values():
            node.sync_s = random.choice([0.0005, 0.005, 0.03])
            node.clock_rate = random.uniform(1.0, 1.1)
            node.clock_error_s = random.uniform(-3, 3)
        ids, f = list(cluster.nodes), cluster.committee.f
        # Early ids lead first, so they are the more telling ones to corrupt.
        for id in random.sample(
            ids[: f + 1] if random.random() < 0.7 else ids, random.randint(0, f)
        ):
            self._mishaps.impaired.add(id)
            name = random.choice([*BEHAVIOURS, "twins", "twins", "equivocate"])
            self._world.note(f"{id} is faulty: {name}")
            if name == "twins":
                cluster.add_twin(id)
                self._mishaps.switch_twins()
            else:
                cluster.corrupt(id, BEHAVIOURS[name](Random(random.random())))
        if self._plays_tricks and random.random() < 0.7:
            cluster.client("carol").mischief = random.choice(MISCHIEF)

    def _heal(self) -> None:
        cluster = self._cluster
        self._world.note("healed")
        self._mishaps.is_healed = True
        cluster.network.heal()
        cluster.links.severed.clear()
        for id, node in list(cluster.nodes.items()):
            node.after_sending, node.paused_until = None, 0.0
            node.clock_error_s = min(node.clock_error_s, 3)
            cluster.restart(id)
        cluster.links.reconcile_soon()

    # Clients

    def _watch(self) -> None:
        self._cluster.client(self._random.choice(self._labels)).watch(
            self._random.choice([0, 0, None])
        )

    def _write(self) -> Any:
        for _ in range(100):
            request = self._workload(self._random)
            if not isinstance(request, Read) and not needs_validation(self._judge, request):
                return request
        return None

    def _call(self) -> None:
        random, clients = self._random, self._cluster.clients
        client = clients[random.choice([*self._labels, *(["carol"] if "carol" in clients else [])])]
        for _ in range(random.choice([1, 1, 2, 5])):
            self._make(client, self._workload(random))

    def _make(self, client: SimulatedClient, request: Any) -> None:
        random = self._random
        if isinstance(request, Read):
            client.query(request.request)
        elif needs_validation(self._judge, request):
            client.submit(request, endorse=random.random() < 0.9)
        elif client.name == self._labels[0] and random.random() < 0.15:
            key = f"key-{random.randrange(3)}"
            client.submit(self._keyed.setdefault(key, request), key=key)
        else:
            self._read_once_done(client.submit(request), 0.002)

    def _read_once_done(self, call: Any, wait_s: float) -> None:
        """A read just after an acknowledged write is the one most likely to be stale."""
        if call.done:
            if self._plays_tricks and self._random.random() < 0.2:
                self._cluster.client(self._labels[-1]).query()
        elif wait_s < 0.2:
            self._world.after(wait_s, self._read_once_done, call, wait_s * 1.5)
