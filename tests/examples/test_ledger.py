import importlib
import os
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import httpx
import pytest

import pbftnet
from pbftnet.local.supervisor import Supervisor
from tests.daemons.commands import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "ledger"
BANKS = ("treasury", "north", "south")


@pytest.fixture
def run_banks(tmp_path, monkeypatch):
    """Starts three of the four members, each inside its own service."""
    monkeypatch.syspath_prepend(EXAMPLE)
    service = importlib.import_module("service")
    config = pbftnet.found_committee(tmp_path, clients=BANKS)

    async def run(stack):
        callers = []
        for id, name in enumerate(BANKS):
            app = service.create_service(config, id, name, token=f"{name}'s")
            await stack.enter_async_context(app.router.lifespan_context(app))
            caller = httpx.AsyncClient(
                transport=httpx.ASGITransport(app),
                base_url="http://bank",
                headers={"Authorization": f"Bearer {name}'s"},
            )
            callers.append(await stack.enter_async_context(caller))
        return callers

    return run


def pay(caller, path, to, amount, key):
    return caller.post(path, json={"to": to, "amount": amount}, headers={"Idempotency-Key": key})


async def open_and_fund(treasury, north, south):
    (await north.put("/accounts/north/a")).raise_for_status()
    (await south.put("/accounts/south/b")).raise_for_status()
    (await pay(treasury, "/issues", "north/a", 10**30, "first")).raise_for_status()


async def test_each_bank_may_touch_only_its_own_accounts(run_banks):
    async with AsyncExitStack() as stack:
        treasury, north, south = await run_banks(stack)
        await open_and_fund(treasury, north, south)
        from_a = "/accounts/north/a/transfers"
        attempts = [
            (403, await pay(south, from_a, "south/b", 1, "theft")),
            (403, await pay(south, "/issues", "south/b", 1, "forgery")),
            (403, await south.get("/accounts/north/a")),
            (403, await south.put("/accounts/north/c")),
            (422, await pay(north, from_a, "south/b", -1, "negative")),
            (409, await pay(north, from_a, "south/b", 10**30 + 1, "overdraft")),
            (404, await pay(north, from_a, "south/nobody", 1, "astray")),
            (401, await north.get("/accounts/north/a", headers=south.headers)),
        ]
        assert [got.status_code for _, got in attempts] == [wanted for wanted, _ in attempts]
        assert (await north.get("/accounts/north/a")).json() == {"balance": 10**30}
        assert (await south.get("/accounts/south/b")).json() == {"balance": 0}


async def test_a_payment_repeated_after_every_service_restarted_is_made_once(run_banks):
    payment = ("/accounts/north/a/transfers", "south/b", 7, "invoice-1")
    async with AsyncExitStack() as stack:
        treasury, north, south = await run_banks(stack)
        await open_and_fund(treasury, north, south)
        first = (await pay(north, *payment)).raise_for_status()
    async with AsyncExitStack() as stack:
        _, north, south = await run_banks(stack)
        assert (await pay(north, *payment)).json() == first.json()
        assert (await pay(north, *payment[:2], 8, "invoice-1")).status_code == 409
        assert (await south.get("/accounts/south/b")).json() == {"balance": 7}


FAILING_DISK = """
import os, uvicorn, ledger

def failing(*_):
    raise OSError(5, "Input/output error")

def execute(*_):
    os.fsync = os.fdatasync = failing

ledger.Ledger.execute = execute
uvicorn.run("service:from_environment", factory=True, port=0)
"""


async def test_the_service_exits_when_its_node_dies(tmp_path):
    config = pbftnet.found_committee(tmp_path, nodes=1)
    settings = {"LEDGER_NODE": "0", "LEDGER_CLIENT": "client", "LEDGER_TOKEN": "token"}
    argv = [sys.executable, "-c", f"import sys; sys.path += [{str(EXAMPLE)!r}]{FAILING_DISK}"]
    log = tmp_path / "log"
    async with Supervisor() as supervisor, pbftnet.connect(config) as client:
        service = await supervisor.start("service", argv, tmp_path, os.environ | settings, log)
        await until(lambda: "Uvicorn running" in log.read_text() or service.returncode)
        while service.returncode is None:
            with suppress(pbftnet.OutcomeUnknown):
                await client.submit("anything", timeout=0.2)
    assert service.returncode == 1
    assert "the node has stopped" in log.read_text()
