"""A member of the committee, inside your own program."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from pbftnet.client.client import Client
from pbftnet.config.address_book import locate, locate_member, origin_of
from pbftnet.config.file import CONFIG_NAME, Config, ConfigSource, as_config
from pbftnet.keys import Key, signer_of
from pbftnet.node.engine import Engine
from pbftnet.node.event_stream import EventStream
from pbftnet.node.gateway import Gateway
from pbftnet.node.logs import NodeLog
from pbftnet.node.preflight import (
    cannot_listen,
    cannot_store,
    check_application,
    check_origin,
    load_node_key,
)
from pbftnet.node.validation import Validator, VetApproval
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.events import EpochStarted, Event, Executed, ViewEntered
from pbftnet.protocol.execution.application import Application
from pbftnet.protocol.execution.membership import Handover
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.messages import Hello, Report
from pbftnet.receipts import write_receipt
from pbftnet.storage.folder import open_data_folder
from pbftnet.storage.store import Store

log = logging.getLogger("pbftnet.node")

_LOST_FOLDER = (
    "it found no mark in its data folder, so it has lost its promises. It follows along, but "
    "neither votes nor answers reads until it is replaced with `pbftnet member replace`."
)


class Node:
    """Made by `serve`."""

    def __init__(
        self, config: Config, key: Key, driver: Driver, store: Store, vet: VetApproval | None
    ) -> None:
        self.id = driver.id
        self.config = config
        self.app = driver.executor.app
        self._key = key
        self._driver = driver
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.engine = Engine(driver, store, self._after_turn, self._failure.set_result)
        origin = driver.origin
        hello = Hello(origin.committee.id, origin.committee.epoch, origin.digest, _name(self.app))
        self._gateway = Gateway(key, self.engine, hello, self.report)
        self.engine.transmit = self._gateway.transmit
        self._validator = Validator(self.engine, config, vet)
        self._history = EventStream(driver)
        self._log = NodeLog(self.id)
        self._client: Client | None = None
        self._listening_on = ""
        self._followed: tuple[object, object] = (None, None)

    @property
    def committee(self) -> Committee:
        return locate(self._driver.epochs.current, self.config)

    @property
    def view(self) -> int:
        """The last view of this epoch that the node has entered."""
        return self._driver.consensus.entered_view

    @property
    def primary(self) -> Member:
        return self.committee.primary(self.view)

    @property
    def executed(self) -> int:
        """The last sequence number executed."""
        return self._driver.backlog.executed

    @property
    def handovers(self) -> tuple[Handover, ...]:
        """Every change of members that this node's state holds, oldest first."""
        return tuple(
            replace(each, members=tuple(locate_member(m, self.config) for m in each.members))
            for each in self._driver.executor.system.membership.handovers
        )

    @property
    def client(self) -> Client:
        """A client with this member's own key."""
        if self._client is None:
            committee, own = self.committee, _dialable(self._listening_on)
            members = [replace(m, address=own) if m.id == self.id else m for m in committee.members]
            committee = replace(committee, members=tuple(members))
            self._client = Client(replace_fields(self.config, committee=committee), self._key)
        return self._client

    def events(self, since: int | None = None) -> AsyncIterator[Event]:
        """Views, epochs and executed batches from now on, or the batches after `since` too.

        Raises `Compacted` where the log no longer reaches back to the reader.
        """
        return self._history.read(since)

    def receipt(self, event: Executed) -> bytes:
        """Proof for `verify_receipt` that this batch was ordered. It shows the whole batch."""
        return write_receipt(event, self._driver.epochs, self._driver.consensus.checkpoints.stable)

    def report(self) -> Report:
        driver, gateway = self._driver, self._gateway
        system, ordering = driver.executor.system, driver.consensus.ordering
        problems = [f"node {id}: {why}" for id, why in sorted(gateway.mismatches.items())]
        role = self._role()
        return Report(
            id=self.id,
            epoch=driver.epochs.current.epoch,
            view=ordering.view,
            primary=ordering.primary,
            role=role,
            executed=system.sequence,
            requests=system.index,
            stable=driver.consensus.checkpoints.sequence,
            history=system.history,
            connected=tuple(sorted(gateway.peers)),
            clients={name: key for key, name in system.membership.clients.items()},
            evidence=tuple(driver.equivocations.against.values()),
            counters=dict(driver.outbox.counters + gateway.host.counters),
            problems=(*problems, _LOST_FOLDER) if role == "follower" else tuple(problems),
        )

    def _role(self) -> str:
        consensus = self._driver.consensus
        if self.id not in consensus.committee.by_id:
            return "retired"
        if not consensus.votes:
            return "follower"
        if not consensus.ordering.active:
            return "changing view"
        return "primary" if consensus.ordering.primary == self.id else "backup"

    async def _start(self) -> None:
        address = self.config.listen.get(self.id) or self.config.committee.by_id[self.id].address
        try:
            self._listening_on = await self._gateway.host.listen(address)
        except OSError as error:
            raise cannot_listen(self.id, address, error) from None
        self.engine.start()
        log.info("node %d listens on %s, at sequence %d", self.id, address, self.executed)
        if self._role() == "follower":
            log.warning("node %d: %s", self.id, _LOST_FOLDER)
        known = self._driver.executor.system.membership.clients
        for name, key in self.config.clients.items():
            if key not in known and self._driver.executor.has_state:
                log.warning(
                    "the committee file lists the client %r, but the committee does not admit "
                    "it. Clients are added with `pbftnet member add`.",
                    name,
                )

    async def _hand_over(self) -> None:
        """Have a primary replaced while it can still vote for that."""
        self._driver.resign()
        self.engine.wake()
        deadline = time.monotonic() + self.config.timeout
        while (
            self.engine.is_running
            and self.primary.id == self.id
            and len(self._gateway.peers) + 1 >= max(2, self.committee.quorum)
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.005)

    async def _close(self) -> None:
        self._history.close()
        async with AsyncExitStack() as closing:
            closing.push_async_callback(self._gateway.close)
            closing.push_async_callback(self._validator.close)
            if self._client is not None:
                closing.push_async_callback(self._client.close)
            await self.engine.close()

    def _after_turn(self) -> None:
        driver, outbox = self._driver, self._driver.outbox
        self._gateway.end_turn()
        self._validator.start_new()
        while outbox.milestones:
            milestone = outbox.milestones.pop(0)
            if isinstance(milestone, EpochStarted):
                milestone = EpochStarted(locate(milestone.committee, self.config))
            elif isinstance(milestone, ViewEntered):
                primary = locate_member(milestone.primary, self.config)
                milestone = replace_fields(milestone, primary=primary)
            self._log.milestone(milestone)
            self._history.record(milestone)
        self._history.announce()
        if outbox.exceptions:
            outbox.counters["application_errors"] += len(outbox.exceptions)
            self._log.exception(outbox.exceptions[0])
            outbox.exceptions.clear()
        committee, clients = driver.epochs.current, driver.executor.system.membership.clients
        if self._followed[0] is not committee or self._followed[1] is not clients:
            self._followed = (committee, clients)
            self._gateway.follow(self.committee)


