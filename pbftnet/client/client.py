"""The asyncio client."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import msgspec

from pbftnet.client.futures import Deadlines, NotAdmitted, StaleEndorsement, fail, resolve, settle
from pbftnet.client.order import SubmissionQueue
from pbftnet.client.watch import Watch, check_cursor
from pbftnet.config.address_book import locate
from pbftnet.config.file import CONFIG_NAME, Config, ConfigSource, as_config
from pbftnet.config.key_files import chosen_key
from pbftnet.errors import NotEndorsed, OutcomeUnknown, PbftnetError, Refused, TooLarge
from pbftnet.keys import Key, signer_of
from pbftnet.p2p import Host, Overloaded, Stream
from pbftnet.p2p.redial import Links
from pbftnet.protocol.client.core import ClientCore
from pbftnet.protocol.client.watch import WatchState
from pbftnet.protocol.execution.changes import Approval, Change, Consent
from pbftnet.protocol.execution.request_types import new_request_encoder
from pbftnet.protocol.limits import MAX_NAME_LENGTH, MAX_VALUE_BYTES, MIB, Limits
from pbftnet.protocol.wire.bundles import Mode
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.messages import (
    CLIENT_PROTOCOL,
    Answer,
    AskReport,
    Notices,
    Reply,
    Report,
    VouchedReply,
    decode_to_client,
)

type KeySource = Key | str | os.PathLike[str] | None

DEFAULT_TIMEOUT_S = 30.0
_TICK_S = 0.025
_SLOW_TICK_S = 0.25
"""While nobody waits for a call: with only watches open, for one."""


class Client:
    """Calls a committee under one key, and believes what enough members agree on.

    Made by `connect`. Calls made in one turn of the loop travel together, in the order made.
    """

    def __init__(self, config: Config, key: Key) -> None:
        self.config = config
        self._public_key = key.public_key
        self._loop = asyncio.get_running_loop()
        limits = Limits(timeout_s=config.timeout)
        self._core = ClientCore(config.committee, signer_of(key), secrets.token_bytes(16), limits)
        self._core.is_abandoned = asyncio.Future.done
        self._encode = new_request_encoder()
        self._host = Host(key)
        self._links = Links(self._host, CLIENT_PROTOCOL, self._on_stream, longest_pause_s=0.5)
        self._streams: dict[int, Stream] = {}
        # A full bundle leaves at once, so that the committee works while the rest are being made.
        self._deadlines = Deadlines(self._on_new_call, self._flush, limits.bundle_requests)
        self._order = SubmissionQueue()
        self._readers: dict[WatchState, list[asyncio.Future[Any]]] = {}
        self._reports: list[dict[int, Report | None]] = []
        self._is_flush_due = self._is_tick_slow = self._has_cancelled = False
        self._ended_with: Callable[[], Exception] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._linked: Committee | None = None
        self._follow_committee()

    @property
    def committee(self) -> Committee:
        """The latest committee that this client has proof of."""
        return locate(self._core.committee, self.config)

    async def submit(
        self,
        request: Any,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        *,
        idempotency_key: str | None = None,
        endorse: bool = False,
        in_order: bool = True,
    ) -> Any:
        """Have `request` executed, once, and return the reply.

        A repeat with the same `idempotency_key`, from any process of this client, gets the first
        outcome. `endorse` first has a quorum pass the request through `validate`, and later
        submissions wait for it. One with `in_order=False` neither waits nor is waited for.
        """
        data = self._encoded(request)
        if idempotency_key is not None:
            check_idempotency_key(idempotency_key)
        if endorse:
            return await self._submit_endorsed(
                data, Mode.EXECUTE, timeout, idempotency_key, in_order
            )
        future = self._deadlines.new_future(timeout)
        if self._order.waiting and in_order:
            self._order.waiting.append(partial(self._submit_late, future, data, idempotency_key))
        else:
            self._core.submit(future, data, idempotency_key)
        try:
            return await future
        except asyncio.CancelledError:
            self._has_cancelled = True
            raise

    async def query(self, request: Any, timeout: float | None = DEFAULT_TIMEOUT_S) -> Any:
        """Read. The answer reflects every request that had been acknowledged to anyone before."""
        data = self._encoded(request)
        future = self._deadlines.new_future(timeout)
        self._core.query(future, data)
        try:
            return await future
        except asyncio.CancelledError:
            self._has_cancelled = True
            raise

    def watch(self, since: int | None = None) -> Watch:
        """The notices that the application emits to this client, each once f+1 members agree.

        They start after the cursor `since`: 0 is the beginning, and None is now. Reading raises
        `Compacted` if the committee no longer has them.
        """
        self._check_loop()
        check_cursor(since)
        self._on_new_call()
        state = self._core.watch(since)

        def end() -> None:
            # The garbage collector calls this from any thread, even once the loop has closed.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._unwatch, state)

        return Watch(state, partial(self._wait_for_news, state), end, DEFAULT_TIMEOUT_S)

    async def approve(
        self,
        change: Change,
        attachment: bytes = b"",
        timeout: float | None = DEFAULT_TIMEOUT_S,
        *,
        epoch: int | None = None,
    ) -> Approval:
        """Approve, with a member's key, a change of members, clients or version. A quorum makes it.

        `epoch` is the one that `attachment` was made in; by default, the present one.
        """
        if epoch is None:
            await self.status()
            epoch = self._core.committee.epoch
        if self._public_key not in self._core.committee.by_key:
            raise Refused("only a member's key can approve a change")
        locks = self.config.is_on_chain and change.changes_members and not attachment
        consent = msgspec.to_builtins(
            Consent(epoch, change, attachment, locks), builtin_types=[bytes]
        )
        approvals, needed, done = await self._submit_endorsed(
            self._encoded(consent), Mode.APPROVE, timeout, None, in_order=False
        )
        return Approval(tuple(approvals), needed, done)

    async def ask_for_snapshot(self, timeout: float | None = DEFAULT_TIMEOUT_S) -> int:
        """Have the members save their state, with a member's key. Returns its sequence number."""
        future = self._deadlines.new_future(timeout)
        self._core.submit(future, self._encoded(None), None, Mode.SNAPSHOT)
        return int(await future)

    async def status(self, timeout: float = 2.0) -> dict[int, Report | None]:
        """Each member's own account of itself; None for one that does not answer in time."""
        self._check_loop()
        reports: dict[int, Report | None] = {}
        self._reports.append(reports)
        deadline = self._loop.time() + timeout
        try:
            while True:
                members = self._core.committee.by_id
                for id in (members.keys() & self._streams.keys()) - reports.keys():
                    reports[id] = None
                    self._streams[id].send(encode(AskReport()))
                awaited = [id for id in members if not (reports.get(id) or id in self.unreachable)]
                if not awaited or self._loop.time() >= deadline:
                    return {id: reports.get(id) for id in members}
                await asyncio.sleep(0.005)
        finally:
            self._reports = [each for each in self._reports if each is not reports]

    @property
    def unreachable(self) -> dict[int, PbftnetError]:
        """Why the last attempt to reach each of these members failed."""
        return self._links.errors

    async def close(self) -> None:
        """Disconnect. Calls that are still waiting raise `OutcomeUnknown`."""
        self._check_loop()
        self._fail_calls(lambda: OutcomeUnknown("the client was closed, so the outcome is unknown"))
        self.abort(
            lambda: PbftnetError("this client is closed; use it inside its `async with` block")
        )
        await self._links.close()
        await self._host.close()

    def abort(self, error: Callable[[], Exception]) -> None:
        """Have every call, waiting or yet to be made, raise what `error` makes."""
        self._ended_with = error
        if self._timer is not None:
            self._timer.cancel()
        self._fail_all(error)

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise PbftnetError(
                "this client belongs to another event loop, so the call was not made. Connect in "
                "this loop, or use pbftnet.connect_sync, which any thread may share."
            )

    def _encoded(self, request: Any) -> bytes:
        self._check_loop()
        data = self._encode(request)
        if len(data) > MAX_VALUE_BYTES:
            raise TooLarge(
                f"the request is {len(data):,} bytes; the limit is {MAX_VALUE_BYTES // MIB} MiB"
            )
        return data

    def _submit_late(self, future: asyncio.Future[Any], data: bytes, key: str | None) -> None:
        if not future.done():
            self._core.submit(future, data, key)
            self._flush_soon()

    async def _submit_endorsed(
        self, data: bytes, mode: Mode, timeout: float | None, key: str | None, in_order: bool
    ) -> Any:
        started = self._loop.time()

        def new_future() -> asyncio.Future[Any]:
            left = None if timeout is None else timeout - (self._loop.time() - started)
            return self._deadlines.new_future(left)

        with self._order.reserve() if in_order else nullcontext() as place:
            while True:
                future = new_future()
                self._core.seek_endorsement(future, data, mode)
                endorsement = await future
                if endorsement is None:
                    raise NotEndorsed(
                        "too many members declined to endorse the request; see their logs"
                    )
                if place is not None and self._order.waiting[0] is not place:
                    place.turn = new_future()
                    await place.turn
                future = new_future()
                self._core.submit(future, data, key, mode, endorsement)
                try:
                    return await future
                except StaleEndorsement:
                    # Let the proof of the new members arrive.
                    await asyncio.sleep(_TICK_S)

    async def _wait_for_news(self, state: WatchState, timeout: float | None) -> None:
        self._check_loop()
        self._on_new_call()
        readers = self._readers.setdefault(state, [])
        readers.append(future := self._loop.create_future())
        try:
            await asyncio.wait_for(future, timeout)
        except TimeoutError:
            raise OutcomeUnknown(f"the watch has not begun: {self._diagnosis()}") from None
        finally:
            readers.remove(future)

    def _unwatch(self, state: WatchState) -> None:
        self._core.unwatch(state)
        resolve(self._readers.pop(state, ()), None)
        self._drain()

    def _on_new_call(self) -> None:
        if self._ended_with is not None:
            raise self._ended_with()
        self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._is_flush_due and self._ended_with is None:
            self._is_flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        now = self._loop.time()
        self._deadlines.start(now)
        self._core.flush(now)
        self._drain()
        if self._timer is None or (self._deadlines and self._is_tick_slow):
            self._plan_tick()

    def _plan_tick(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_tick_slow = None, not self._deadlines
        if self._ended_with is None and (self._deadlines or not self._core.is_idle):
            pause_s = _SLOW_TICK_S if self._is_tick_slow else _TICK_S
            self._timer = self._loop.call_later(pause_s, self._tick)

    def _tick(self) -> None:
        core, now = self._core, self._loop.time()
        if expired := self._deadlines.take_expired(now):
            text = f"no agreed reply came in time, so the outcome is unknown: {self._diagnosis()}"
            fail(expired, lambda: OutcomeUnknown(text))
            core.abandon(asyncio.Future.done)
        # One refusal can be a node that is stopping or is behind.
        refusals = self._links.refusals
        if refusals and sum(count > 1 for count in refusals.values()) >= core.committee.quorum:
            text = "the committee does not admit this key. Use one of its clients' keys."
            self._fail_all(lambda: NotAdmitted(text))
        if self._has_cancelled:
            # Or they would take memory until the end of an outage.
            self._has_cancelled = False
            core.abandon(asyncio.Future.done)
        core.tick(now)
        self._drain()
        self._plan_tick()

    def _fail_all(self, error: Callable[[], Exception]) -> None:
        self._fail_calls(error)
        for readers in self._readers.values():
            fail(readers, error)

    def _fail_calls(self, error: Callable[[], Exception]) -> None:
        self._deadlines.start(0)
        fail(self._deadlines.take_expired(float("inf")), error)
        self._core.abandon(asyncio.Future.done)

    def _diagnosis(self) -> str:
        committee, reached = self._core.committee, len(self._core.connected)
        if reached < committee.quorum:
            for error in self._links.errors.values():
                if isinstance(error, Overloaded):
                    return str(error)
            return (
                f"there is no quorum, with {reached} of {len(committee.members)} members reachable "
                f"and {committee.quorum} needed. See `pbftnet status`."
            )
        if self._core.replies_differ:
            return "the members' replies differ, so the application is not deterministic."
        return "see `pbftnet status`."

    def _drain(self) -> None:
        core = self._core
        may_flush = bool(core.finished or core.queries)
        if core.messages:
            messages, core.messages = core.messages, []
            touched = set()
            for to, message in messages:
                data = encode(message)
                for id in self._streams if to is None else (to,):
                    if stream := self._streams.get(id):
                        stream.queue(data)
                        touched.add(stream)
            for stream in touched:
                stream.flush()
        if core.finished:
            for futures, results in core.finished:
                settle(futures, results)
            core.finished.clear()
        if (core.queued or core.queries) and may_flush:
            self._flush_soon()
        while core.endorsed:
            resolve(*core.endorsed.pop())
        while core.stirred:
            resolve(self._readers.get(core.stirred.pop(), ()), None)

    def _follow_committee(self) -> None:
        if self._linked is not self._core.committee and self._ended_with is None:
            self._linked = self._core.committee
            self._links.keep(self.committee.members)

    def _on_stream(self, id: int, stream: Stream, on_closed: Callable[[], None]) -> None:
        core, time = self._core, self._loop.time

        def on_message(data: bytes) -> None:
            message = decode_to_client(data)
            core.receive(id, message, time())
            self._drain()
            if isinstance(message, VouchedReply | Reply | Answer | Notices):
                return
            if isinstance(message, Report):
                for reports in self._reports:
                    reports[id] = message
            self._follow_committee()
            self._links.hurry(core.primary)
            if core.queued:
                self._flush_soon()

        def on_close() -> None:
            del self._streams[id]
            core.on_link(id, connected=False)
            self._drain()
            on_closed()

        self._streams[id] = stream
        stream.start(on_message, on_close)
        core.on_link(id, connected=True)
        self._drain()


@asynccontextmanager
async def connect(
    config: ConfigSource = CONFIG_NAME, key: KeySource = None
) -> AsyncIterator[Client]:
    """Give a `Client` for the length of the block. `config` is a committee file or a `Config`.

    `key` is a client's name, a key file or a `Key`; by default, the first client's under keys/.
    The members need not be up yet. A call waits for them until its timeout.
    """
    config = as_config(config)
    client = Client(config, load_client_key(config, key))
    try:
        # So that the first calls find the primary. A member that hangs is not waited for.
        await client.status(timeout=0.25)
        yield client
    finally:
        await client.close()


def load_client_key(config: Config, key: KeySource) -> Key:
    return key if isinstance(key, Key) else Key.load(chosen_key(config, key))


def check_idempotency_key(key: object) -> None:
    if not isinstance(key, str) or len(key.encode()) > MAX_NAME_LENGTH:
        raise ValueError(f"an idempotency key is a str of at most {MAX_NAME_LENGTH} bytes")
