"""A daemon tunes the garbage collector, and must still free what an application drops."""

import weakref

import pbftnet
from pbftnet_bench.operations import open_drill
from tests.daemons.commands import until
from tests.library.apps import Counter

KNOTS = weakref.WeakSet()


class Knot:
    def __init__(self):
        self.itself = self


class Tangler(Counter):
    def execute(self, request, context):
        KNOTS.add(Knot())

    def query(self, request, context):
        return not KNOTS


async def test_a_few_cycles_are_collected_too(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    config = pbftnet.found_committee(tmp_path, nodes=1, app="tests.daemons.test_memory:Tangler")
    async with open_drill(config) as drill:
        await drill.client.submit(None)
        await until(lambda: drill.client.query(None))