@asynccontextmanager
async def serve(
    config: ConfigSource = CONFIG_NAME,
    *,
    id: int,
    app: Application,
    vet_approval: VetApproval | None = None,
) -> AsyncIterator[Node]:
    """Run member `id` for the length of the block. `app` must be in its initial state.

    If the node fails, the block is cancelled and the failure is raised from it.
    """
    config = as_config(config)
    key = load_node_key(config, id)
    check_application(app)
    async with AsyncExitStack() as stack:
        try:
            disk, mark = stack.enter_context(open_data_folder(config.data_path(id), key.public_key))
            limits = Limits(timeout_s=config.timeout)
            store = Store(disk, bytes.fromhex(mark.secret), limits)
            driver = Driver(origin_of(config), signer_of(key), app, store, limits, mark.votes)
        except OSError as error:
            raise cannot_store(error, config, id) from None
        check_origin(config, driver)
        node = Node(config, key, driver, store, vet_approval)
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


def _name(app: Application) -> str:
    """That of the class nearest to Application, so that a node may run a subclass of its own."""
    classes = [each for each in type(app).__mro__ if issubclass(each, Application)]
    return classes[-2].__name__[:256]


def _dialable(address: str) -> str:
    return address.replace("/0.0.0.0/", "/127.0.0.1/").replace("/ip6/::/", "/ip6/::1/")
