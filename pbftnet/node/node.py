"""A member of the committee, inside your own program."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from copy import replace
from functools import cache
lazy from importlib.metadata import version

from pbftnet.client.client import Client
from pbftnet.config.address_book import locate, locate_member, origin_of
from pbftnet.config.file import CONFIG_NAME, Config, ConfigSource, as_config
from pbftnet.keys import Key, signer_of
from pbftnet.node.engine import Engine, replay
from pbftnet.node.event_stream import EventStream
from pbftnet.node.logs import NodeLog
from pbftnet.node.preflight import (
    cannot_listen,
    cannot_store,
    check_application,
    check_origin,
    load_node_key,
)
from pbftnet.node.streams import Streams
from pbftnet.node.validation import Validator, VetApproval
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.events import EpochStarted, Event, Executed, Milestone, ViewEntered
from pbftnet.protocol.execution.application import Application, versions_of
from pbftnet.protocol.execution.changes import Change, Handover
from pbftnet.protocol.limits import MAX_TEXT_LENGTH, Limits
from pbftnet.protocol.outbox import Forged, NewKeys, Output, Ran, Validation
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.messages import Hello, Report
from pbftnet.receipts import write_receipt
from pbftnet.storage.folder import open_data_folder
from pbftnet.storage.store import Store

log = logging.getLogger("pbftnet.node")

_KEPT_VIEW_CHANGES = 16


class Node:
    """A running member or observer. Made by `serve`."""

    def __init__(
        self,
        config: Config,
        key: Key,
        app: Application,
        driver: Driver,
        store: Store,
        vet: VetApproval | None,
    ) -> None:
        status = driver.status()
        self.id = status.id
        self.config = config
        self.app = app
        self.store = store
        self.observe_latency: Callable[[float], None] = lambda seconds: None
        """Is given, for each batch, the time from its proposal to its execution."""
        self._key = key
        self._status = driver.status
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        limits, origin = Limits(timeout_s=config.timeout), status.origin
        self.engine = Engine(driver, store, limits, self._on_output, self._failure.set_result)
        hello = Hello(origin.committee.id, origin.committee.epoch, origin.digest, _name(app))
        self._streams = Streams(self.id, key, self.engine, hello, config.timeout, self.report)
        self._validator = Validator(self.engine, app, config, vet)
        self._events = EventStream(store, status.executed)
        self._log = NodeLog(self.id)
        self._client: Client | None = None
        self._listening_on = ""
        self._view_changes: deque[tuple[int, int, str]] = deque(maxlen=_KEPT_VIEW_CHANGES)
        self._examined_at = 0.0
        self._has_lock = asyncio.Event()

    @property
    def committee(self) -> Committee:
        return locate(self._status().committee, self.config)

    @property
    def view(self) -> int:
        """The last view of this epoch that the node has entered."""
        return self._status().entered_view

    @property
    def primary(self) -> Member:
        return self.committee.primary(self.view)

    @property
    def executed(self) -> int:
        """The last sequence number executed."""
        return self._status().executed

    @property
    def handovers(self) -> tuple[Handover, ...]:
        """Every change of members that this node's state holds, oldest first."""
        return tuple(
            replace(each, members=tuple(locate_member(m, self.config) for m in each.members))
            for each in self._status().handovers
        )

    async def locked_change(self) -> tuple[Change, Committee]:
        """Waits for a change of members that nodes are to sign, and gives it with the committee."""
        while True:
            status = self._status()
            if status.locked is not None and status.state_epoch == status.committee.epoch:
                return status.locked, locate(status.committee, self.config)
            self._has_lock.clear()
            await self._has_lock.wait()

    @property
    def client(self) -> Client:
        """A client with this member's own key."""
        if self._client is None:
            committee, own = self.committee, _dialable(self._listening_on)
            members = [replace(m, address=own) if m.id == self.id else m for m in committee.members]
            committee = replace(committee, members=tuple(members))
            self._client = Client(replace(self.config, committee=committee), self._key)
        return self._client

    def events(self, since: int | None = None) -> AsyncIterator[Event]:
        """Views, epochs and executed batches from now on, or the batches after `since` too.

        Raises `Compacted` where the log no longer reaches back to the reader.
        """
        return self._events.read(since)

    def receipt(self, event: Executed) -> bytes:
        """Proof for `verify_receipt` that this batch was ordered. It shows the whole batch."""
        status = self._status()
        return write_receipt(event, [*status.proofs, *filter(None, [status.stable])])

    def report(self) -> Report:
        """This node's own account of itself, which `pbftnet status` shows."""
        status, streams, versions = self._status(), self._streams, versions_of(self.app)
        mismatches = [f"node {id}: {why}" for id, why in sorted(streams.mismatches().items())]
        return Report(
            id=self.id,
            epoch=status.committee.epoch,
            view=status.view,
            primary=status.primary,
            role=status.role,
            executed=status.executed,
            requests=status.requests,
            stable=status.low_watermark,
            history=status.history,
            connected=tuple(sorted(streams.peers.keys() & status.committee.by_id.keys())),
            clients={name: key for key, name in status.clients.items()},
            evidence=status.evidence,
            counters=status.counters | streams.host.counters,
            problems=tuple(each[:MAX_TEXT_LENGTH] for each in (*mismatches, *status.problems)),
            library=_library_version(),
            application=_name(self.app),
            version=status.version,
            code_versions=(versions[0], versions[-1]),
            has_state=status.has_state,
            observers=status.observers,
            gauges=status.gauges | {"unsynced_bytes": self.store.unsynced_bytes},
            view_changes=tuple(self._view_changes),
            is_serving=status.may_serve,
        )

    async def _start(self) -> None:
        address = self.config.listen.get(self.id) or self.config.nodes[self.id].address
        try:
            self._listening_on = await self._streams.host.listen(address)
        except OSError as error:
            raise cannot_listen(self.id, address, error) from None
        self.engine.start()
        status = self._status()
        log.info("node %d listens on %s, at sequence %d", self.id, address, status.executed)
        for name, key in self.config.clients.items():
            if key not in status.clients and status.has_state:
                log.warning(
                    "the committee file lists the client %r, but the committee does not admit "
                    "it. Clients are added with `pbftnet member add`.",
                    name,
                )

    async def _hand_over(self) -> None:
        """Have a primary replaced while it can still vote for that."""
        self.engine.driver.resign()
        self.engine.wake()
        deadline = time.monotonic() + self.config.timeout
        while (
            self.engine.is_running
            and self.primary.id == self.id
            and len(self.report().connected) + 1 >= max(2, self.committee.quorum)
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.005)

    async def _close(self) -> None:
        self._events.close()
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self.engine.close)
            # Saving the state may take a while, and nobody should wait for this node meanwhile.
            closing.push_async_callback(self._streams.close)
            closing.push_async_callback(self._validator.close)
            if self._client is not None:
                closing.push_async_callback(self._client.close)
            self.engine.halt()

    def _on_output(self, output: Output) -> None:
        streams = self._streams
        if output.messages:
            streams.transmit(output.messages)
        streams.end_turn()
        now, executed = time.monotonic(), output.executed
        for news in output.news:
            match news:
                case Ran():
                    self.observe_latency(now - news.proposed_at)
                case Exception():
                    self._log.exception(news)
                case Validation():
                    self._validator.start(news)
                case Forged():
                    streams.expel(news.caller)
                case NewKeys():
                    streams.follow(self.committee, self._status().role == "observer")
                    self._has_lock.set()
                case _:
                    self._on_milestone(news, executed)
        self._events.announce(executed)
        if now > self._examined_at + self.config.timeout:
            self._examined_at = now
            streams.mismatches()
            self._log.problems(self._status().problems)

    def _on_milestone(self, milestone: Milestone, executed: int) -> None:
        if isinstance(milestone, EpochStarted):
            milestone = EpochStarted(locate(milestone.committee, self.config))
        elif isinstance(milestone, ViewEntered):
            milestone = replace(milestone, primary=locate_member(milestone.primary, self.config))
            self._view_changes.append((milestone.epoch, milestone.view, milestone.reason))
        self._log.milestone(milestone, self._status().role)
        self._events.record(milestone, executed)


