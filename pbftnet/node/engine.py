"""Running a driver on asyncio: its clock, its disk and its turns on the loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from pbftnet.protocol.driver import Driver
from pbftnet.protocol.limits import KIB, MIB
from pbftnet.protocol.outbox import Destination
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.storage.store import Store, Sync

Transmit = Callable[[list[tuple[Destination, Wire]]], None]

# A quick sync costs less on the loop than handing it to a thread does. A slow one must not block.
_INLINE_SYNC_BYTES = 64 * KIB
_INLINE_SYNC_S = 0.004
_UNSYNCED_BYTES = 4 * MIB


class Engine:
    def __init__(
        self,
        driver: Driver,
        store: Store,
        on_turn: Callable[[], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.driver = driver
        self.transmit: Transmit = lambda messages: None
        self._store = store
        self._on_turn = on_turn
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="pbftnet-sync")
        self._syncing: asyncio.Future[float] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._typical_sync_s = 0.0
        self._flushed_at = 0.0
        self._is_turn_due = False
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
            self.is_running = False
            self._on_failure(error)

    async def close(self) -> None:
        was_running, self.is_running = self.is_running, False
        if self._timer is not None:
            self._timer.cancel()
        try:
            if self._syncing is not None:
                await asyncio.wait([self._syncing])
        finally:
            self._thread.shutdown()
        if was_running and self._syncing is None:
            self._sync_now(self._store.flush())
            self._store.close()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self.driver.limits.tick_s, self._tick)
        self.driver.tick(time.monotonic(), time.time())
        self.wake()

    def _turn(self) -> None:
        self._is_turn_due = False
        if not self.is_running:
            return
        driver, outbox = self.driver, self.driver.outbox
        try:
            self._advance()
            if self._syncing is None and self._flush():
                self._advance()
            self._on_turn()
            if driver.is_busy or (outbox.awaits_sync and self._syncing is None):
                self.wake()
        except Exception as error:
            self.fail(error)

    def _advance(self) -> None:
        self.driver.advance(time.monotonic())
        if self.driver.outbox.messages:
            self.transmit(self.driver.outbox.take_messages())

    def _flush(self) -> bool:
        """Returns whether a sync was needed and is already over."""
        store, now = self._store, time.monotonic()
        is_stale = store.synced < store.appended and now > self._flushed_at + 1
        if not (
            self.driver.outbox.awaits_sync or is_stale or store.unsynced_bytes > _UNSYNCED_BYTES
        ):
            return False
        self._flushed_at = now
        sync = store.flush()
        if _is_small(sync) and self._typical_sync_s < _INLINE_SYNC_S:
            self._sync_now(sync)
            return True
        self._syncing = self._loop.run_in_executor(self._thread, _timed, sync)
        self._syncing.add_done_callback(lambda done: self._on_thread_done(sync, done))
        return False

    def _sync_now(self, sync: Sync) -> None:
        self._on_synced(sync, _timed(sync))

    def _on_thread_done(self, sync: Sync, done: asyncio.Future[float]) -> None:
        try:
            self._on_synced(sync, done.result())
        except OSError as error:
            # After a failed sync the file's contents are unknown, so nothing more is written.
            self.fail(error)
        else:
            self._syncing = None
            self._turn()

    def _on_synced(self, sync: Sync, seconds: float) -> None:
        self._store.on_synced(sync)
        if _is_small(sync):
            self._typical_sync_s += (seconds - self._typical_sync_s) / 16


def _is_small(sync: Sync) -> bool:
    return sync.size < _INLINE_SYNC_BYTES and not sync.obsolete


def _timed(sync: Sync) -> float:
    started = time.monotonic()
    sync.run()
    return time.monotonic() - started
