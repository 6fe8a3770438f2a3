"""The devnet's HTTP side."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from pbftnet import ConfigError
from pbftnet_chain.devnet.ledger import ExecutionFailed, Ledger
from pbftnet_chain.devnet.methods import Json, Methods
from pbftnet_chain.evm.rpc import revert_reason

MAX_REQUEST_BYTES = 2**20


@contextlib.asynccontextmanager
async def run_devnet(port: int = 0, host: str = "127.0.0.1") -> AsyncIterator[str]:
    """Serve a new chain on the running loop, and give its URL. Port 0 picks a free one."""
    ledger = Ledger()
    methods = Methods(ledger)

    async def handle(request: web.Request) -> web.Response:
        try:
            body = json.loads(await request.read())
        except ValueError, RecursionError:
            return web.json_response(_error(None, -32700, "parse error"))
        if isinstance(body, list) and body:
            return web.json_response([_answer(methods, call) for call in body])
        return web.json_response(_answer(methods, body))

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.router.add_post("/", handle)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    heartbeat = asyncio.create_task(_keep_time(ledger))
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"the devnet cannot listen on port {port} of {host}. Is one running already? "
                "Choose another with --port."
            ) from error
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        heartbeat.cancel()
        await runner.cleanup()


async def _keep_time(ledger: Ledger) -> None:
    """Deadlines pass only when a block says so."""
    while True:
        await asyncio.sleep(1.001 - time.time() % 1)
        if ledger.now() > ledger.head.timestamp:
            ledger.mine_empty()


def _answer(methods: Methods, call: Any) -> Json:
    if not isinstance(call, dict) or not isinstance(call.get("method"), str):
        return _error(None, -32600, "invalid request")
    id = call.get("id")
    if (method := methods.by_name.get(call["method"])) is None:
        return _error(id, -32601, f"the devnet has no method {call['method']}")
    try:
        return {"jsonrpc": "2.0", "id": id, "result": method(*call.get("params") or [])}
    except ExecutionFailed as failure:
        if failure.revert_data is None:
            return _error(id, -32000, str(failure))
        data = "0x" + failure.revert_data.hex()
        return _error(id, 3, f"execution reverted: {revert_reason(data)}", data=data)
    except Exception as error:
        # Bad parameters surface from deep in py-evm, under many types.
        return _error(id, -32000, str(error))


def _error(id: object, code: int, message: str, **more: str) -> Json:
    return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message, **more}}