@asynccontextmanager
async def serve(
    config: ConfigSource = CONFIG_NAME,
    *,
    id: int,
    app: Application,
    vet_approval: VetApproval | None = None,
    driver_class: Callable[..., Driver] = Driver,
) -> AsyncIterator[Node]:
    """Run member or observer `id` for the length of the block. `app` is in its initial state.

    If the node fails, the block is cancelled and the failure is raised from it. `driver_class` is
    for benchmarks and tests that make a node faulty.
    """
    config = as_config(config)
    key = load_node_key(config, id)
    check_application(app)
    async with AsyncExitStack() as stack:
        try:
            disk, mark = stack.enter_context(open_data_folder(config.data_path(id), key.public_key))
            limits, origin = Limits(timeout_s=config.timeout), origin_of(config)
            store = Store(disk, bytes.fromhex(mark.secret), limits)
            driver = driver_class(
                id, origin, signer_of(key), app, store, limits, mark.votes, time.monotonic
            )
            check_origin(config, driver.status())
            await replay(driver, store, id)
        except OSError as error:
            raise cannot_store(error, config, id) from None
        node = Node(config, key, app, driver, store, vet_approval)
        stack.push_async_callback(node._close)
        await node._start()
        async with _cancelled_by(node._failure, config, id):
            try:
                yield node
            finally:
                await node._hand_over()


@asynccontextmanager
async def _cancelled_by(
    failure: asyncio.Future[Exception], config: Config, id: int
) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(None) as block:

            def interrupt(_: object) -> None:
                block.reschedule(0)

            failure.add_done_callback(interrupt)
            try:
                yield
            finally:
                failure.remove_done_callback(interrupt)
    except TimeoutError:
        if not failure.done():
            raise
    if failure.done():
        error = failure.result()
        raise cannot_store(error, config, id) if isinstance(error, OSError) else error


@cache
def _library_version() -> str:
    return version("pbftnet")


def _name(app: Application) -> str:
    """That of the class nearest to Application, so that a node may run a subclass of its own."""
    classes = [each for each in type(app).__mro__ if issubclass(each, Application)]
    return classes[-2].__name__[:256]


def _dialable(address: str) -> str:
    return address.replace("/0.0.0.0/", "/127.0.0.1/").replace("/ip6/::/", "/ip6/::1/")
