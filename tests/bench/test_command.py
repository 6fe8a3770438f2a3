"""`pbftnet bench` against real daemons."""

import asyncio
import json
import subprocess
from dataclasses import replace

import pytest

import pbftnet
from pbftnet.local.supervisor import COMMAND
from pbftnet_bench.harness.load.watchers import Watchers
from pbftnet_bench.harness.run import prepared, run
from pbftnet_bench.harness.settings import Settings

BRIEF = ("--warm-up", "0.2", "--inflight", "20")

MINE = """
import asyncio, pathlib, psutil
import pbftnet
from pbftnet.simulation import Read

class Sum(pbftnet.KeyValue):
    def execute(self, request, context):
        if request == 3:
            raise pbftnet.Reject("not three")

    def query(self, request, context):
        return 0

def requests(random):
    return random.choice([1, 2, 3, Read(None)])

async def pause(cluster):
    cluster.freeze(0)
    while (state := psutil.Process(cluster.nodes[0].pid).status()) != "stopped":
        await asyncio.sleep(0.01)
    pathlib.Path("state").write_text(state)
    return lambda: cluster.thaw(0)
"""


def bench(folder, *arguments):
    (folder / "data").mkdir()
    argv = [*COMMAND, "bench", "--json", "--folder", folder / "data", *BRIEF, *arguments]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not list((folder / "data").iterdir())
    document = json.loads(done.stdout)
    assert (document["lost"], document["duplicated"], document["replicas_agree"]) == (0, 0, True)
    return document


def test_killing_the_primary_changes_the_view_and_loses_nothing(tmp_path):
    out = tmp_path / "my résultats"
    document = bench(tmp_path, "--duration", "2", "--fault", "crash-primary", "--out", out)
    assert document["view_changes"] >= 1
    assert [mark["label"] for mark in document["marks"]].count("crash-primary") == 1
    assert 0 < document["p50_ms"] <= document["p99_ms"] <= document["max_ms"]
    assert 0 < document["idle_rss_mb"] <= document["peak_rss_mb"]
    written = {path.name for path in out.iterdir()}
    assert written == {"results.json", "results.md", "latency.png", "timeline.png"}


def test_a_users_own_application_workload_and_fault(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    own = ("--app", "mine:Sum", "--workload", "mine:requests", "--fault", "mine:pause@0.1-0.6")
    document = bench(tmp_path, "--nodes", "1", "--duration", "1", *own)
    assert document["rejected"] > 0
    assert [mark["label"] for mark in document["marks"]] == ["mine:pause", "mine:pause ends"]
    assert (tmp_path / "state").read_text() == "stopped"


def test_the_peer_is_measured_in_the_same_run(tmp_path):
    document = bench(tmp_path, "--nodes", "1", "--duration", "0.5", "--peer", "pysyncobj")
    (peer,) = document["peers"]
    assert (peer["system"], peer["lost"]) == ("pysyncobj", None)
    assert peer["ops_per_second"] > 0


async def test_a_byzantine_primary_on_slow_links_is_replaced(tmp_path):
    settings = Settings(clients=1, inflight=5, duration=2, warm_up=0, faults=("wan", "censor@0.5"))
    result = await run(replace(settings, folder=str(tmp_path)))
    assert result.problems == []
    assert result.view_changes >= 1
    assert result.p50_ms > 4 * 45  # Request, pre-prepare, prepare and reply.


async def test_a_flood_is_part_of_the_audit(tmp_path):
    settings = Settings(nodes=1, inflight=5, duration=0.5, warm_up=0, faults=("flood@0",))
    async with prepared(replace(settings, folder=str(tmp_path))) as trial:
        result = await trial.measure()
    assert trial.cluster.other_writes[0].acknowledged.total() > 1000
    assert (result.lost, result.duplicated) == (0, 0)


async def test_a_running_store_is_left_as_it_was_found():
    async with pbftnet.LocalCluster(pbftnet.KeyValue, nodes=4) as local:
        await local.client.submit(["put", "mine", 1])
        config = str(local.config.path)
        result = await run(Settings(config=config, rate=200, duration=0.3, warm_up=0))
        assert (result.problems, result.startup_s) == ([], None)
        executed = max(node.executed for node in local.nodes.values())
        while local.nodes[0].executed < executed:
            await asyncio.sleep(0.01)
        assert local.nodes[0].app.items == {"mine": 1}


async def test_another_running_application_is_sent_no_writes_without_a_workload():
    class Other(pbftnet.KeyValue):
        def query(self, request, context):
            return 0

    async with pbftnet.LocalCluster(Other, nodes=1) as local:
        with pytest.raises(pbftnet.ConfigError, match="--workload"):
            await run(Settings(config=str(local.config.path)))
        assert local.nodes[0].report().requests == 0


@pytest.mark.parametrize("via", ["gather", "threads", "gateway"])
async def test_each_interface_is_audited_with_reads_among_its_writes(tmp_path, via):
    settings = Settings(nodes=1, clients=1, inflight=8, via=via, reads=0.5, duration=0.3, warm_up=0)
    async with prepared(replace(settings, folder=str(tmp_path))) as trial:
        result = await trial.measure()
        writes = sum((await trial.cluster.clients[0].query(None)).values())
    assert (result.problems, result.via) == ([], via)
    assert writes >= 4


async def test_watchers_are_timed_and_their_notices_checked(tmp_path):
    settings = Settings(nodes=1, clients=1, rate=200, watchers=2, duration=0.5, warm_up=0)
    async with prepared(replace(settings, folder=str(tmp_path))) as trial:
        await trial.fill()
        result = await trial.measure()
        assert (result.problems, result.wrong_notices) == ([], 0)
        assert 0 < result.notice_p50_ms <= result.notice_p99_ms


async def test_a_notice_of_another_put_is_counted_as_wrong():
    async with pbftnet.LocalCluster(pbftnet.KeyValue, nodes=1) as local:
        watchers = Watchers(local.client, [local.client])
        async with watchers.watching(patience_s=60):
            await local.client.submit(["put", "other", 1])
            await watchers.submit(["put", "expected", 1], 60)
    assert watchers.wrong > 0
