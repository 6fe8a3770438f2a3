"""A node's Prometheus metrics and health check, over HTTP."""

import asyncio
import json
import logging
import socket
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import BoundedSemaphore
from typing import Any, override
from urllib.parse import urlsplit

from pbftnet.config.file import Config
from pbftnet.errors import ConfigError
from pbftnet.files import shortage, write_atomically
from pbftnet.forks import keep_from_forks
from pbftnet.node.measures import Durations, exposition
from pbftnet.node.node import Node
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Report

log = logging.getLogger("pbftnet.daemon")

DEFAULT_METRICS = "127.0.0.1:0"
STARTING = "it is starting"

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MOST_REQUESTS = 32
"""At a time, since each takes a thread and one of the descriptors that are kept for the log."""


class MetricsServer:
    def __init__(self, config: Config, id: int) -> None:
        self.absence = STARTING
        """Why no node is running, while none is."""
        self._config = config
        self._id = id
        self._node: Node | None = None
        self._target: str | None = None
        self._latencies, self._syncs = Durations(), Durations()

    @contextmanager
    def listen(self, address: str) -> Iterator[None]:
        loop, (host, port) = asyncio.get_running_loop(), _host_and_port(address)
        try:
            server = _Server(host, port, self)
        except OSError as error:
            raise shortage(error) or ConfigError(
                f"cannot serve metrics on {address}: {error.strerror}. "
                "Choose another address with --metrics."
            ) from None
        self._target = f"{address.rpartition(':')[0]}:{server.server_address[1]}"
        with server:
            keep_from_forks(server.fileno())
            loop.add_reader(server.fileno(), server.handle_request)
            try:
                yield
            finally:
                loop.remove_reader(server.fileno())

    @contextmanager
    def watch(self, node: Node) -> Iterator[None]:
        if self._target is not None:
            log.info("node %d serves /metrics and /health on http://%s", node.id, self._target)
            self._publish()
        node.observe_latency, node.store.observe_sync = self._latencies.add, self._syncs.add
        self._node = node
        try:
            yield
        finally:
            self._node, self.absence = None, "it is stopping"

    def _publish(self) -> None:
        """Say where this is, in the form of Prometheus's file-based discovery.

        Other users cannot enter the data folder, and in a container nothing else can be written.
        """
        config, id = self._config, self._id
        labels = {"committee": config.committee.id.hex()[:8], "node": str(id)}
        content = json.dumps([{"targets": [self._target], "labels": labels}]).encode()
        for path in (config.folder / f"metrics/{id}.json", config.data_path(id) / "metrics.json"):
            try:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, content, mode=0o644, replace=True, durable=False)
            except OSError as error:
                log.warning("cannot write %s: %s", path, error.strerror)

    def unhealthy_reason(self) -> str | None:
        """What keeps this node from playing its part, if anything."""
        if self._node is None:
            return self.absence
        return _unhealthy_reason(self._node.report(), self._node.committee)

    async def page(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            is_healthy = self.unhealthy_reason() is None
            return HTTPStatus.OK, exposition(self._node, is_healthy, self._latencies, self._syncs)
        if path != "/health":
            return HTTPStatus.NOT_FOUND, b"see /metrics and /health\n"
        if unhealthy_reason := self.unhealthy_reason():
            return HTTPStatus.SERVICE_UNAVAILABLE, f"node {self._id}: {unhealthy_reason}\n".encode()
        return HTTPStatus.OK, b"ok\n"


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    timeout = 0

    def __init__(self, host: str, port: int, metrics: MetricsServer) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.metrics = metrics
        self._places = BoundedSemaphore(_MOST_REQUESTS)
        self.loop = asyncio.get_running_loop()
        super().__init__((host, port), _Handler)

    @override
    def verify_request(self, *_: Any) -> bool:
        return self._places.acquire(blocking=False)

    @override
    def finish_request(self, *request: Any) -> None:
        try:
            super().finish_request(*request)
        finally:
            self._places.release()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        # The last two: the daemon is stopping, and its loop with it.
        with suppress(ConnectionError, CancelledError, RuntimeError):
            super().handle()

    def do_GET(self) -> None:
        # The node's state is read on its own loop only.
        page = self.server.metrics.page(self.path.partition("?")[0])
        status, body = asyncio.run_coroutine_threadsafe(page, self.server.loop).result()
        self.send_response(status)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes are not news."""


def _unhealthy_reason(report: Report, committee: Committee) -> str | None:
    reached = len(committee.by_id.keys() & {*report.connected, report.id})
    if report.role == "observer":
        isolation = "" if reached else "it reaches no member"
    else:
        isolation = f"it reaches {reached} members with itself, and a quorum is {committee.quorum}"
        isolation = isolation if reached < committee.quorum else ""
    is_working = report.role in ("primary", "backup", "observer")
    reasons = ["" if is_working else f"its role is {report.role}", isolation, *report.problems]
    return "; ".join(filter(None, reasons)) or None


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    raise ConfigError(f"{address!r} is no address for metrics. Write 127.0.0.1:9400 or [::1]:9400.")
