"""Running a driver on asyncio: its clock, its disk and its turns on the loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pbftnet.errors import Diverged, LocalFailure
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.limits import KIB, MIB, Limits
from pbftnet.protocol.outbox import Output
from pbftnet.storage.store import Store, Sync

log = logging.getLogger("pbftnet.node")

# A quick sync costs less on the loop than handing it to a thread does. A slow one must not block.
_INLINE_SYNC_BYTES = 64 * KIB
_INLINE_SYNC_S = 0.004
_UNSYNCED_BYTES = 4 * MIB
_SHORTEST_TIMER_S = 0.001
_REPLAY_TURN_S = 0.02
_REPLAY_NEWS_S = 2.0


async def replay(driver: Driver, store: Store, id: int) -> None:
    """Bring a new driver to the end of its log. Signals and health checks are served meanwhile."""
    yielded_at = told_at = time.monotonic()
    try:
        while driver.replay():
            if (now := time.monotonic()) > yielded_at + _REPLAY_TURN_S:
                if now > told_at + _REPLAY_NEWS_S:
                    told_at, at = now, driver.status().executed
                    log.info(
                        "node %d is replaying its log: at %d of %d", id, at, store.last_decision
                    )
                await asyncio.sleep(0)
                yielded_at = time.monotonic()
    except Diverged:
        store.close()
        raise


class Engine:
    def __init__(
        self,
        driver: Driver,
        store: Store,
        limits: Limits,
        on_output: Callable[[Output], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.driver = driver
        self._store = store
        self._limits = limits
        self._on_output = on_output
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="pbftnet-sync")
        self._syncing: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._typical_sync_s = 0.0
        self._flushed_at = 0.0
        self._is_turn_due = self._is_alarm_set = self._is_clean = False
        self._failure: Exception | None = None
        self.is_running = False

    def start(self) -> None:
        self.is_running = True
        self._tick()

    def wake(self) -> None:
        """Take a turn once everything that the loop has read so far has been fed to the driver."""
        if not self._is_turn_due:
            self._is_turn_due = True
            self._loop.call_soon(self._turn)

    def fail(self, error: Exception) -> None:
        if self.is_running:
            self.is_running, self._failure = False, error
            self._on_failure(error)

    def halt(self) -> None:
        """Take no more input. `close` must follow."""
        self._is_clean, self.is_running = self.is_running, False
        if self._timer is not None:
            self._timer.cancel()

    async def close(self) -> None:
        try:
            if self._syncing is not None:
                await asyncio.wait([self._syncing])
        finally:
            self._thread.shutdown()
        if self._syncing is not None:
            return
        if self._is_clean:
            self.driver.save()
        if self._is_clean or isinstance(self._failure, Diverged | LocalFailure):
            self._store.close()

    def _tick(self) -> None:
        if self.is_running:
            self._timer = self._loop.call_later(self._limits.tick_s, self._tick)
            self.wake()
            try:
                self.driver.tick(time.monotonic(), time.time())
            except Exception as error:
                self.fail(error)

    def _on_alarm(self) -> None:
        self._is_alarm_set = False
        self.wake()

    def _turn(self) -> None:
        self._is_turn_due = False
        if not self.is_running:
            return
        try:
            self._on_output(output := self.driver.take_output(time.monotonic()))
            if self._syncing is None and self._flush(output.awaits_sync):
                self._on_output(output := self.driver.take_output(time.monotonic()))
            if output.is_busy or (output.awaits_sync and self._syncing is None):
                self.wake()
            elif output.wake_in_s is not None and not self._is_alarm_set:
                self._is_alarm_set = True
                self._loop.call_later(max(output.wake_in_s, _SHORTEST_TIMER_S), self._on_alarm)
        except Exception as error:
            self.fail(error)

    def _flush(self, is_awaited: bool) -> bool:
        """Returns whether a sync was needed and is already over."""
        store, now = self._store, time.monotonic()
        # Outcomes reach the disk soon, so that changed code meets them even after a power cut.
        is_stale = (
            store.synced < store.appended and now > self._flushed_at + 2 * self._limits.tick_s
        )
        if not (is_awaited or is_stale or store.unsynced_bytes > _UNSYNCED_BYTES):
            return False
        self._flushed_at = now
        sync = store.flush()
        if _is_small(sync) and self._typical_sync_s < _INLINE_SYNC_S:
            sync.run()
            self._on_synced(sync)
            return True
        self._syncing = self._loop.run_in_executor(self._thread, sync.run)
        self._syncing.add_done_callback(lambda done: self._on_thread_done(sync, done))
        return False

    def _on_thread_done(self, sync: Sync, done: asyncio.Future[None]) -> None:
        try:
            done.result()
        except OSError as error:
            # After a failed sync the file's contents are unknown, so nothing more is written.
            self.fail(error)
        else:
            self._on_synced(sync)
            self._syncing = None
            self._turn()

    def _on_synced(self, sync: Sync) -> None:
        self._store.on_synced(sync)
        if _is_small(sync):
            self._typical_sync_s += (sync.seconds - self._typical_sync_s) / 16


def _is_small(sync: Sync) -> bool:
    return sync.size < _INLINE_SYNC_BYTES and not sync.obsolete
