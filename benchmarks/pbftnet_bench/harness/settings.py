"""What one run of the benchmark is asked to do."""

import math
from dataclasses import dataclass
from typing import Literal

import pbftnet
from pbftnet.loading import load_object
from pbftnet.node.daemon import load_application
from pbftnet.protocol.limits import MIB
from pbftnet_bench.harness import workloads
from pbftnet_bench.harness.workloads import KEY_VALUE, TALLY, Pool

MAX_SIZE = 16 * MIB
MAX_CLIENTS = 1000
MAX_CONNECTIONS = 1000
MAX_KEYS = 10_000_000
MAX_WAITING_CALLS = 200_000
MAX_WAITING_BYTES = 1024 * MIB
DEFAULT_FOLDER = "/var/tmp"
"""Unlike /tmp, it is on a disk nearly everywhere, so that a sync costs what it does in use."""

Via = Literal["tasks", "gather", "threads", "gateway"]


@dataclass(frozen=True)
class Settings:
    nodes: int = 4
    size: int = 128
    clients: int = 2
    inflight: int | None = None
    """For each client. None has the warm-up choose it."""
    rate: float | None = None
    """Calls a second from all clients, in an open loop."""
    via: Via = "tasks"
    reads: float = 0.0
    """The share of the calls that are queries."""
    watchers: int = 0
    """Further clients, which follow the key-value store's changes."""
    duration: float = 5.0
    warm_up: float = 1.5
    faults: tuple[str, ...] = ()
    app: str | None = None
    workload: str | None = None
    keys: int | None = None
    """Run the key-value application, filled with this many keys."""
    folder: str = DEFAULT_FOLDER
    config: str | None = None
    """The committee file of a cluster that is running already."""
    key: str | None = None
    timeout: float = 30.0
    takes_orders: bool = False
    """Start nodes that can be made faulty, even though `faults` is empty."""

    def __post_init__(self) -> None:
        for option, value, least, most in (
            ("size", self.size, 0, MAX_SIZE),
            ("clients", self.clients, 1, MAX_CLIENTS),
            ("inflight", self.inflight, 1, MAX_WAITING_CALLS),
            ("rate", self.rate, 0.01, 10_000_000),
            ("reads", self.reads, 0, 1),
            ("watchers", self.watchers, 0, MAX_CLIENTS),
            ("duration", self.duration, 0.1, 86_400),
            ("warm-up", self.warm_up, 0, 3600),
            ("keys", self.keys, 1, MAX_KEYS),
            ("timeout", self.timeout, 0.1, 3600),
        ):
            if value is not None and not least <= value <= most:
                raise pbftnet.ConfigError(
                    f"--{option} runs from {least:,} to {most:,}, not {value}"
                )
        for is_wrong, reason in (
            (self.rate and self.inflight, "--rate is an open loop and --inflight a closed one"),
            (self.config and self.faults, "--config loads your cluster and --fault harms its own"),
            (self.config and self.app, "--config uses the application that is running, not --app"),
            (self.keys and (self.app or self.workload), "--keys has its own --app and --workload"),
            (self.reads and self.workload, "--workload makes its own reads, without --reads"),
        ):
            if is_wrong:
                raise pbftnet.ConfigError(f"{reason}. Give one of them.")
        if self.watchers and (
            not self.rate or self.clients > 1 or self.app or self.workload or self.config
        ):
            raise pbftnet.ConfigError(
                "--watchers follow one client's puts to the benchmark's own key-value store. Give "
                "--clients 1 and a --rate, and no --app, --workload or --config."
            )
        if self.via != "tasks" and not self.inflight:
            raise pbftnet.ConfigError(f"--via {self.via} is a closed loop. Give --inflight.")
        if self.via in ("threads", "gateway") and self.calls_in_flight > MAX_CONNECTIONS:
            raise pbftnet.ConfigError(
                f"--via {self.via} takes at most {MAX_CONNECTIONS:,} calls at once. Lower "
                "--clients or --inflight."
            )
        if self.calls_in_flight > most_waiting(self.size):
            raise pbftnet.ConfigError(
                f"at most {most_waiting(self.size):,} calls of {self.size:,} bytes may wait at "
                "once. Lower --clients or --inflight."
            )

    @property
    def calls_in_flight(self) -> int:
        return self.clients * (self.inflight or 1)


def most_waiting(size: int) -> int:
    return min(MAX_WAITING_CALLS, math.ceil(MAX_WAITING_BYTES / (size or 1)))


@dataclass(frozen=True)
class Traffic:
    """The application and the requests that some settings come to."""

    app: str
    pool: Pool
    size: int
    keys: int = 0
    """How many of the benchmark's own keys are put in a key-value store."""
    is_tallied: bool = False


def plan_traffic(settings: Settings) -> Traffic:
    app, size = settings.app, settings.size
    if settings.config:
        app = pbftnet.load_config(settings.config).app or KEY_VALUE
    elif app:
        load_application(app)
    if settings.workload:
        workload = load_object(settings.workload)
        return Traffic(app or KEY_VALUE, *workloads.workload_pool(workload))
    if settings.keys or settings.watchers or app == KEY_VALUE:
        keys = settings.keys or min(1000, most_waiting(16 * size))
        return Traffic(KEY_VALUE, workloads.put_pool(keys, size, settings.reads), size, keys)
    if settings.config and app != TALLY:
        raise pbftnet.ConfigError(f"that cluster runs {app}. Give it requests with --workload.")
    return Traffic(
        app or TALLY,
        workloads.payload_pool(size, settings.reads),
        size,
        is_tallied=app in (None, TALLY),
    )
