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

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from pbftnet.config.file import Config
from pbftnet.errors import ConfigError
from pbftnet.files import shortage, write_atomically
from pbftnet.forks import keep_from_forks
from pbftnet.node.node import Node

log = logging.getLogger("pbftnet.daemon")

DEFAULT_METRICS = "127.0.0.1:0"
STARTING = "it is starting"

ROLES = ("primary", "backup", "changing view", "follower", "retired")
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
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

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
        report, committee = self._node.report(), self._node.committee
        if report.role not in ("primary", "backup"):
            return f"its role is {report.role}"
        reached = 1 + len(committee.by_id.keys() & report.connected)
        if reached < committee.quorum:
            return f"it reaches {reached} members with itself, and a quorum is {committee.quorum}"
        return None

    def collect(self) -> Iterator[Metric]:
        yield _gauge("healthy", "1 while /health answers 200", self.unhealthy_reason() is None)
        if self._node is None:
            return
        report, committee = self._node.report(), self._node.committee
        yield _gauge("epoch", "Changes of members so far", report.epoch)
        yield _gauge("view", "The view within this epoch", report.view)
        yield _gauge("primary", "The primary's id", report.primary)
        yield _gauge("executed_sequence", "The last batch executed", report.executed)
        yield _gauge("stable_sequence", "The last certified checkpoint", report.stable)
        yield _gauge("members", "Members in this epoch", len(committee.members))
        yield _gauge("quorum", "Members that make a quorum", committee.quorum)
        yield _gauge("connected_peers", "Other members connected", len(report.connected))
        yield _gauge("equivocators", "Members caught signing two ways", len(report.evidence))
        yield CounterMetricFamily("pbftnet_requests", "Requests executed", report.requests)
        roles = GaugeMetricFamily("pbftnet_role", "1 for the node's role", labels=["role"])
        for role in ROLES:
            roles.add_metric([role], role == report.role)
        yield roles
        events = CounterMetricFamily("pbftnet_events", "Events since the start", labels=["kind"])
        for kind, count in sorted(report.counters.items()):
            events.add_metric([kind], count)
        yield events

    async def page(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self._registry)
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


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"pbftnet_{name}", meaning, value)


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None:
            return parts.hostname, parts.port
    raise ConfigError(f"{address!r} is no address for metrics. Write 127.0.0.1:9400 or [::1]:9400.")
