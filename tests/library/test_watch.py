"""`Client.watch`, and the same through each other interface."""

import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

import pbftnet
from pbftnet.client.watch import LAST_CURSOR
from tests.daemons.commands import cli
from tests.library.apps import until
from tests.library.test_gateway import caller_of


class Post(pbftnet.KeyValue):
    def execute(self, request, context):
        context.emit(request["text"], to=request.get("to"))


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(pbftnet.KeyValue) as cluster:
        yield cluster


async def first(count, notices):
    return [await anext(notices) for _ in range(count)]


def values(notices):
    return [notice.value for notice in notices]


async def test_the_key_value_store_emits_its_changes_and_a_cursor_resumes_after_one(cluster):
    client, changes = cluster.client, [["put", "a", Decimal(1)], ["delete", "a"], ["put", 2, None]]
    for request in (changes[0], ["get", "a"], changes[1], ["delete", "a"], changes[2]):
        await client.submit(request)
    notices = await first(3, client.watch(since=0))
    assert values(notices) == changes
    assert await first(2, client.watch(since=notices[0].cursor)) == notices[1:]
    async with client.watch() as from_now:
        assert await from_now.take(timeout=0.05) == []
        await client.submit(["put", "b", 1])
        assert values(await from_now.take()) == [["put", "b", 1]]


async def test_a_watch_has_no_gap_or_repeat_while_every_node_restarts(cluster):
    puts = [["put", number, number] for number in range(1200)]
    async with cluster.client.watch() as notices:
        heard = asyncio.create_task(first(len(puts), notices))
        for id in range(4):
            calls = asyncio.gather(*map(cluster.client.submit, puts[300 * id :][:300]))
            await cluster.stop(id)
            await calls
            await cluster.start(id)
        assert values(await heard) == puts


async def test_a_client_sees_only_what_was_sent_to_it():
    async with pbftnet.LocalCluster(Post, clients=["acme", "bolt"]) as cluster:
        for request in ({"text": 1, "to": ["acme"]}, {"text": 2, "to": ["bolt"]}, {"text": 3}):
            await cluster.client.submit(request)
        for name, seen in (("acme", [1, 3]), ("bolt", [2, 3])):
            assert values(await first(2, cluster.clients[name].watch(since=0))) == seen


async def test_a_watch_outlives_a_timeout_and_ends_when_closed_or_dropped():
    async with pbftnet.LocalCluster(pbftnet.KeyValue, nodes=1) as cluster:
        client, node = cluster.client, cluster.nodes[0]
        kept, dropped = client.watch(since=0), client.watch(since=0)
        await until(lambda: node.report().gauges["watches"] == 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(kept), 0.01)
        await client.submit(["put", 1, 1])
        assert (await anext(kept)).value == ["put", 1, 1]
        waiting = asyncio.create_task(anext(kept, "ended"), eager_start=True)
        await kept.aclose()
        assert await waiting == "ended"
        del dropped
        gc.collect()
        await until(lambda: node.report().gauges["watches"] == 0)
        waiting = asyncio.create_task(client.watch(since=1).take(), eager_start=True)
        for since in ("1", -1, 2**60 + 1):
            with pytest.raises(ValueError, match="cursor"):
                client.watch(since=since)
    with pytest.raises(pbftnet.PbftnetError, match="client is closed"):
        await waiting


async def test_the_last_cursor_is_one_that_nodes_take():
    async with (
        pbftnet.LocalCluster(pbftnet.KeyValue, nodes=1) as cluster,
        cluster.client.watch(since=LAST_CURSOR),
    ):
        await until(lambda: cluster.nodes[0].report().gauges["watches"] == 1)


async def test_a_key_that_is_not_admitted_is_told_so(cluster):
    async with pbftnet.connect(cluster.config, pbftnet.Key.generate()) as stranger:
        with pytest.raises(pbftnet.Refused, match="does not admit"):
            await anext(stranger.watch(since=0))


async def test_a_watch_too_far_behind_is_compacted():
    async with pbftnet.LocalCluster(pbftnet.KeyValue, nodes=1) as cluster:
        client = cluster.client
        for _ in range(100):
            for _ in range(8):
                await client.submit(["put", "big", bytes(2**20)])
            try:
                await anext(client.watch(since=0))
            except pbftnet.Compacted:
                break
        async with caller_of(client) as http, http.stream("GET", "/watch?since=0") as response:
            assert b'"type": "Compacted"' in await response.aread()


async def test_a_blocking_watch_is_a_loop_that_another_thread_can_end(cluster):
    def use():
        with pbftnet.connect_sync(cluster.config) as client, ThreadPoolExecutor(1) as thread:
            with client.watch() as notices:
                assert notices.take(timeout=0.01) == []
                for number in range(3):
                    client.submit(["put", number, 0])
                assert [next(notices).value[1] for _ in range(3)] == [0, 1, 2]
                rest = thread.submit(list, notices)
            assert rest.result() == []

    await asyncio.to_thread(use)


async def test_the_gateway_gives_server_sent_events_and_resumes_from_the_last_id(cluster):
    async def next_event(response):
        fields = {}
        async for line in response.aiter_lines():
            if line and not line.startswith(":"):
                name, _, fields[name] = line.partition(": ")
            elif fields:
                break
        return fields["id"], json.loads(fields["data"])

    async with caller_of(cluster.client) as http:
        async with http.stream("GET", "/watch") as response:
            assert response.headers["Content-Type"] == "text/event-stream"
            for key in ("a\n\ndata: \u2028", "b"):
                await cluster.client.submit(["put", key, b"\xff"])
            id, notice = await next_event(response)
        put = ["put", "a\n\ndata: \u2028", {"$bytes": "/w=="}]
        assert notice == {"cursor": int(id), "value": put}
        async with http.stream("GET", "/watch?since=0", headers={"Last-Event-ID": id}) as response:
            assert (await next_event(response))[1]["value"][1] == "b"
        assert (await http.get("/watch?since=-1")).status_code == 400
        await until(lambda: not any(n.report().gauges["watches"] for n in cluster.nodes.values()))


async def test_the_command_prints_a_line_for_each_notice(cluster):
    await asyncio.gather(*(cluster.client.submit(["put", number, 0]) for number in range(5)))
    result = await cli("watch", "--since", 0, "--count", 3, "--config", cluster.config.path)
    assert [json.loads(line)["value"][1] for line in result.out.splitlines()] == [0, 1, 2]
