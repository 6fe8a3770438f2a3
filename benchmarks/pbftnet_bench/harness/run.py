"""One run: start a committee, warm up, load it under the faults, and audit the outcome."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, replace

import pbftnet
from pbftnet_bench.harness.audit import Audit
from pbftnet_bench.harness.cluster import Cluster, Reports, open_cluster
from pbftnet_bench.harness.faults import WAN_DELAY_S, Fault, Planned, Undo, call, plan_faults
from pbftnet_bench.harness.interfaces import open_load
from pbftnet_bench.harness.load.loops import Load, submit_all
from pbftnet_bench.harness.load.recorder import Recorder
from pbftnet_bench.harness.load.watchers import WatchedLoad
from pbftnet_bench.harness.results import Mark, Result
from pbftnet_bench.harness.settings import Settings, Traffic, most_waiting, plan_traffic
from pbftnet_bench.harness.workloads import key_name, puts

Scenario = Callable[[Recorder], Awaitable[None]]

_AIMED_LATENCY_S = 0.04
"""Long enough to fill the pipeline, with room left for the tail under 100 ms."""
_WAN_DELAYS_AIMED = 8
_FIRST_GUESS_CALLS = 1024
_CALIBRATIONS = 2
_WATCH_S = 0.25


async def run(settings: Settings) -> Result:
    plan_faults(settings)  # A mistake in them is reported before anything starts.
    async with prepared(settings) as trial:
        await trial.fill()
        return await trial.measure()


@asynccontextmanager
async def prepared(settings: Settings) -> AsyncIterator[Trial]:
    traffic = plan_traffic(settings)
    async with (
        open_cluster(settings, traffic.app) as cluster,
        open_load(cluster, traffic.pool) as load,
    ):
        yield Trial(cluster, traffic, load)


class Trial:
    def __init__(self, cluster: Cluster, traffic: Traffic, load: Load) -> None:
        self.cluster = cluster
        self.traffic = traffic
        self.marks: list[Mark] = []
        self._settings = cluster.settings
        self._faults = plan_faults(cluster.settings)
        self._load = load
        self._prepared: dict[Planned, Fault] = {}
        self._undo: dict[Planned, Undo] = {}
        self._view = self._view_changes = self._snapshots = 0
        self._idle_mb = self._peak_mb = max(cluster.memory_mb().values(), default=0.0)

    async def measure(self, scenario: Scenario | None = None) -> Result:
        """The load lasts as long as `scenario`, which by default runs the settings' faults."""
        cluster, settings, load = self.cluster, self._settings, self._load
        audit = Audit(cluster, self.traffic)
        await audit.begin()
        for fault in self._faults:
            self._prepared[fault] = await call(fault.prepare, cluster)
            if fault.start_s == 0:
                await self._inflict(fault, lambda: 0.0)
        inflight = None if settings.rate else settings.inflight or await self._calibrate()
        await self._look(None)
        async with asyncio.TaskGroup() as tasks:
            async with self._loop(inflight) as recorder:
                is_calibrated = not (settings.rate or settings.inflight)
                await asyncio.sleep(settings.warm_up / (_CALIBRATIONS + 1 if is_calibrated else 1))
                snapshots_before = self._count_snapshots(await cluster.reports(_WATCH_S))
                recorder.begin()
                watching = tasks.create_task(self._watch(recorder))
                await (scenario or self._run_faults)(recorder)
            watching.cancel()
        while self._undo:
            await call(self._undo.popitem()[1])
        await self._look(recorder)
        audited = await audit.conclude([load.write_counts(), *cluster.other_writes])
        await self._empty()
        result = Result(
            nodes=len(cluster.clients[0].committee.members),
            size=self.traffic.size,
            clients=settings.clients,
            inflight=inflight,
            rate=settings.rate,
            via=settings.via,
            reads=settings.reads,
            faults=settings.faults,
            snapshots=self._snapshots - snapshots_before,
            view_changes=self._view_changes,
            rejected=load.rejected,
            timed_out=load.timed_out,
            unsent=load.unsent,
            startup_s=cluster.startup_s,
            idle_rss_mb=self._idle_mb or None,
            peak_rss_mb=self._peak_mb or None,
            marks=tuple(self.marks),
            **asdict(audited),
        )
        if isinstance(load, WatchedLoad):
            notices = load.watchers.recorder
            result = replace(
                result,
                watchers=settings.watchers,
                notices_per_second=notices.ops_per_second() / settings.watchers,
                notice_p50_ms=notices.percentile_ms(50),
                notice_p99_ms=notices.percentile_ms(99),
                wrong_notices=load.watchers.wrong,
            )
        return self._with_recovery(result.timed_by(recorder), recorder)

    def _loop(self, inflight: int | None) -> AbstractAsyncContextManager[Recorder]:
        if rate := self._settings.rate:
            return self._load.open_loop(rate, most_waiting(self.traffic.size))
        return self._load.closed_loop(inflight or 1)

    async def _calibrate(self) -> int:
        """By Little's law, the calls in flight are the throughput times the latency."""
        settings, size = self._settings, self.traffic.size
        aim_s, calls = _AIMED_LATENCY_S, min(_FIRST_GUESS_CALLS, most_waiting(256 * size))
        length_s = max(0.1, settings.warm_up / (_CALIBRATIONS + 1))
        if any(fault.name == "wan" and fault.start_s == 0 for fault in self._faults):
            aim_s += _WAN_DELAYS_AIMED * WAN_DELAY_S
            calls, length_s = 8 * calls, max(length_s, 2 * aim_s)
        for _ in range(_CALIBRATIONS):
            inflight = max(1, calls // settings.clients)
            async with self._loop(inflight) as recorder:
                await asyncio.sleep(length_s)
            latency_s = (recorder.percentile_ms(50) or 1000 * settings.timeout) / 1000
            if latency_s < aim_s:
                calls = min(most_waiting(16 * size), int(calls * min(4, aim_s / latency_s)))
            elif latency_s > 1.5 * aim_s:
                # Slowly, since the latency may be a slow disk's, which fewer calls do not lower.
                calls = calls * 2 // 3
        return max(1, calls // settings.clients)

    async def _run_faults(self, recorder: Recorder) -> None:
        async def run_fault(fault: Planned) -> None:
            if fault.start_s > 0:
                await asyncio.sleep(fault.start_s - recorder.elapsed_s)
                await self._inflict(fault, lambda: recorder.elapsed_s)
            if fault in self._undo and fault.end_s is not None:
                await asyncio.sleep(fault.end_s - recorder.elapsed_s)
                self.marks.append(Mark(recorder.elapsed_s, "end", f"{fault.name} ends"))
                await call(self._undo.pop(fault))

        async with asyncio.TaskGroup() as tasks:
            for fault in self._faults:
                tasks.create_task(run_fault(fault))
            await asyncio.sleep(self._settings.duration)

    async def _inflict(self, fault: Planned, clock: Callable[[], float]) -> None:
        undo = await call(self._prepared[fault], self.cluster)
        self.marks.append(Mark(clock(), "fault", fault.name))
        if callable(undo):
            self._undo[fault] = undo

    async def _watch(self, recorder: Recorder) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            await self._look(recorder, _WATCH_S)

    async def _look(self, recorder: Recorder | None, timeout: float = 2.0) -> None:
        """Without a recorder, only note the view that the run starts from."""
        cluster = self.cluster
        cluster.check_nodes()
        self._peak_mb = max([self._peak_mb, *cluster.memory_mb().values()])
        reports = await cluster.reports(timeout)
        view = max((report.view for report in reports.values()), default=0)
        if view > self._view and recorder:
            self._view_changes += view - self._view
            self.marks.append(Mark(recorder.elapsed_s, "view", f"view {view}"))
        self._view = max(view, self._view)
        self._count_snapshots(reports)

    def _count_snapshots(self, reports: Reports) -> int:
        saved = (report.counters.get("snapshots", 0) for report in reports.values())
        self._snapshots = max([self._snapshots, *saved])
        return self._snapshots

    def _with_recovery(self, result: Result, recorder: Recorder) -> Result:
        """Recovery is given half of the time from the last fault's start to the run's end."""
        starts = [fault.start_s for fault in self._faults if fault.start_s > 0]
        if not starts:
            return result
        last = max(mark.at_s for mark in self.marks if mark.kind == "fault")
        end = recorder.elapsed_s
        return replace(
            result,
            ops_before_fault=recorder.ops_between(0, min(starts)),
            ops_after_recovery=recorder.ops_between((last + end) / 2, end),
        )

    async def fill(self) -> None:
        """Put each of the key-value keys, if the traffic has any."""
        keys, size, client = self.traffic.keys, self.traffic.size, self.cluster.clients[0]
        if keys and self._settings.config:
            await self._check_is_key_value()
        await submit_all(client, puts(keys, size), min(8192, most_waiting(64 * size)))

    async def _check_is_key_value(self) -> None:
        """The nodes may have been given another --app than their file names."""
        client = self.cluster.clients[0]
        try:
            found = await client.query(["get", key_name(-1)], self._settings.timeout)
        except pbftnet.ApplicationError as error:
            found = error
        if found is not None:
            raise pbftnet.ConfigError(
                "that cluster does not run the key-value store. Give it requests with --workload."
            )

    async def _empty(self) -> None:
        if self._settings.config:
            deletes = (["delete", key_name(number)] for number in range(self.traffic.keys))
            await submit_all(self.cluster.clients[0], deletes, 8192)
