"""What `LocalCluster` does for the author of an application."""

import asyncio

import pytest

import pbftnet
from tests.library.apps import Toolbox


class Hoarder(pbftnet.Application):
    def execute(self, request, context):
        vars(self)[str(context.index)] = {request} if request == "set" else request

    def snapshot(self):
        return vars(self)

    def restore(self, state):
        self.__dict__ = state


async def test_each_client_calls_under_its_own_name():
    async with pbftnet.LocalCluster(Toolbox, clients=["bolt", "acme"]) as cluster:
        assert cluster.client is cluster.clients["bolt"]
        for name, client in cluster.clients.items():
            assert (await client.submit(["context", None]))[0] == name
    with pytest.raises(pbftnet.ConfigError, match="list of one or more names"):
        pbftnet.LocalCluster(Toolbox, clients="acme")


@pytest.mark.parametrize("before", [b"", bytes(2**20)], ids=["small", "large"])
async def test_the_request_that_leaves_an_unsavable_state_fails(before):
    async with pbftnet.LocalCluster(Hoarder) as cluster:
        await cluster.client.submit(before)
        text = r"cannot be saved after request 2 \('set' from client\).*set is not a value"
        with pytest.raises(pbftnet.PbftnetError, match=text):
            await cluster.client.submit("set")


async def test_the_request_is_named_among_many():
    with pytest.raises(pbftnet.PbftnetError, match=r"after request 51 \('set'"):
        async with pbftnet.LocalCluster(Hoarder) as cluster:
            await asyncio.gather(*map(cluster.client.submit, [*range(50), "set", *range(50)]))


async def test_an_unsavable_state_that_no_call_reported_is_raised_on_exit():
    with pytest.raises(pbftnet.PbftnetError, match="'set' from node-0"):
        async with pbftnet.LocalCluster(Hoarder, nodes=1) as cluster:
            await cluster.nodes[0].client.submit("set")


async def test_a_large_state_is_not_saved_after_every_request():
    class Counted(Hoarder):
        saves = 0

        def snapshot(self):
            Counted.saves += 1
            return super().snapshot()

    async with pbftnet.LocalCluster(Counted, nodes=1) as cluster:
        await cluster.client.submit(bytes(10_000))
        await asyncio.gather(*map(cluster.client.submit, range(2000)))
    assert 0 < Counted.saves < 50
