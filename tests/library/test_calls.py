"""What a caller of the public client sees."""

import asyncio
import time
from functools import reduce

import pytest
import uvloop

import pbftnet
from tests.library.apps import Counter, Length, Toolbox

MIB = 1 << 20


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(Toolbox) as cluster:
        yield cluster


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_ten_thousand_calls_run_once_each_in_order_on_any_loop(run):
    async def count():
        async with pbftnet.LocalCluster(Counter, nodes=4) as cluster:
            totals = await asyncio.gather(*(cluster.client.submit(1) for _ in range(10_000)))
            return totals, await cluster.client.query(None, timeout=30)

    assert run(count()) == (list(range(1, 10_001)), 10_000)


async def test_values_come_back_as_they_went(cluster):
    values = [None, True, -1.5, "é\0", b"\xff", 10**40, -(2**64), 2**64 - 1, [], {}]
    values += [{1: [2], None: {b"k": 10**30}, 2.5: "x", 10**20: 0}]
    assert await cluster.client.submit(["echo", values]) == values
    assert await cluster.client.query(["echo", (1, (2,))]) == [1, [2]]


async def test_a_request_that_is_not_a_value_fails_alone(cluster):
    calls = [cluster.client.submit(["echo", each]) for each in (1, {2}, 3)]
    one, error, three = await asyncio.gather(*calls, return_exceptions=True)
    assert (one, three, type(error)) == (1, 3, TypeError)
    assert "set is not a value" in str(error)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (reduce(lambda inner, _: [inner], range(100), 0), "nested more than 100 deep"),
        ({(1, 2): 3}, "key is not a scalar"),
        ({number * (2**61 - 1): 0 for number in range(100)}, "big integers have one hash"),
    ],
)
@pytest.mark.parametrize("call", ["submit", "query"])
async def test_a_request_of_a_harmful_shape_is_refused_alone(cluster, call, value, reason):
    calls = [getattr(cluster.client, call)(["echo", each]) for each in (1, value, 3)]
    one, error, three = await asyncio.gather(*calls, return_exceptions=True)
    assert (one, three, type(error)) == (1, 3, pbftnet.Refused)
    assert reason in str(error)


async def test_an_exception_reaches_its_caller_alone_and_the_replicas_live_on(cluster):
    requests = [["reject", {"why": 10**30}], ["unknown", "secret"], ["set", 1], ["echo", "fine"]]
    calls = map(cluster.client.submit, requests)
    *errors, fine = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [pbftnet.ApplicationError] * 3
    assert [(error.type, error.data) for error in errors] == [
        ("Reject", {"why": 10**30}),
        ("KeyError", None),
        ("TypeError", None),
    ]
    assert fine == "fine"


async def test_a_reply_is_not_changed_by_the_requests_after_it(cluster):
    calls = [cluster.client.submit(["append", each]) for each in "ab"]
    assert await asyncio.gather(*calls) == [["a"], ["a", "b"]]


async def test_the_context_names_the_caller_and_rises(cluster):
    first = await cluster.client.submit(["context", None])
    second = await cluster.nodes[2].client.submit(["context", None])
    assert (first[:4], second[:4]) == (["client", None, 1, 1], ["node-2", 2, 2, 2])
    assert time.time() - 300 < first[4] <= second[4] <= time.time()


async def test_sixteen_mebibytes_go_each_way_and_more_is_refused(cluster):
    async with pbftnet.LocalCluster(Length) as lengths:
        assert await lengths.client.submit(bytes(16 * MIB), timeout=120) == 16 * MIB
        with pytest.raises(pbftnet.TooLarge, match="16 MiB"):
            await lengths.client.submit(bytes(16 * MIB + 1))
    assert await cluster.client.submit(["zeros", 16 * MIB], timeout=120) == bytes(16 * MIB)
    with pytest.raises(pbftnet.Refused, match="reply is past the 16 MiB limit"):
        await cluster.client.submit(["zeros", 16 * MIB + 1])


@pytest.mark.parametrize("call", ["submit", "query"])
async def test_many_large_replies_in_one_turn_all_arrive(cluster, call):
    calls = [getattr(cluster.client, call)(["zeros", MIB], timeout=120) for _ in range(40)]
    assert await asyncio.gather(*calls) == [bytes(MIB)] * 40


async def test_a_timeout_says_that_the_outcome_is_unknown_and_why(cluster):
    await cluster.stop(2), await cluster.stop(3)
    with pytest.raises(TimeoutError, match="outcome is unknown: there is no quorum, with 2 of 4"):
        await cluster.client.submit(["append", 1], timeout=0.5, idempotency_key="k")
    await cluster.start(3)
    async with pbftnet.connect(cluster.config.path) as other:
        assert await other.submit(["append", 1], idempotency_key="k") == [1]
        with pytest.raises(pbftnet.Refused, match="used for another request"):
            await other.submit(["append", 2], idempotency_key="k")
    assert await cluster.client.submit(["items", None]) == [1]


async def test_a_cancelled_call_holds_up_no_other(cluster):
    cancelled = asyncio.create_task(cluster.client.submit(["echo", 1]))
    await asyncio.sleep(0)
    cancelled.cancel()
    assert await cluster.client.submit(["echo", 2]) == 2


async def test_an_endorsed_payload_runs_only_if_a_quorum_validates_it(cluster):
    assert await cluster.client.submit(["checked", 1], endorse=True) == [1]
    with pytest.raises(pbftnet.NotEndorsed, match="declined"):
        await cluster.client.submit(["checked", -1], endorse=True)
    with pytest.raises(pbftnet.NotEndorsed, match="endorse=True"):
        await cluster.client.submit(["checked", 2])
    assert await cluster.client.query(["items", None]) == [1]


async def test_a_key_outside_the_committee_file_is_refused(cluster):
    async with pbftnet.connect(cluster.config, key=pbftnet.Key.generate()) as stranger:
        with pytest.raises(pbftnet.Refused, match="does not admit this key"):
            await stranger.submit(["append", 1])
        assert set((await stranger.status()).values()) == {None}
    with pytest.raises(pbftnet.PbftnetError, match="closed"):
        await stranger.submit(["append", 1])
