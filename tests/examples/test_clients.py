"""A committee is used from Flask, and through `pbftnet gateway` from curl and Node.js."""

import asyncio
import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pbftnet
from pbftnet.local.supervisor import COMMAND, Supervisor
from tests.daemons.commands import run_process, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "clients"


@pytest.fixture
async def cluster(monkeypatch):
    async with pbftnet.LocalCluster(pbftnet.KeyValue) as cluster:
        with monkeypatch.context() as patch:
            patch.chdir(cluster.config.folder)
            yield cluster


async def test_flask_serves_from_many_threads(cluster):
    def use():
        module = runpy.run_path(EXAMPLE / "flask_app.py")

        def save_and_follow(number):
            browser, url = module["app"].test_client(), f"https://example.org/{number}"
            assert browser.get(f"/links/{number}").status_code == 404
            assert browser.put(f"/links/{number}", data={"url": url}).status_code == 204
            assert browser.get(f"/links/{number}").location == url

        with module["client"], ThreadPoolExecutor(8) as threads:
            list(threads.map(save_and_follow, range(16)))

    await asyncio.to_thread(use)
    assert await cluster.client.query(["get", "links/7"]) == "https://example.org/7"


async def test_curl_and_node_use_the_gateway_which_stops_cleanly(cluster, tmp_path):
    argv, log = [*COMMAND, "gateway", "--port", "0", "--token-file", "token"], tmp_path / "log"
    async with Supervisor() as supervisor:
        gateway = await supervisor.start("the gateway", argv, log=log)
        url = (await until(lambda: re.search(r"(http://\S+)\n", log.read_text())))[1]
        curl = await run_process("sh", EXAMPLE / "curl.sh", url)
        assert curl == (0, '{"reply": null}\n{"reply": "blue"}\n', "")
        node = await run_process("node", EXAMPLE / "fetch.mjs", url)
        printed = "[ 18446744073709551617n, Uint8Array(2) [ 0, 255 ] ]\nchanged: exact\n"
        assert node == (0, printed, "")
        assert await cluster.client.query(["get", "exact"]) == [2**64 + 1, b"\0\xff"]
        assert await gateway.stop() == 0
    assert "Traceback" not in log.read_text()
