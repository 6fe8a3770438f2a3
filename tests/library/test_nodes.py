"""`serve`, its events, and its data folder."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from tests.library.apps import Counter, Length, Toolbox, until

MIB = 1 << 20


async def take(events, count):
    async with asyncio.timeout(60), aclosing(events):
        return [await anext(events) for _ in range(count)]


async def test_events_show_batches_with_certificates_and_views_in_order():
    async with pbftnet.LocalCluster(Toolbox) as cluster:
        events = cluster.nodes[2].events()
        calls = [cluster.client.submit(each) for each in (["checked", 1], ["append", "a"])]
        await asyncio.gather(*calls, return_exceptions=True)
        await until(lambda: cluster.nodes[2].executed)
        await cluster.stop(0)
        batch, view = await take(events, 2)
    assert (batch.sequence, batch.requests) == (1, [("client", 1, ["append", "a"])])
    assert len(batch.certificate.signatures) >= 3
    assert (view.view, view.primary) == (1, cluster.config.committee.members[1])


async def test_events_resume_after_a_restart_or_say_that_the_history_is_compacted():
    async with pbftnet.LocalCluster(Length, nodes=1) as cluster:
        for request in "abc":
            await cluster.client.submit(request)
        await cluster.stop(0)
        node = await cluster.start(0)
        resumed = await take(node.events(since=1), 2)
        assert [event.requests for event in resumed] == [[("client", 2, "b")], [("client", 3, "c")]]
        for _ in range(48):
            await cluster.client.submit(bytes(4 * MIB))
        with pytest.raises(pbftnet.Compacted, match="replaced by a snapshot"):
            await take(node.events(since=0), 1)


async def test_a_node_starts_without_a_quorum_and_keeps_its_state_when_all_restart(tmp_path):
    path = pbftnet.found_committee(tmp_path).path
    for expected in (5, 10):
        async with AsyncExitStack() as stack:
            node = await stack.enter_async_context(pbftnet.serve(path, id=3, app=Counter()))
            call = asyncio.create_task(node.client.submit(5))
            for id in range(3):
                await stack.enter_async_context(pbftnet.serve(path, id=id, app=Counter()))
            assert await call == expected


async def test_a_node_that_diverges_raises_from_its_block_and_the_rest_serve():
    class Skewed(Counter):
        def execute(self, request, context):
            return super().execute(request + 1, context)

    async with pbftnet.LocalCluster(Counter) as cluster:
        await cluster.stop(3)
        with pytest.raises(pbftnet.Diverged, match="after sequence number 0, by 1"):
            async with pbftnet.serve(cluster.config, id=3, app=Skewed()):
                call = asyncio.create_task(cluster.client.submit(1))
                await asyncio.sleep(60)
        assert (await call, await cluster.client.submit(1)) == (1, 2)


async def test_a_state_that_cannot_be_saved_is_refused_at_the_start(tmp_path):
    class Unsavable(Counter):
        def snapshot(self):
            return {self.total}

    with pytest.raises(pbftnet.PbftnetError, match=r"Unsavable\.snapshot failed.*set is not"):
        async with pbftnet.serve(pbftnet.found_committee(tmp_path), id=0, app=Unsavable()):
            pass


async def test_a_founder_s_address_can_be_mended_in_the_file(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1)
    for expected in (1, 2):
        async with pbftnet.serve(config.path, id=0, app=Counter()) as node:
            assert await node.client.submit(1) == expected
        [address] = free_addresses(1)
        text = config.path.read_text().replace(node.committee.members[0].address, address)
        config.path.write_text(text)
