"""What a random run does to a committee's network, disks, clocks and members."""

from collections.abc import Callable
from functools import partial
from random import Random

from pbftnet.errors import StorageError
from pbftnet.protocol.execution.changes import Change
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.committee import tolerated_faults
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.simulation.cluster import Simulation, new_member
from pbftnet.simulation.network import Address, Rule
from pbftnet.simulation.world import cheap_signer

_KINDS = (
    m.PrePrepare,
    m.Prepare,
    m.Commit,
    m.Commit,
    m.Checkpoint,
    m.ViewChange,
    m.NewView,
    m.Reply,
    m.VouchedReply,
    m.Notices,
    m.StableCheckpoint,
)


class Mishaps:
    def __init__(
        self, cluster: Simulation, random: Random, call: Callable[[], None], spare: str
    ) -> None:
        """`call` has some client make a call. `spare` is a client whose calls nobody awaits."""
        self._spare = spare
        self._cluster = cluster
        self._world = cluster.world
        self._random = random
        self._call = call
        self.is_healed = False
        self.impaired: set[int] = set()
        """Those that are Byzantine, have lost their disk or cannot execute. There may be f."""
        self.corrupted: set[int] = set()
        """Those whose state has been changed behind their back."""

    def choices(self, knows_the_application: bool) -> list[Callable[[], None]]:
        return [
            *(self._split, self._drop_a_kind, self._drop_a_kind, self._pause, self._skew_a_clock),
            *(self._crash, self._crash_after_sending, self._crash_after_sending, self._crash_all),
            *(self.unseat_primary, self.unseat_primary, self._strand_a_commit, self._wipe),
            *(self._strand_a_commit, self._leave_one_behind, self.switch_twins),
            *(self._stop, self._stop_all, self._damage),
            *([self._corrupt_state] if knows_the_application else []),
        ]

    def upgrade(self) -> None:
        """Code arrives node by node, before or after the switch. One may lack the old version."""
        cluster, random = self._cluster, self._random
        for id in list(cluster.nodes):
            only_new = random.random() < 0.3 and self.impair(id)
            versions = cluster.versions[-1:] if only_new else cluster.versions
            self._world.after(random.uniform(0, 0.6), cluster.install, id, versions)
        self._world.after(0.3, self._approve, Change(version=cluster.versions[-1]))

    def _any_member(self) -> int:
        return self._random.choice(list(self._cluster.nodes))

    def primary(self) -> int:
        cluster = self._cluster
        members = [node for node in cluster.nodes.values() if node.id in cluster.committee.by_id]
        latest = max(members, key=lambda node: (node.status.committee.epoch, node.view))
        primary = latest.status.primary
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
        self._world.after(self._random.uniform(0.03, 0.2), self.unseat_primary)

    def unseat_primary(self) -> None:
        if not self.is_healed:
            links, primary = self._cluster.links, self.primary()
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
        """Only one, since a quorum of wrong clocks moves the agreed time for good."""
        if all(node.clock_error_s < 3600 for node in self._cluster.nodes.values()):
            self._cluster[self._any_member()].clock_error_s = 3600

    def _crash(self, id: int | None = None) -> None:
        id = self._any_member() if id is None else id
        self._cluster.crash(id, loses_power=self._random.random() < 0.8)
        self._world.after(self._random.choice([0.001, 0.001, 0.1, 1.0]), self._cluster.restart, id)

    def _crash_all(self) -> None:
        for id in list(self._cluster.nodes):
            self._crash(id)

    def _crash_after_sending(self) -> None:
        node = self._cluster[self._random.choice([self.primary(), self._any_member()])]
        kind = self._random.choice([m.Prepare, m.Prepare, m.Commit, m.ViewChange, m.Checkpoint])

        def after_sending(vote: Wire) -> None:
            if isinstance(vote, kind):
                node.after_sending = None
                self._crash(node.id)

        node.after_sending = after_sending
        self._call()

    def _stop(self, id: int | None = None) -> None:
        id = self._any_member() if id is None else id
        self._cluster.stop(id)
        self._world.after(self._random.choice([0.001, 0.1]), self._cluster.restart, id)

    def _stop_all(self) -> None:
        for id in list(self._cluster.nodes):
            self._stop(id)

    def impair(self, id: int) -> bool:
        if (
            len(self.impaired | {id}) > self._cluster.committee.f
            or self._cluster.calls.has_approvals
        ):
            return False
        self.impaired.add(id)
        return True

    def _wipe(self) -> None:
        if self.impair(id := self._any_member()):
            self._crash(id)
            self._world.note(f"{id} loses its disk")
            self._cluster[id].wipe()

    def _damage(self) -> None:
        """The node must refuse to start, or else keep every promise."""
        cluster, random, id = self._cluster, self._random, self._any_member()
        if not (cluster[id].is_up and self.impair(id)):
            return
        cluster.stop(id)
        files = cluster[id].disk.files
        name = random.choice([name for name, data in sorted(files.items()) if data])
        self._world.note(f"{name} of {id} is damaged")
        at = random.randrange(len(files[name]))
        if random.random() < 0.5:
            files[name][at] ^= 1 + random.randrange(255)
        else:
            del files[name][at:]
        try:
            cluster.restart(id)
        except StorageError as error:
            self._world.note(f"{id} refuses to start, and is given an empty folder: {error}")
            cluster[id].wipe()
            cluster.restart(id)

    def _corrupt_state(self) -> None:
        cluster, id = self._cluster, self._any_member()
        if id not in self.impaired and cluster[id].is_up and self.impair(id):
            self._world.note(f"the state of {id} goes wrong")
            cluster.corrupt(id)
            self.corrupted.add(id)
            cluster[id].app.entries.append("wrong")

    def switch_twins(self) -> None:
        self._cluster.links.twin_side = self._some()
        self._cluster.links.reconcile_soon()

    def change_members(self) -> None:
        cluster, random = self._cluster, self._random
        committee = cluster.committee
        size, leaving = len(committee.members), random.choice(committee.members).id
        joining = new_member(max(cluster.nodes) + 1)
        changes = [
            Change(add=joining),
            Change(add=joining, remove=leaving),
            Change(add_client=("dave", cheap_signer("dave").public_key)),
            Change(remove_client=self._spare),
            Change(add_observer=joining),
            *(Change(add=each) for each in cluster.observers * 3),
        ]
        if size > 4 and len(self.impaired) <= tolerated_faults(size - 1):
            changes.append(Change(remove=leaving))
        self._approve(random.choice(changes))
        if random.random() < 0.5:
            for node in cluster.nodes.values():
                node.after_sending = partial(self._crash_at_handover, node.id)

    def _crash_at_handover(self, id: int, sent: Wire) -> None:
        if isinstance(sent, m.StableCheckpoint | m.Checkpoint) and sent.state.successor:
            self._cluster[id].after_sending = None
            if self._random.random() < 0.6:
                self._world.after(0, self._crash, id)

    def _approve(self, change: Change) -> None:
        cluster = self._cluster
        self._world.note(f"operators approve {change!r:.60}")
        cluster.approve(change, [id for id in cluster.committee.by_id if id not in cluster.faulty])
