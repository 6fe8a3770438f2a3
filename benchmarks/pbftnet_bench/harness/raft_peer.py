"""PySyncObj as a yardstick, on its best terms: no disk, and load from inside its leader."""

import asyncio
import socket
import sys
import time
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.local.supervisor import Supervisor
from pbftnet.p2p.addresses import parse_address
from pbftnet.protocol.limits import MIB
from pbftnet_bench.harness.cluster import module_command, temporary_folder
from pbftnet_bench.harness.load.recorder import STEP_S, Recorder
from pbftnet_bench.harness.results import Result
from pbftnet_bench.harness.settings import Settings, most_waiting
from pbftnet_bench.harness.workloads import Tally, payloads

# Importing it replaces socket.inet_ntop with a function that works only on Windows.
with patch.object(socket, "inet_ntop", socket.inet_ntop):
    from pysyncobj import FAIL_REASON, SyncObj, SyncObjConf, replicated

_TICK_S = 0.001
_USUAL_INFLIGHT = 2000
_SPARE_S = 60.0


class RaftTally(SyncObj):  # type: ignore[misc]
    def __init__(self, own: str, others: list[str], inflight: int) -> None:
        tuning = SyncObjConf(
            autoTick=False,
            appendEntriesPeriod=0.002,
            appendEntriesUseBatch=inflight > 1,
            appendEntriesBatchSizeBytes=2 * MIB,
            sendBufferSize=2 * MIB,
            recvBufferSize=2 * MIB,
            commandsQueueSize=inflight + 1,
            connectionRetryTime=0.1,
            # Patient, so that a busy machine does not cost it an election.
            raftMinTimeout=1.5,
            raftMaxTimeout=3.0,
        )
        super().__init__(own, others, tuning)
        self.tally = Tally()

    @replicated  # type: ignore[untyped-decorator]
    def execute(self, request: bytes) -> int:
        return self.tally.execute(request, None)  # type: ignore[arg-type]


async def run_pysyncobj(settings: Settings) -> Result:
    """A closed loop without faults, on the 2f+1 nodes that outlive as many crashes."""
    count = 2 * ((settings.nodes - 1) // 3) + 1
    addresses = [f"{a.host}:{a.port}" for a in map(parse_address, free_addresses(count))]
    with temporary_folder(settings.folder) as folder:
        output = Path(folder, "result.json")
        command = [
            *module_command("raft_peer"),
            msgspec.json.encode(settings).decode(),
            str(output),
        ]
        async with Supervisor() as supervisor:
            for id, own in enumerate(addresses):
                argv = [*command, own, *(other for other in addresses if other != own)]
                await supervisor.start(f"PySyncObj node {id}", argv, log=Path(folder, f"{id}.log"))
            deadline = time.monotonic() + settings.warm_up + settings.duration + _SPARE_S
            while not output.exists():
                for child in supervisor.children:
                    if child.returncode is not None:
                        raise child.failure()
                if time.monotonic() > deadline:
                    raise pbftnet.PbftnetError("PySyncObj kept no leader for the length of the run")
                await asyncio.sleep(STEP_S)
        return msgspec.json.decode(output.read_bytes(), type=Result)


def _serve(settings: Settings, output: Path, own: str, others: list[str]) -> None:
    usual = min(_USUAL_INFLIGHT, most_waiting(1024 * settings.size))
    inflight = settings.clients * settings.inflight if settings.inflight else usual
    node = RaftTally(own, others, inflight)
    while True:
        node.doTick(_TICK_S)
        if node._isLeader() and (recorder := _load(node, settings, inflight)):
            shape = Result(
                system="pysyncobj",
                nodes=len(others) + 1,
                size=settings.size,
                clients=1,
                inflight=inflight,
            )
            encoded = msgspec.json.encode(shape.timed_by(recorder))
            pbftnet.write_atomically(output, encoded, mode=0o600, replace=True)
            while True:
                time.sleep(1)


def _load(node: RaftTally, settings: Settings, inflight: int) -> Recorder | None:
    """None if the node stopped leading."""
    recorder, requests, clock = Recorder(), cycle(payloads(settings.size)), time.perf_counter

    def send(started: float) -> None:
        def on_reply(_: Any, failure: int) -> None:
            if failure == FAIL_REASON.SUCCESS:
                recorder.times.append(now := clock())
                recorder.latencies.append(now - started)
                send(now)

        node.execute(next(requests), callback=on_reply)

    for _ in range(inflight):
        send(clock())
    for seconds in (settings.warm_up, settings.duration):
        recorder.begin()
        while recorder.elapsed_s < seconds:
            node.doTick(_TICK_S)
            if len(recorder.times) > _USUAL_INFLIGHT:
                recorder.fold()
            if not node._isLeader():
                return None
    recorder.end()
    recorder.fold()
    return recorder


if __name__ == "__main__":
    _, encoded, path, own, *others = sys.argv
    _serve(msgspec.json.decode(encoded, type=Settings), Path(path), own, others)
