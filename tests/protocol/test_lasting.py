"""History outlives stops, kills, power cuts and changes of code."""

import pytest

from pbftnet.errors import PbftnetError
from pbftnet.protocol.execution.changes import Change
from pbftnet.simulation import Simulation
from pbftnet.simulation.cluster import new_member
from tests.protocol.banks import (
    EVERYONE,
    Bank,
    FrozenBank,
    Reworded,
    Stopwatch,
    TwoVersions,
    balances,
    is_well,
    kill,
    problems,
    read,
    start_with,
    unchecked,
    with_fee,
)
from tests.protocol.stories import commit

NO_SNAPSHOTS = {"snapshot_after_bytes": 10**9}


def costly(monkeypatch, execute_s=0.0, snapshot_s=0.0, base=Bank, **options):
    """A committee whose bank takes that long, and a list of the balances that it has encoded."""
    stopwatch, encoded = Stopwatch(monkeypatch), []

    class Costly(base):
        def execute(self, request, context):
            stopwatch.spent_s += execute_s
            return super().execute(request, context)

        def snapshot(self):
            stopwatch.spent_s += snapshot_s
            encoded.append(self.balance)
            return super().snapshot()

    cluster = unchecked(Costly, **NO_SNAPSHOTS | options)
    stopwatch.world = cluster.world
    return cluster, encoded


def has_missed_its_log(cluster, id):
    return "does not reproduce the log" in str(cluster[id].failure)


# Changed code


@pytest.mark.parametrize("app", [with_fee(10), Reworded])
def test_a_rolling_restart_with_changed_code_keeps_every_balance_and_replays_nothing(app):
    cluster = unchecked(**NO_SNAPSHOTS)
    commit(cluster, 15, 15, "nonsense", 15, 15)
    for id in EVERYONE:
        start_with(cluster, app, id)
        cluster.run_for(1)
    assert is_well(cluster) and read(cluster) == 60
    assert [cluster[id].app.runs for id in EVERYONE] == [0] * 4


@pytest.mark.parametrize(("app", "last"), [(with_fee(least=100), 100), (Reworded, "nonsense")])
def test_changed_code_cannot_redo_a_write_acknowledged_just_before_every_node_was_killed(app, last):
    cluster = unchecked()
    commit(cluster, 10, 10, last)
    kill(cluster, *EVERYONE)
    start_with(cluster, app, *EVERYONE)
    assert sum(has_missed_its_log(cluster, id) for id in EVERYONE) >= 2
    assert "after sequence number 2, by 3" in str(cluster[1].failure)

    start_with(cluster, Bank, *EVERYONE)
    assert read(cluster) == 20 + 100 * (last == 100) and is_well(cluster)


def test_that_holds_for_a_state_that_takes_20_ms_to_digest(monkeypatch):
    cluster, _ = costly(monkeypatch, snapshot_s=0.02, nodes=1)
    commit(cluster, 10, 10, 10, 10, 100)
    kill(cluster, 0)
    for _ in range(2):
        start_with(cluster, with_fee(least=100), 0)
        assert has_missed_its_log(cluster, 0)


def test_digests_take_a_small_share_of_a_long_run_of_writes(monkeypatch):
    cluster, encoded = costly(monkeypatch, snapshot_s=0.02, nodes=1)
    commit(cluster, *[1] * 300)
    assert len(encoded) <= 15
    cluster.run_for(0.5)
    assert encoded[-1] == 300


def test_a_pause_between_writes_does_not_start_the_reading_of_a_large_state(monkeypatch):
    limits = {"compared_state_bytes": 1000, "chunk_bytes": 2**20, "nodes": 1}
    cluster, encoded = costly(monkeypatch, **limits)
    commit(cluster, bytes(12 * 2**20))
    encoded.clear()
    for _ in range(3):
        commit(cluster, 1)
        cluster.run_for(0.5)
    assert encoded == []
    cluster.run_for(1.5)
    assert encoded == [3]


