"""The client for programs that do not use asyncio."""

import asyncio
import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

import uvloop

from pbftnet.client.client import DEFAULT_TIMEOUT_S, Client, KeySource, connect, load_client_key
from pbftnet.client.coalescing import Coalescer
from pbftnet.client.watch import Notice, Watch
from pbftnet.config.file import CONFIG_NAME, Config, ConfigSource, as_config
from pbftnet.errors import PbftnetError
from pbftnet.keys import Key
from pbftnet.protocol.execution.changes import Approval, Change
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.messages import Report


class SyncClient:
    """The calls of `Client`, blocking. Made by `connect_sync`.

    Any number of threads may share one, and their calls share bundles. A forked process may go on
    using it, and gets connections of its own.
    """

    def __init__(self, config: Config, key: Key) -> None:
        self.config = config
        self._key = key
        self._is_closed = False
        # By process id. A child must keep its parent's, whose finalizers would act on sockets that
        # the parent is still using.
        self._connections = {os.getpid(): _Connection(config, key)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def committee(self) -> Committee:
        """The latest committee that this client has proof of."""
        return self._connection().client.committee

    def submit(
        self,
        request: Any,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        *,
        idempotency_key: str | None = None,
        endorse: bool = False,
    ) -> Any:
        """Have `request` executed, once, and return the reply. See `Client.submit`."""
        # Each thread's calls are in order already, so one thread's need not hold up another's.
        return self._connection().call(
            lambda client: client.submit(
                request, timeout, idempotency_key=idempotency_key, endorse=endorse, in_order=False
            )
        )

    def query(self, request: Any, timeout: float | None = DEFAULT_TIMEOUT_S) -> Any:
        """Read. The answer reflects every request that had been acknowledged to anyone before."""
        return self._connection().call(lambda client: client.query(request, timeout))

    def watch(self, since: int | None = None) -> SyncWatch:
        """The application's notices, as a blocking iterator. See `Client.watch`."""
        connection = self._connection()

        async def begin() -> Watch:
            return await connection.client.watch(since).__aenter__()

        return SyncWatch(connection, connection.run(begin))

    def approve(
        self,
        change: Change,
        attachment: bytes = b"",
        timeout: float | None = DEFAULT_TIMEOUT_S,
        *,
        epoch: int | None = None,
    ) -> Approval:
        """Approve, with a member's key, a change. See `Client.approve`."""
        connection = self._connection()
        approve = connection.client.approve
        return connection.run(lambda: approve(change, attachment, timeout, epoch=epoch))

    def status(self, timeout: float = 2.0) -> dict[int, Report | None]:
        """Each member's own account of itself; None for one that does not answer in time."""
        connection = self._connection()
        return connection.run(lambda: connection.client.status(timeout))

    def close(self) -> None:
        """Disconnect. Calls that other threads still wait for raise `OutcomeUnknown`."""
        self._is_closed = True
        if connection := self._connections.get(os.getpid()):
            connection.close()

    def _connection(self) -> _Connection:
        if self._is_closed:
            raise _closed()
        if (pid := os.getpid()) not in self._connections:
            new = _Connection(self.config, self._key)
            if self._connections.setdefault(pid, new) is not new:
                new.close()
        return self._connections[pid]


class SyncWatch:
    """An iterator of notices, for one thread at a time. Made by `SyncClient.watch`."""

    def __init__(self, connection: _Connection, watch: Watch) -> None:
        self._connection = connection
        self._watch = watch
        self._process = os.getpid()
        self._unread: deque[Notice] = deque()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Notice:
        try:
            self._unread = self._unread or deque(self.take())
        except PbftnetError:
            if self._is_closed:
                raise StopIteration from None
            raise
        return self._unread.popleft()

    def take(self, timeout: float | None = None) -> list[Notice]:
        """All the notices that have come, once there are any; none if `timeout` passes first."""
        if os.getpid() != self._process:
            raise PbftnetError(
                "a watch does not outlive a fork. Start another here, with since= its last cursor."
            )
        unread, self._unread = list(self._unread), deque()
        return unread or self._connection.run(lambda: self._watch.take(timeout))

    def close(self) -> None:
        """End the watch, and so a loop over it in any thread."""
        self._is_closed = True
        if os.getpid() == self._process:
            with suppress(PbftnetError):  # Its client is closed already.
                self._connection.run(self._watch.aclose)


class _Connection:
    """An asyncio client on a thread of its own."""

    def __init__(self, config: Config, key: Key) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._is_open = True
        self._lock = threading.Lock()
        started = concurrent.futures.Future[tuple[asyncio.AbstractEventLoop, Client]]()

        def serve() -> None:
            try:
                uvloop.run(self._serve(config, key, started))
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        self._thread = threading.Thread(target=serve, name="pbftnet-client", daemon=True)
        self._thread.start()
        self._loop, self.client = started.result()

    def call[T](self, call: Callable[[Client], Coroutine[Any, Any, T]]) -> T:
        """Run it together with those of other threads."""
        return self.run(lambda: self._coalescer.run(partial(call, self.client)))

    def run[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """As `run_coroutine_threadsafe`, which takes about twice the CPU."""
        started: list[asyncio.Task[T]] = []
        finished: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            task = asyncio.Task(work(), loop=self._loop, eager_start=True)
            started.append(task)
            self._tasks.add(task)
            task.add_done_callback(finish)

        def finish(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            finished.put(task)

        try:
            self._schedule(start)
            task = finished.get()
        except BaseException:
            # Ctrl-C, for one. A call that has not been sent yet must not run later.
            with suppress(PbftnetError):
                self._schedule(lambda: started and started[0].cancel())
            raise
        return task.result()

    def close(self) -> None:
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _schedule(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._is_open:
                raise _closed()
            self._loop.call_soon_threadsafe(callback)

    async def _serve(
        self,
        config: Config,
        key: Key,
        started: concurrent.futures.Future[tuple[asyncio.AbstractEventLoop, Client]],
    ) -> None:
        async with connect(config, key) as client:
            self._coalescer = Coalescer()
            started.set_result((asyncio.get_running_loop(), client))
            await self._stopping.wait()
        await asyncio.gather(*self._tasks, return_exceptions=True)


def connect_sync(config: ConfigSource = CONFIG_NAME, key: KeySource = None) -> SyncClient:
    """As `connect`, for blocking code. Use it in a `with` block, or keep it for good."""
    config = as_config(config)
    return SyncClient(config, load_client_key(config, key))


def _closed() -> PbftnetError:
    return PbftnetError("this client is closed; use it inside its `with` block")
