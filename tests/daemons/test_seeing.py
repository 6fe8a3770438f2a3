"""Status, metrics, the health check and logs."""

import asyncio
import json
import signal
from contextlib import AsyncExitStack

import psutil
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

import pbftnet
from pbftnet.admin.status import CommitteeStatus
from pbftnet.local.supervisor import COMMAND, Supervisor
from pbftnet.simulation.faults.behaviours import Equivocate
from pbftnet_bench.harness.faulty_node import FaultyDriver, Orders
from tests.daemons.commands import cli, fetch, succeed, until


async def test_a_daemon_shows_its_state_and_hands_over_on_ctrl_c(config, members):
    log = config.folder / "log"
    async with Supervisor() as supervisor, AsyncExitStack() as stack:
        daemon = await supervisor.start_node(config, 0, "--log-json", log=log)
        await supervisor.wait_until_serving(config)
        status, reason = await fetch(config, 0, "/health")
        assert status == 503 and "quorum is 3" in reason
        listening = [c for c in psutil.Process(daemon.pid).net_connections() if not c.raddr]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"] * 2

        others = await stack.enter_async_context(members(config, 1, 2, 3))
        await until(lambda: all(len(node.report().connected) == 3 for node in others))
        await succeed("kv", "put", "a", "b")

        async def metrics_show_it():
            families = text_string_to_metric_families((await fetch(config, 0, "/metrics"))[1])
            values = {sample.name: sample.value for each in families for sample in each.samples}
            return values["pbftnet_requests_total"] == values["pbftnet_healthy"] == 1 and values

        values = await until(metrics_show_it)
        assert values["pbftnet_request_latency_seconds_count"] == 1
        assert values["pbftnet_sync_seconds_sum"] > 0 and values["pbftnet_data_bytes"] > 0
        assert {"pbftnet_queue_size", "pbftnet_snapshot_bytes"} < values.keys()
        assert await fetch(config, 0, "/health") == (200, "ok\n")
        nodes = (await succeed("status", "--json")).json["nodes"]
        assert [node["role"] for node in nodes] == ["primary", "backup", "backup", "backup"]

        daemon.send_signal(signal.SIGINT)
        assert await daemon.wait() == 0
        summary = (await succeed("status", "--json")).json
        assert (summary["quorum"], summary["whole"], summary["primary"]) == (True, False, 1)
        assert [node["reachable"] for node in summary["nodes"]] == [False, True, True, True]
        assert (summary["nodes"][1]["application"], summary["version"]) == ("KeyValue", 1)
        strict = await cli("status", "--strict")
        assert strict.code == 5 and "Node 0: cannot reach" in strict.out

    messages = [json.loads(line)["message"] for line in log.read_text().splitlines()]
    assert any("entered view 1, led by node 1, because" in message for message in messages)
    assert messages[-1] == "node 0 has stopped"


async def test_status_watch_follows_the_committee_until_ctrl_c(config, members):
    log = config.folder / "log"
    async with Supervisor() as supervisor:
        watch = await supervisor.start("status", [*COMMAND, "status", "--watch", "--json"], log=log)
        await until(lambda: '"quorum": false' in log.read_text())
        async with members(config, 0, 1, 2):
            await until(lambda: '"quorum": true' in log.read_text())
        watch.send_signal(signal.SIGINT)
        assert await watch.wait() == 130
    assert all("nodes" in json.loads(line) for line in log.read_text().splitlines() if line)


async def test_status_shows_signed_proof_of_equivocation_and_ignores_a_false_one(config, members):
    async with (
        pbftnet.serve(config, id=0, app=pbftnet.KeyValue(), driver_class=FaultyDriver) as liar,
        members(config, 1, 2, 3) as others,
        pbftnet.connect(config) as client,
    ):
        nodes = [liar, *others]
        liar.engine.driver.obey(Orders(f"{Equivocate.__module__}:Equivocate"))
        await until(lambda: all(len(node.report().connected) == 3 for node in nodes))

        async def is_caught():
            await asyncio.gather(*(client.submit(["put", key, 0]) for key in "ab"))
            return any(node.report().evidence for node in nodes[1:])

        await until(is_caught)
        (evidence,) = (await cli("status", "--json")).json["evidence"]
        assert evidence["member"] == 0
        assert len({vote["digest"] for vote in evidence["votes"]}) == 2
        status = await cli("status", "--strict")
        assert status.code != 0 and "Node 0: it signed two conflicting" in status.out

        report = next(report for node in nodes if (report := node.report()).evidence)
        proof = report.evidence[0]
        framed = replace(proof, votes=tuple(replace(vote, signer=2) for vote in proof.votes))
        lie = replace(report, evidence=(framed,), executed=10**9)
        reports = {node.id: replace(node.report(), evidence=()) for node in nodes} | {0: lie}
        found = CommitteeStatus(config.committee, reports)
        assert not found.evidence and found.executed < 10**9
