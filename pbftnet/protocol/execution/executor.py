"""Running decided batches against the replicated state."""

from collections.abc import Callable
from typing import NamedTuple

from blake3 import blake3

from pbftnet.protocol.execution import idempotency
from pbftnet.protocol.execution.application import Application, versions_of
from pbftnet.protocol.execution.invocation import with_whole_stack
from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.runner import Positions, Runner
from pbftnet.protocol.execution.sessions import Sessions, Standing
from pbftnet.protocol.execution.state import SystemState
from pbftnet.protocol.execution.ticks import Ticks
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Batch, Bundle, Caller, Mode
from pbftnet.protocol.wire.certificates import Certificate, Signer
from pbftnet.protocol.wire.encoding import encode
from pbftnet.protocol.wire.messages import Cause, Failure, Reply, Results, all_failed
from pbftnet.protocol.wire.records import Decided, Emitted, Origin

_EXPIRED = Failure(Cause.SESSION_EXPIRED, "")


class Effects(NamedTuple):
    decided: Decided
    taken: list[Bundle]
    """Those bundles that were not out of turn."""
    replies: list[tuple[Caller, Reply]]
    asks_for_snapshot: bool
    output_bytes: int
    """Of the outcomes and notices that the log now holds."""


class Executor:
    def __init__(
        self,
        app: Application,
        origin: Origin,
        signer: Signer,
        limits: Limits,
        report: Callable[[Exception], None],
    ) -> None:
        """`report` is given what the application raises."""
        self.app = app
        self.versions = versions_of(app)
        self._limits = limits
        clients = {key: name for name, key in sorted(origin.clients.items())}
        self.system = SystemState(Membership(origin.committee, clients))
        self.sessions = Sessions(limits)
        self.is_restored = True
        """False while the application holds another state than `system` belongs with."""
        self.tick_due_ms: int | None = None
        self._runner = Runner(app, self.sessions, signer, limits, report)
        self._ticks = Ticks(app, self._runner, limits)

    @property
    def epoch(self) -> int:
        return self.system.membership.committee.epoch

    @property
    def has_state(self) -> bool:
        """A newcomer has none until it has been sent a snapshot."""
        return self.is_restored and self.system.sequence >= self.system.membership.committee.start

    def name_of(self, client: bytes) -> str | None:
        return self.system.membership.name_of(client)

    def was_ever_admitted(self, client: bytes) -> bool:
        return client in self.sessions.clients or self.name_of(client) is not None

    def version_of(self, batch: Batch) -> int:
        """The version under which it would run next. A committee's first batch settles that."""
        return self.system.version or batch.version or int(batch.timestamp_ms > 0)

    def execute(self, certificate: Certificate, batch: Batch) -> Effects:
        return with_whole_stack(self._execute, certificate, batch)

    def query(self, client: bytes, body: bytes, count: int, room: int) -> Results:
        """One that takes no slot, and so is no part of any history."""
        version = self.system.version or self.versions[-1]
        return self._runner.query(self.system, version, client, body, count, room)

    def plan_tick(self) -> None:
        self.tick_due_ms = self._ticks.due_ms(self.system.timestamp_ms)

    def _execute(self, certificate: Certificate, batch: Batch) -> Effects:
        system, sessions = self.system, self.sessions
        self._begin(certificate, batch)
        history = blake3(system.history + batch.digest)
        ran: list[tuple[str, Positions]] = []
        logged: list[Results | None] = []
        taken, replies, asks_for_snapshot, output_bytes = [], [], False, 0
        for bundle in batch.bundles:
            name, standing = self.name_of(bundle.client), sessions.standing(bundle)
            positions: Positions = 0
            if name is not None and standing is Standing.DUE:
                taken.append(bundle)
                room = sessions.begin(bundle, system.sequence)
                if room > 0:
                    results, positions = self._runner.run(system, bundle, room)
                    reply = sessions.finish(bundle, Reply(bundle.first, results, False))
                    failures = encode(results.failures)
                    history.update(failures).update(results.body)
                    output_bytes += len(failures) + len(results.body) if positions else 0
                    replies.append((bundle.caller, reply))
                    if bundle.mode is Mode.APPROVE:
                        self._close_removed_clients()
                    elif bundle.mode is Mode.SNAPSHOT and not results.failures:
                        asks_for_snapshot = True
            elif name is not None and standing is Standing.EXPIRED:
                taken.append(bundle)
                replies.append((bundle.caller, Reply(bundle.first, all_failed(1, _EXPIRED), False)))
            ran.append((name or "", positions))
            logged.append(results if positions else None)
        if emitted := self._take_notices():
            data = encode(emitted)
            history.update(data)
            output_bytes += len(data)
        system.history, self._runner.version = history.digest(), 1
        self.plan_tick()
        decided = Decided(
            certificate,
            system.timestamp_ms,
            system.index,
            tuple(ran),
            system.history,
            tuple(logged),
            system.last_cursor,
            emitted,
        )
        return Effects(decided, taken, replies, asks_for_snapshot, output_bytes)

    def _begin(self, certificate: Certificate, batch: Batch) -> None:
        system, limits = self.system, self._limits
        if batch.version and system.is_of_format_one:
            system.membership.version = self.version_of(batch)
        # An upgrade takes effect after the batch that approves it.
        self._runner.version = system.membership.version
        is_new_second = batch.timestamp_ms // 1000 > system.timestamp_ms // 1000
        system.sequence = certificate.sequence
        system.timestamp_ms = max(system.timestamp_ms, batch.timestamp_ms)
        if system.is_of_format_one:
            return
        if is_new_second:
            old_ms = system.timestamp_ms - 1000 * limits.idempotency_s
            idempotency.forget_old(self.sessions.clients.values(), old_ms, limits)
        self._ticks.run(system)

    def _take_notices(self) -> Emitted | None:
        notices = self._runner.invoker.notices
        if not notices.values:
            return None
        emitted = Emitted(notices.values, notices.audiences)
        notices.values, notices.audiences = [], {}
        if self.system.is_of_format_one:
            return None
        self.system.last_cursor += len(emitted.values)
        return emitted

    def _close_removed_clients(self) -> None:
        shelves = set(self.system.membership.last_keys.values())
        for client, record in self.sessions.clients.items():
            if self.name_of(client) is None:
                self.sessions.close(client)
                if client not in shelves:
                    record.remembered, record.remembered_bytes = {}, 0