def test_changed_code_is_caught_where_a_replay_is_still_writing_a_frozen_snapshot():
    cluster = unchecked(FrozenBank, nodes=1)
    commit(cluster, bytes(10_000), 1, 1, 1)
    cluster.run_for(0.2)
    commit(cluster, 100)
    cluster.run_for(0.2)
    kill(cluster, 0)
    start_with(cluster, with_fee(least=100, base=FrozenBank), 0)
    assert has_missed_its_log(cluster, 0)


def test_changed_code_does_not_escape_by_failing_to_give_its_state():
    class Unsavable(with_fee()):
        def snapshot(self):
            return {self.balance}

    cluster = unchecked(nodes=1)
    commit(cluster, 10)
    kill(cluster, 0)
    with pytest.raises(PbftnetError, match="snapshot failed"):
        start_with(cluster, Unsavable, 0)


def test_a_replay_that_misses_the_log_leaves_nothing_that_keeps_the_right_code_out(monkeypatch):
    cluster, _ = costly(monkeypatch, nodes=1, compared_state_bytes=-1)
    commit(cluster, 10, 10, "nonsense")
    kill(cluster, 0)

    class Changed(with_fee(), Reworded):
        def execute(self, request, context):
            cluster.world.now += 100  # long enough for a node to save its state
            return super().execute(request, context)

    start_with(cluster, Changed, 0)
    assert has_missed_its_log(cluster, 0)
    start_with(cluster, Bank, 0)
    assert read(cluster) == 20


def test_a_committee_without_history_takes_the_first_state_of_new_code():
    class Endowed(Bank):
        def __init__(self):
            super().__init__()
            self.balance = 100

    cluster = unchecked()
    cluster.run_for(1)
    start_with(cluster, Endowed, *EVERYONE)
    commit(cluster, 1)
    cluster.run_for(0.1)
    kill(cluster, *EVERYONE)
    start_with(cluster, Bank, *EVERYONE)
    assert read(cluster) == 101


# Saved states


@pytest.mark.parametrize("base", [Bank, FrozenBank])
def test_slow_requests_are_not_all_replayed_after_a_kill(monkeypatch, base):
    cluster, _ = costly(monkeypatch, execute_s=4, base=base, nodes=1)
    commit(cluster, bytes(5000), *[1] * 40)
    cluster.run_for(0.1)
    kill(cluster, 0, loses_power=True)
    cluster.restart(0)
    assert cluster[0].app.runs <= 16 and read(cluster) == 40
    assert len([name for name in cluster[0].disk.files if name.startswith("snapshot")]) <= 3


def test_a_frozen_state_is_saved_while_requests_go_on(monkeypatch):
    cluster, _ = costly(monkeypatch, execute_s=16, base=FrozenBank, nodes=1)
    commit(cluster, bytes(100_000), 1, 1)
    assert cluster[0].store.saved_state.manifest is None
    cluster.run_until(lambda: cluster[0].store.saved_state.manifest)
    kill(cluster, 0)
    cluster.restart(0)
    assert cluster[0].app.runs == 1 and read(cluster) == 2


def test_a_state_that_cannot_be_saved_for_a_while_is_reported_and_stops_nothing(monkeypatch):
    class Careless(Bank):
        def snapshot(self):
            return iter([{self.balance} if self.balance == 1 else self.balance])

    cluster, _ = costly(monkeypatch, execute_s=40, base=Careless, nodes=1)
    commit(cluster, 1)
    assert "cannot be saved" in problems(cluster, 0)
    start_with(cluster, cluster.scene.make_app, 0)
    commit(cluster, 1)
    assert is_well(cluster, [0]) and read(cluster) == 2


def test_half_a_batch_is_not_saved_at_the_stop_that_interrupted_it():
    class Interrupted(Bank):
        def execute(self, request, context):
            if request == 2:
                raise KeyboardInterrupt
            return super().execute(request, context)

    cluster = unchecked(Interrupted, nodes=1)
    calls = [cluster.submit(amount) for amount in (1, 2, 4)]
    with pytest.raises(KeyboardInterrupt):
        cluster.run_for(1)
    start_with(cluster, Bank, 0)
    cluster.run_until(lambda: all(call.done for call in calls))
    assert read(cluster) == 7


