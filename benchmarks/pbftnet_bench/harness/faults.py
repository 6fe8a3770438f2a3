"""The faults that a run can be given, and when each starts and ends."""

import asyncio
import inspect
import re
import secrets
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

import pbftnet
from pbftnet.loading import load_object
from pbftnet_bench.harness.cluster import Cluster, module_command
from pbftnet_bench.harness.load.loops import WriteCounts
from pbftnet_bench.harness.settings import Settings

Undo = Callable[[], object]
Fault = Callable[[Cluster], Awaitable[Undo | None] | Undo | None]
"""Does the harm, and may return what ends it. Either may be async."""

WAN_DELAY_S = 0.050
WAN_JITTER_S = 0.005


async def crash_primary(cluster: Cluster) -> None:
    await cluster.kill(await cluster.primary())


async def crash_backup(cluster: Cluster) -> None:
    await cluster.kill(await cluster.backup())


async def freeze_primary(cluster: Cluster) -> Undo:
    cluster.freeze(id := await cluster.primary())
    return partial(cluster.thaw, id)


async def restart(cluster: Cluster) -> Undo:
    await cluster.kill(id := await cluster.primary())
    return partial(cluster.start, id)


async def partition(cluster: Cluster) -> Undo:
    cluster.isolate(id := await cluster.primary())
    return partial(cluster.rejoin, id)


async def corrupt_primary(behaviour: str, cluster: Cluster) -> Undo:
    cluster.misbehave(id := await cluster.primary(), behaviour)
    return partial(cluster.behave, id)


async def slow_backup(cluster: Cluster) -> Undo:
    cluster.order(id := await cluster.backup(), delay_s=WAN_DELAY_S)
    return partial(cluster.order, id, delay_s=0.0)


def wan(cluster: Cluster) -> Undo:
    cluster.delay_links(WAN_DELAY_S, WAN_JITTER_S)
    return partial(cluster.delay_links, 0)


async def prepare_flood(cluster: Cluster) -> Fault:
    """The flooder takes a while to start, so it does that before the clock runs."""
    config, settings = cluster.config, msgspec.json.encode(cluster.settings).decode()
    report = config.folder / f"flood-{secrets.token_hex(4)}.json"
    argv = [*module_command("flood"), str(config.path), settings, str(report)]
    flooder = await cluster.supervisor.start("the flooder", argv, log=report.with_suffix(".log"))
    while not report.exists():
        if flooder.returncode is not None:
            raise flooder.failure()
        await asyncio.sleep(0.01)

    def begin(_: Cluster) -> Undo:
        flooder.send_signal(signal.SIGUSR1)
        return stop

    async def stop() -> None:
        flooder.send_signal(signal.SIGTERM)
        if await flooder.wait():
            raise flooder.failure()
        counts = msgspec.json.decode(report.read_bytes(), type=list[dict[int, int]])
        cluster.other_writes.append(WriteCounts(*map(Counter, counts)))

    return begin


_READY: dict[str, Fault] = {
    "crash-primary": crash_primary,
    "crash-backup": crash_backup,
    "freeze-primary": freeze_primary,
    "restart": restart,
    "partition": partition,
    "slow-primary": partial(corrupt_primary, "slow"),
    "stingy-primary": partial(corrupt_primary, "stingy"),
    "slow-backup": slow_backup,
    "equivocate": partial(corrupt_primary, "equivocate"),
    "censor": partial(corrupt_primary, "censor"),
    "bad-signatures": partial(corrupt_primary, "bad-signatures"),
    "wan": wan,
}
FAULTS = (*_READY, "flood")
_USUAL_LENGTH_S = {"restart": 1.0, "partition": 2.5}
_SPECIFICATION = re.compile(r"([^@]+)(?:@(\d*\.?\d+)s?(?:-(\d*\.?\d+)s?)?)?")


@dataclass(frozen=True, eq=False)
class Planned:
    name: str
    prepare: Callable[[Cluster], Awaitable[Fault] | Fault]
    start_s: float
    """0 is before the warm-up."""
    end_s: float | None
    """None is once the last call has ended."""


def plan_faults(settings: Settings) -> list[Planned]:
    """Each is NAME, NAME@START or NAME@START-END. Those without a time are spread over the run."""
    planned, duration = [], settings.duration
    for position, text in enumerate(settings.faults):
        if not (match := _SPECIFICATION.fullmatch(text)):
            raise pbftnet.ConfigError(f"{text!r} is not a fault. Write NAME, NAME@2 or NAME@2-5.")
        name, start, end = match.groups()
        usual_start_s = duration * (1 + 3 * position / len(settings.faults)) / 4
        start_s = float(start) if start else 0.0 if name == "wan" else usual_start_s
        end_s = float(end) if end else None
        if not (start_s < duration and (end_s is None or start_s < end_s <= duration)):
            raise pbftnet.ConfigError(
                f"{text!r} must start and then end within the run's {duration:g} s. See --duration."
            )
        if end and name in ("crash-primary", "crash-backup"):
            raise pbftnet.ConfigError(f"{name} has no end. For a node that returns, use restart.")
        if end_s is None and name in _USUAL_LENGTH_S:
            end_s = min(start_s + _USUAL_LENGTH_S[name], duration)
        planned.append(Planned(name, _preparation(name), start_s, end_s))
    return planned


def _preparation(name: str) -> Callable[[Cluster], Awaitable[Fault] | Fault]:
    if name == "flood":
        return prepare_flood
    if name in _READY:
        return lambda _: _READY[name]
    if ":" in name and callable(fault := load_object(name)):
        return lambda _: fault
    raise pbftnet.ConfigError(
        f"there is no fault {name!r}. Choose from {', '.join(FAULTS)}, or give module:function."
    )


async def call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result
