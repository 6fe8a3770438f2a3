import asyncio
import time
from collections import Counter

import pbftnet
from pbftnet.simulation import Read
from pbftnet_bench.harness.faulty_node import DelayLine
from pbftnet_bench.harness.load.loops import Load
from pbftnet_bench.harness.workloads import workload_pool


class FakeClient:
    """Rejects request 1 and never answers request 2."""

    def __init__(self):
        self.submitted, self.queried = Counter(), Counter()
        self.waiting = self.most_waiting = 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def submit(self, request, timeout):
        self.submitted[request] += 1
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        await self.is_open.wait()
        await asyncio.sleep(0)
        self.waiting -= 1
        if request == 1:
            raise pbftnet.ApplicationError("Reject")
        if request == 2:
            raise pbftnet.OutcomeUnknown

    async def query(self, request, timeout):
        self.queried[request] += 1


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def test_the_account_matches_what_the_client_was_given_over_several_loops():
    client = FakeClient()
    load = Load([client], [(False, 0), (False, 1), (False, 2), (True, 3), (False, 4)])
    for loop in (load.closed_loop(7), load.open_loop(5000, 7), load.closed_loop(3)):
        goal = client.submitted.total() + 50
        async with loop as recorder:
            recorder.begin()
            await until(lambda goal=goal: client.submitted.total() > goal)
    account = load.write_counts()
    assert account.unknown == {2: client.submitted[2]}
    assert account.acknowledged + account.unknown == client.submitted
    assert (load.rejected, load.timed_out) == (client.submitted[1], client.submitted[2])
    assert list(client.queried) == [3]
    assert client.most_waiting == 7


async def test_an_open_loop_charges_a_held_back_call_from_when_it_was_due():
    client = FakeClient()
    client.is_open.clear()
    load = Load([client], [(False, 0)])
    async with load.open_loop(rate=10_000, most_waiting=1) as recorder:
        await until(lambda: client.waiting)
        await asyncio.sleep(0.2)
        client.is_open.set()
        await until(lambda: client.submitted.total() > 20)
    # Only the first call met the stall, but all were due near its start.
    assert recorder.percentile_ms(1) > 150
    assert load.unsent > 0


def test_a_workload_may_mix_reads_with_writes():
    pool, size = workload_pool(lambda random: random.choice([Read("abc"), "xyz"]), count=50)
    assert set(pool) == {(True, "abc"), (False, "xyz")}
    assert size == 4


async def test_nothing_overtakes_on_a_delayed_link():
    line, arrived, started = DelayLine(), [], time.monotonic()
    for number, delay in enumerate([0.05, 0.01, 0, 0.02]):
        line.add(delay, lambda number=number: arrived.append((number, time.monotonic() - started)))
    await until(lambda: len(arrived) == 4)
    assert [number for number, _ in arrived] == [0, 1, 2, 3]
    assert arrived[0][1] > 0.045
