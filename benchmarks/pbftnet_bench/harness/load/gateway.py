"""Load over HTTP, through `pbftnet gateway`."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import pbftnet
from pbftnet.client.json_values import from_json, to_json
from pbftnet.local.supervisor import COMMAND, Supervisor
from pbftnet_bench.harness.workloads import Pool

_POLL_S = 0.02
_LISTENING = re.compile(rb"listens on http://([\d.]+):(\d+)\n")
_HEAD = re.compile(rb"HTTP/1\.1 (\d+).*?\r\nContent-Length: (\d+).*?\r\n\r\n", re.DOTALL)


class _Connection(asyncio.Protocol):
    """One call at a time. A full HTTP client would take more of the cores than the gateway does."""

    transport: asyncio.Transport
    response: asyncio.Future[tuple[int, bytes]]

    def __init__(self) -> None:
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head = _HEAD.match(self._received)
        if head and len(self._received) >= head.end() + int(head[2]):
            if not self.response.done():
                self.response.set_result((int(head[1]), bytes(self._received[head.end() :])))
            self._received.clear()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.response.done():
            self.response.set_exception(pbftnet.PbftnetError("the gateway closed a connection"))


class GatewayCaller:
    """Has a connection for each call in flight."""

    def __init__(self, host: str, port: int, token: str) -> None:
        self._address = host, port
        self._headers = f"Host: {host}\r\nAuthorization: Bearer {token}\r\n"
        self._loop = asyncio.get_running_loop()
        self._messages: dict[tuple[str, int], tuple[Any, bytes]] = {}
        self._connections: list[_Connection] = []
        self._idle: list[_Connection] = []

    def prepare(self, pool: Pool, timeout: float) -> None:
        """Encode the requests before the clock starts."""
        for is_query, request in pool:
            path = "/query" if is_query else "/submit"
            body = to_json({"request": request, "timeout": timeout}).encode()
            head = f"POST {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
            self._messages[path, id(request)] = request, head.encode() + body

    def submit(self, request: Any, timeout: float, /) -> Awaitable[None]:
        return self._call(self._messages["/submit", id(request)][1])

    def query(self, request: Any, timeout: float, /) -> Awaitable[None]:
        return self._call(self._messages["/query", id(request)][1])

    def close(self) -> None:
        for connection in self._connections:
            connection.transport.close()

    async def _call(self, message: bytes) -> None:
        if self._idle:
            connection = self._idle.pop()
        else:
            transport, connection = await self._loop.create_connection(_Connection, *self._address)
            connection.transport = transport
            self._connections.append(connection)
        connection.response = self._loop.create_future()
        connection.transport.write(message)
        status, body = await connection.response
        self._idle.append(connection)
        if status != 200:
            error = from_json(body)["error"]
            if error["type"] in ("Reject", "ApplicationError"):
                raise pbftnet.ApplicationError(error["type"])
            kind = pbftnet.OutcomeUnknown if status == 504 else pbftnet.PbftnetError
            raise kind(error["message"])


@asynccontextmanager
async def start_gateway(
    supervisor: Supervisor, config: pbftnet.Config, key: str | None, folder: Path
) -> AsyncIterator[GatewayCaller]:
    """As a process of its own, with its token and its log in `folder`."""
    token, log = folder / "token", folder / "gateway.log"
    options = ["--config", str(config.path), "--token-file", str(token), "--port", "0"]
    argv = [*COMMAND, "gateway", *options, *(["--key", key] if key else [])]
    child = await supervisor.start("the gateway", argv, log=log)
    while not (address := _LISTENING.search(log.read_bytes())):
        if child.returncode is not None:
            raise child.failure()
        await asyncio.sleep(_POLL_S)
    caller = GatewayCaller(address[1].decode(), int(address[2]), token.read_text().strip())
    with closing(caller):
        yield caller