@pytest.mark.parametrize("ending", ["stop", "kill", "power cut"])
def test_a_state_outside_the_process_is_not_replayed_over(ending):
    database = {"balance": 0}

    class InDatabase(Bank):
        balance = property(lambda _: database["balance"], lambda _, n: database.update(balance=n))

        def __init__(self):
            self.ballast, self.runs = [], 0

    cluster = unchecked(InDatabase, nodes=1)
    for total in range(4, 44, 4):
        commit(cluster, 2, 2)
        cluster.stop(0) if ending == "stop" else cluster.crash(0, ending == "power cut")
        cluster.restart(0)
        assert read(cluster) == total


@pytest.mark.parametrize("seed", range(6))
def test_large_frozen_snapshots_are_named_alike_through_any_mix_of_restarts(monkeypatch, seed):
    stopwatch = Stopwatch(monkeypatch)

    class Slow(FrozenBank):
        def execute(self, request, context):
            stopwatch.spent_s += 0.001
            return super().execute(request, context)

    cluster = Simulation(4, Slow, seed, replay_s=0.003, asked_snapshot_bytes_per_s=10**4)
    random = cluster.world.random
    commit(cluster, bytes(4000))
    for step in range(45):
        cluster.submit(bytes(random.choice([1, 1500])) if step < 8 else "x" * 1500)
        if step == 25:
            cluster.approve(Change(add=new_member(4)))
        cluster.run_for(random.choice([0.002, 0.01, 0.2]))
        for id in random.sample(EVERYONE, random.choice([0, 0, 1, 2, 4])):
            cluster.stop(id) if random.random() < 0.4 else cluster.crash(id, random.random() < 0.5)
        for id in EVERYONE:
            cluster.restart(id)
    cluster.run_until_quiet()
    cluster.run_until(lambda: is_well(cluster, cluster.committee.by_id))
    assert cluster.committee.epoch == 1 and cluster[0].store.snapshot.manifest.size > 4000


# Versions


def at_version_one(*amounts):
    cluster = Simulation(4, TwoVersions, **NO_SNAPSHOTS)
    commit(cluster, *amounts)
    return cluster


def upgraded(cluster, by=(0, 1, 2)):
    calls = cluster.approve(Change(version=2), list(by))
    cluster.run_until(lambda: all(call.done for call in calls))


def test_code_with_both_versions_switches_at_one_slot_and_replays_both():
    cluster = at_version_one(10, 10)
    kill(cluster, 3)
    for id in (0, 1, 2):
        cluster.install(id)
    commit(cluster, 10)
    upgraded(cluster)
    commit(cluster, 10)
    cluster.install(3)
    cluster.run_until_quiet()
    assert balances(cluster) == [39] * 4 and cluster[3].app.runs == 4


def test_old_code_waits_at_the_switch_and_new_code_alone_goes_on_from_there():
    cluster = at_version_one(10, 10)
    upgraded(cluster)
    call = cluster.submit(10)
    cluster.run_for(5)
    assert not call.done and "waits for newer code" in problems(cluster, 0)
    kill(cluster, 0, 1, loses_power=True)
    for id in EVERYONE:
        cluster.install(id, range(2, 3))
    cluster.run_until_quiet()
    assert balances(cluster) == [29] * 4


def test_new_code_alone_waits_for_the_switch_and_takes_the_snapshot_there():
    cluster = at_version_one(10, 10)
    for id in (0, 1, 2):
        cluster.install(id)
    cluster.install(3, range(2, 3))
    commit(cluster, 10)
    assert "waits for `pbftnet upgrade 2`" in problems(cluster, 3)
    upgraded(cluster)
    commit(cluster, 10)
    cluster.run_until_quiet()
    assert balances(cluster) == [39] * 4 and cluster[3].app.runs == 1


def test_a_version_never_goes_back():
    cluster = at_version_one(10)
    cluster.upgrade()
    cluster.run_until_quiet()
    (call,) = cluster.approve(Change(version=1), [0])
    cluster.run_until_quiet()
    assert "never goes back" in call.failure.detail
