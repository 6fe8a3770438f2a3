"""Which calls run, and in what order."""

import asyncio

import pytest

import pbftnet
from tests.library.apps import Toolbox


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(Toolbox) as cluster:
        yield cluster


async def test_a_call_from_another_loop_raises_and_does_not_run(cluster):
    for call in (cluster.client.submit(["append", 1]), cluster.client.status()):
        with pytest.raises(pbftnet.PbftnetError, match=r"another event loop.*connect_sync"):
            await asyncio.to_thread(asyncio.run, call)
    assert await cluster.client.submit(["append", 2]) == [2]


async def test_plain_and_endorsed_calls_run_in_the_order_made(cluster):
    submit = cluster.client.submit
    numbers = [1, 2, 3, -4, 5, 6, 7, 8]
    calls = [
        submit(["checked", n], endorse=True) if n in (2, -4, 5, 6) else submit(["append", n])
        for n in numbers
    ]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(outcomes[3], pbftnet.NotEndorsed)
    assert outcomes[-1] == [1, 2, 3, 5, 6, 7, 8]


async def test_a_slow_endorsement_holds_up_only_submissions_that_keep_order():
    verdict = asyncio.Event()

    class Slow(Toolbox):
        async def validate(self, request):
            return await verdict.wait()

    async with pbftnet.LocalCluster(Slow) as cluster:
        submit = cluster.client.submit
        aside = asyncio.create_task(submit(["checked", "aside"], endorse=True, in_order=False))
        await asyncio.sleep(0)
        assert await submit(["append", 1]) == [1]
        given_up = asyncio.create_task(submit(["checked", "given up"], endorse=True))
        cancelled = asyncio.create_task(submit(["append", "cancelled"]))
        behind = asyncio.create_task(submit(["append", 3]))
        await asyncio.sleep(0)
        assert await submit(["append", 2], in_order=False) == [1, 2]
        assert await cluster.client.query(["items", None]) == [1, 2]
        cancelled.cancel(), given_up.cancel()
        assert await behind == [1, 2, 3]
        verdict.set()
        assert await aside == [1, 2, 3, "aside"]


async def test_calls_given_up_before_they_were_sent_never_run(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1)
    async with pbftnet.connect(config) as client:
        calls = [client.submit(["append", number]) for number in range(3000)]
        calls.append(client.submit(["checked", 1], endorse=True))
        waits = (asyncio.wait_for(call, 0.05) for call in calls)
        outcomes = await asyncio.gather(*waits, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {TimeoutError}
        async with pbftnet.serve(config, id=0, app=Toolbox()):
            assert await client.submit(["append", "kept"]) == ["kept"]
