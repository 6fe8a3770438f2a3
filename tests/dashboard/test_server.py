"""The command and its server, with no browser."""

import asyncio
import signal
import sys
from asyncio.subprocess import PIPE

import aiohttp
import pytest

import pbftnet
from pbftnet_cli.dashboard.server import serve_dashboard
from tests.daemons.commands import until

WITHOUT_EXTRAS = """
import sys
from importlib.abc import MetaPathFinder

class Absent(MetaPathFinder):
    def find_spec(self, name, *_):
        if name in ("web3", "eth_account", "eth_utils", "numpy"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())
from pbftnet_cli.main import main
main()
"""


@pytest.fixture
def config(tmp_path):
    return pbftnet.found_committee(tmp_path)


@pytest.fixture
async def http(config):
    async with serve_dashboard(config, 0) as url, aiohttp.ClientSession(url) as session:
        yield session


async def test_it_answers_only_its_own_page_and_only_reads(http):
    for status, method, path, headers in [
        (200, "GET", "/api/overview", {"Host": "localhost:9", "Origin": "http://localhost:9"}),
        (403, "GET", "/api/overview", {"Host": "rebound.example"}),
        (403, "GET", "/api/overview", {"Origin": "http://127.0.0.1:9"}),
        (405, "POST", "/api/overview", {}),
        (404, "GET", "/api/tasks/0x12", {}),
        (400, "GET", "/api/tasks/0x12?round=last", {}),
        (404, "GET", "/..%2Fserver.py", {}),
        (404, "GET", "/missing.js", {}),
    ]:
        async with http.request(method, path, headers=headers) as response:
            assert response.status == status, (path, headers)
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


async def test_a_port_in_use_is_named(config):
    async with serve_dashboard(config, 0) as url:
        with pytest.RaisesGroup(pytest.RaisesExc(pbftnet.ConfigError, match="it is in use")):
            async with serve_dashboard(config, int(url.rpartition(":")[2])):
                pass


@pytest.mark.parametrize("table", ["", f'[chain]\nmeta = "0x{"11" * 20}"\n'], ids=["off", "on"])
async def test_the_command_needs_no_extra_off_a_chain_and_names_it_on_one(config, table):
    config.path.write_text(config.path.read_text() + table)
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "dashboard", "--port", "0"]
    process = await asyncio.create_subprocess_exec(*command, cwd=config.folder, stdout=PIPE)
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        async with aiohttp.ClientSession(url) as http:

            async def overview():
                found = await (await http.get("/api/overview")).json()
                return found["committee"] and found

            found = await until(overview)
        assert found["committee"]["obstacle"].startswith("0 of 4 members answer")
        assert "[chain]" in found["chain"]["missing"] if table else found["chain"] is None
    finally:
        process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0
