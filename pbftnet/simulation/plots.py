"""Faults of several steps, each with the circumstance in which it could do harm."""

from collections.abc import Callable
from random import Random

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.simulation.cluster import Simulation
from pbftnet.simulation.faults.behaviours import BEHAVIOURS, HideAcceptances
from pbftnet.simulation.mishaps import Mishaps


class Plots:
    def __init__(
        self, cluster: Simulation, random: Random, mishaps: Mishaps, call: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._world = cluster.world
        self._random = random
        self._mishaps = mishaps
        self._call = call

    def choices(self, knows_the_application: bool) -> list[Callable[[], None]]:
        return [
            *(self._hide_a_slot, self._lead_badly, self._lead_badly, self._succeed_badly),
            self._serve_badly,
            *([self._answer_from_the_past] if knows_the_application else []),
        ]

    def _corrupt(self, id: int, *names: str) -> bool:
        if may := id in self._cluster.nodes and self._mishaps.impair(id):
            name = self._random.choice(names)
            self._world.note(f"{id} turns faulty: {name}")
            self._cluster.corrupt(id, BEHAVIOURS[name](Random(self._random.random())))
        return may

    def _lead_badly(self) -> None:
        self._corrupt(self._mishaps.primary(), "censor", "forge", "lie-to-clients")

    def _succeed_badly(self) -> None:
        self._corrupt(self._mishaps.primary() + 1, "lie-in-view-change", "open-views-early")
        self._call()
        self._world.after(0.1, self._mishaps.unseat_primary)

    def _serve_badly(self) -> None:
        cluster = self._cluster
        source, laggard = sorted(self._random.sample(range(3), 2))
        self._corrupt(source, "lie-in-catch-up")
        for _ in range(3):
            self._world.after(self._random.uniform(0, 0.3), self._call)
        self._world.after(0.4, cluster.network.lift, *cluster.network.isolate(laggard + 1))

    def _answer_from_the_past(self) -> None:
        """A write completes at few replicas, one of which then answers like those that lag."""
        cluster, committee = self._cluster, self._cluster.committee
        repliers = [member.id for member in committee.members[-committee.f - 1 :]]
        for id in repliers[1:]:
            self._corrupt(id, "answer-stalely")
        reader, lagging = (
            cluster.client(cluster.client_names[1]),
            set(cluster.nodes) - set(repliers),
        )
        reader.query()
        rule = cluster.network.drop(m.Prepare, m.Commit, m.Decisions, to=lagging)
        self._world.after(0.01, cluster.submit, "x")
        self._world.after(0.03, reader.query)
        self._world.after(0.2, cluster.network.lift, rule)

    def _hide_a_slot(self) -> None:
        """One backup alone prepares a batch, and misses a view in which the primary denies it."""
        cluster, network, primary = self._cluster, self._cluster.network, self._mishaps.primary()
        committee = cluster.committee
        backups = [id for id in committee.by_id if id != primary]
        self._random.shuffle(backups)
        if primary in self._mishaps.impaired or not self._mishaps.impair(primary):
            return
        cluster.corrupt(primary, HideAcceptances(self._random))
        holder, view = backups[0], cluster[primary].view
        starved = set(backups[1 : len(committee.members) - committee.quorum + 1])

        def is_of_that_view(message: Wire) -> bool:
            return getattr(getattr(message, "prepare", message), "view", view) == view

        rules = [
            network.drop(m.Checkpoint),
            network.drop(m.PrePrepare, to=starved, when=is_of_that_view),
            network.drop(m.Prepare, to=set(cluster.nodes) - {holder}, when=is_of_that_view),
            network.drop(
                m.ViewChange,
                senders={self._random.choice([holder, backups[-1]])},
                when=lambda each: getattr(each, "view", 0) == view + 1,
            ),
            network.drop(
                m.Prepare,
                m.Commit,
                m.Decisions,
                to={holder},
                when=lambda each: not is_of_that_view(each),
            ),
        ]
        self._world.note(f"only {holder} is to prepare what {primary} proposes next")
        self._world.after(1.2, network.lift, *rules)
        self._call()
        self._world.after(0.15, cluster[primary].driver.resign)
        self._world.after(0.3, self._call)
        self._world.after(self._random.uniform(0.5, 0.9), self._mishaps.unseat_primary)
