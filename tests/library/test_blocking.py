"""`connect_sync`."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbftnet
from tests.daemons.commands import run_process
from tests.library.apps import Counter, Toolbox

FORKING = """
import os, sys, pbftnet

client = pbftnet.connect_sync(sys.argv[1])
client.submit(1)
for uses_it in (True, False):
    if (pid := os.fork()) == 0:
        with client:
            sys.exit(client.submit(10) if uses_it else 0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), client.submit(100, timeout=10))
"""

INTERRUPTED = """
import signal, sys, pbftnet

signal.signal(signal.SIGALRM, signal.default_int_handler)
with pbftnet.connect_sync(sys.argv[1]) as client:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        client.submit(["checked", 1], endorse=True, timeout=None)
    except KeyboardInterrupt:
        print(client.submit(["append", 2]), client.submit(["append", 3]))
"""


async def test_threads_share_bundles_and_each_call_runs_once():
    def count(config):
        with pbftnet.connect_sync(config.path) as client, ThreadPoolExecutor(32) as threads:
            return sorted(threads.map(client.submit, [1] * 640)), client.query(None)

    async with pbftnet.LocalCluster(Counter) as cluster:
        assert await asyncio.to_thread(count, cluster.config) == (list(range(1, 641)), 640)
        assert cluster.nodes[0].executed < 320


async def test_errors_reach_the_calling_thread():
    def call(config):
        with pbftnet.connect_sync(config) as client:
            with pytest.raises(pbftnet.ApplicationError, match="no"):
                client.submit(["reject", "no"])
            with pytest.raises(TypeError, match="set is not a value"):
                client.query({1})
            assert client.submit(["checked", 1], endorse=True, idempotency_key="k") == [1]
            assert client.status().keys() == client.committee.by_id.keys()
        with pytest.raises(pbftnet.PbftnetError, match="closed"):
            client.submit(["echo", 1])

    async with pbftnet.LocalCluster(Toolbox, nodes=1) as cluster:
        await asyncio.to_thread(call, cluster.config)


def test_closing_releases_the_threads_that_wait(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        with pbftnet.connect_sync(pbftnet.found_committee(tmp_path)) as client:
            calls = [threads.submit(client.submit, 1, timeout=None) for _ in range(4)]
            with pytest.raises(pbftnet.OutcomeUnknown, match="no quorum"):
                client.submit(1, timeout=0.1)
        assert all(isinstance(call.exception(), pbftnet.PbftnetError) for call in calls)


async def test_a_forked_child_calls_for_itself_and_leaves_its_parent_connected():
    async with pbftnet.LocalCluster(Counter, nodes=1) as cluster:
        quiet = ("-W", "ignore::DeprecationWarning", "-u")
        result = await run_process(sys.executable, *quiet, "-c", FORKING, cluster.config.path)
        assert result == (0, "11 111\n0 211\n", "")


async def test_an_interrupted_call_that_was_not_sent_never_runs():
    class Slow(Toolbox):
        async def validate(self, request):
            while not self.items:
                await asyncio.sleep(0.001)
            return True

    async with pbftnet.LocalCluster(Slow, nodes=1) as cluster:
        result = await run_process(sys.executable, "-c", INTERRUPTED, cluster.config.path)
        assert result == (0, "[2] [2, 3]\n", "")
        assert await cluster.client.query(["items", None]) == [2, 3]
