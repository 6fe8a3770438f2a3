"""Running decided batches against the replicated state."""

import math
from collections.abc import Callable, Iterator
from itertools import count, repeat
from typing import Any, NamedTuple, Never

from blake3 import blake3

from pbftnet.errors import Refused
from pbftnet.protocol.execution import idempotency
from pbftnet.protocol.execution.application import (
    Application,
    Context,
    NoticeBuffer,
    overrides,
    versions_of,
)
from pbftnet.protocol.execution.changes import read_consent
from pbftnet.protocol.execution.invocation import (
    MALFORMED,
    Invoker,
    Outcome,
    collect,
    with_whole_stack,
)
from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.request_types import Convert, converter
from pbftnet.protocol.execution.sessions import ClientRecord, Remembered, Sessions, Standing
from pbftnet.protocol.execution.state import SystemState
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Batch, Bundle, Caller, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary, Signer
from pbftnet.protocol.wire.encoding import encode, hash_bytes
from pbftnet.protocol.wire.messages import Cause, Failure, Reply, Results, all_failed
from pbftnet.protocol.wire.records import Decided, Emitted, Origin
from pbftnet.protocol.wire.values import decode_values

type Positions = int | tuple[int, ...]

_NOT_ENDORSED = Failure(
    Cause.NOT_ENDORSED, "this request needs a quorum's endorsement; submit it with endorse=True"
)
_STALE = Failure(Cause.STALE_ENDORSEMENT, "the members changed after this request was endorsed")
_KEY_REUSED = Failure(Cause.REFUSED, "that idempotency key was used for another request")
_TOO_MANY_KEYS = Failure(
    Cause.REFUSED,
    "the request did not run: this client has too many idempotency keys that are too young to "
    "forget. Submit it again later.",
)
_NOT_A_MEMBER = Failure(Cause.REFUSED, "only a member's key can ask for a snapshot")
_EXPIRED = Failure(Cause.SESSION_EXPIRED, "")
_TICK_AGAIN_MS = 100
"""The pause before a tick that is still due after it has run."""


def _refuse_to_emit(_: object) -> Never:
    raise RuntimeError("a query cannot emit")


_NO_NOTICES = NoticeBuffer(_refuse_to_emit)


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
        self._signer = signer
        self._limits = limits
        self._invokers = Invoker(report, first_format=False), Invoker(report, first_format=True)
        self._validates = overrides(app, "needs_validation")
        self._ticks = overrides(app, "next_tick")
        self._convert_request, self._convert_query = converter(app.execute), converter(app.query)
        clients = {key: name for name, key in sorted(origin.clients.items())}
        self.system = SystemState(Membership(origin.committee, clients))
        self.sessions = Sessions(limits)
        self.is_restored = True
        """False while the application holds another state than `system` belongs with."""
        self.tick_due_ms: int | None = None
        self._batch_version = 1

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
        system = self.system
        # A query that takes no slot is no part of any history.
        first_format = system.is_of_format_one and self._batch_version == 0
        try:
            requests = decode_values(body, count, first_format=first_format)
        except ValueError:
            return all_failed(count, MALFORMED)
        context = Context(
            *self._caller(client),
            system.sequence,
            system.index,
            system.timestamp_ms / 1000,
            system.membership.committee,
            system.version or self.versions[-1],
            _NO_NOTICES,
        )
        invoker, query = self._invokers[first_format], self.app.query
        if self._convert_query is None or first_format:
            return collect(map(invoker.call, repeat(query), requests, repeat(context)), room)
        typed = map(self._typed, repeat(self._convert_query), requests)
        return collect(
            (t if isinstance(t, Failure) else invoker.call(query, t, context) for t in typed), room
        )

    def plan_tick(self) -> None:
        """Work out from the state when a batch must next be ordered, requests or none."""
        due_s, now_ms = self._next_tick(), self.system.timestamp_ms
        if due_s is None:
            self.tick_due_ms = None
        elif due_s <= now_ms / 1000:
            self.tick_due_ms = now_ms + _TICK_AGAIN_MS
        else:
            self.tick_due_ms = int(min(due_s * 1000, 2**60)) + 1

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
                    results, positions = self._run(bundle, room)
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
        system.history, self._batch_version = history.digest(), 1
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
        self._batch_version = system.membership.version
        is_new_second = batch.timestamp_ms // 1000 > system.timestamp_ms // 1000
        system.sequence = certificate.sequence
        system.timestamp_ms = max(system.timestamp_ms, batch.timestamp_ms)
        if system.is_of_format_one:
            return
        if is_new_second:
            old_ms = system.timestamp_ms - 1000 * limits.idempotency_s
            idempotency.forget_old(self.sessions.clients.values(), old_ms, limits)
        if self._ticks:
            self._tick()

    def _tick(self) -> None:
        system, tick, previous = self.system, self.app.tick, None
        for _ in range(self._limits.ticks_per_batch):
            due_s = self._next_tick()
            if due_s is None or due_s > system.timestamp_ms / 1000 or due_s == previous:
                return
            previous, context = due_s, next(self._contexts("", None))
            system.index += 1
            self._invoker.call(lambda _, context: tick(context) and None, None, context)

    def _next_tick(self) -> float | None:
        if not self._ticks:
            return None
        try:
            due_s = self.app.next_tick()
            return None if due_s is None or math.isnan(due_s) else float(due_s)
        except Exception as error:
            self._invoker.failure(error)
            return None

    def _take_notices(self) -> Emitted | None:
        notices = self._invoker.notices
        if not notices.values:
            return None
        emitted = Emitted(notices.values, notices.audiences)
        notices.values, notices.audiences = [], {}
        if self.system.is_of_format_one:
            return None
        self.system.last_cursor += len(emitted.values)
        return emitted

    @property
    def _invoker(self) -> Invoker:
        return self._invokers[self._batch_version == 0]

    def _run(self, bundle: Bundle, room: int) -> tuple[Results, Positions]:
        system, mode, first_format = self.system, bundle.mode, self._batch_version == 0
        if mode is Mode.QUERY:
            return self.query(bundle.client, bundle.body, bundle.count, room), 0
        try:
            requests = decode_values(bundle.body, bundle.count, first_format=first_format)
        except ValueError:
            return all_failed(bundle.count, MALFORMED), 0
        if (bundle.endorsement or mode is Mode.APPROVE) and (flaw := self._judge(bundle)):
            return all_failed(bundle.count, flaw), 0
        if mode is Mode.APPROVE:
            return collect(map(self._approve, repeat(bundle.client), requests), room), 0
        name, member = self._caller(bundle.client)
        if mode is Mode.SNAPSHOT:
            outcome = _NOT_A_MEMBER if member is None else encode(system.sequence)
            return collect([outcome] * bundle.count, room), 0

        contexts = self._contexts(name, member)
        if not (bundle.idempotency_keys or self._validates or self._convert_request):
            call, execute = self._invokers[first_format].call, self.app.execute
            results = collect(map(call, repeat(execute), requests, contexts), room)
            system.index += results.count
            return results, results.count
        applied: list[int] = []
        results = collect(self._guarded(bundle, requests, contexts, applied), room)
        system.index += len(applied)
        return results, results.count if len(applied) == results.count else tuple(applied)

    def _guarded(
        self, bundle: Bundle, requests: list[Any], contexts: Iterator[Context], applied: list[int]
    ) -> Iterator[Outcome]:
        """The outcomes of requests of which some may not reach `execute`."""
        invoker, limits = self._invoker, self._limits
        record, first_format = self.sessions.clients[bundle.client], self._batch_version == 0
        for position, request in enumerate(requests):
            key = bundle.idempotency_keys.get(position)
            try:
                digest = b"" if key is None else hash_bytes(invoker.encode(request))
                request = self._screened(bundle, request)
            except Exception as error:
                request = invoker.failure(error)
            if key is not None and digest and (known := record.remembered.get(key)):
                if request is not _NOT_ENDORSED:
                    request = None if known.request_digest == digest else _KEY_REUSED
                yield request or known.outcome
            elif isinstance(request, Failure):
                yield request
            elif key is not None and not idempotency.has_room(record, limits):
                yield _TOO_MANY_KEYS
            else:
                applied.append(position)
                outcome = invoker.call(self.app.execute, request, next(contexts))
                if key is not None:
                    at_ms = 0 if first_format else self.system.timestamp_ms
                    idempotency.remember(record, key, Remembered(digest, outcome, at_ms))
                    if first_format:
                        idempotency.forget_old([record], 0, limits)
                yield outcome

    def _screened(self, bundle: Bundle, request: Any) -> Any:
        """The request as `execute` takes it, or the Failure that keeps it from running."""
        if self._convert_request is not None and self._batch_version:
            request = self._typed(self._convert_request, request)
        if isinstance(request, Failure) or bundle.endorsement is not None:
            return request
        return _NOT_ENDORSED if self.app.needs_validation(request) else request

    def _typed(self, convert: Convert, request: Any) -> Any:
        try:
            return convert(request)
        except Refused as misfit:
            return Failure(Cause.REFUSED, str(misfit)[:1024])
        except Exception as error:
            return self._invoker.failure(error)

    def _judge(self, bundle: Bundle) -> Failure | None:
        endorsement = bundle.endorsement
        if endorsement is None:
            return _NOT_ENDORSED
        if endorsement.epoch != self.epoch:
            return _STALE
        notary = Notary(self.system.membership.committee, self._signer)
        is_valid = (
            bundle.count == 1
            and endorsement.digest == endorsed_digest(bundle.client, bundle.mode, bundle.body)
            and notary.is_valid(endorsement, Kind.ENDORSEMENT)
        )
        return None if is_valid else _NOT_ENDORSED

    def _approve(self, client: bytes, value: Any) -> Outcome:
        membership = self.system.membership
        before = membership.clients, membership.committee
        try:
            consent = read_consent(value)
            approval = membership.approve(client, consent, self._limits.approvals_per_member)
        except Refused as refusal:
            return Failure(Cause.REFUSED, str(refusal))
        if not self.system.is_of_format_one:
            records = self.sessions.clients
            # A key that leaves keeps a record, which shows that it was once admitted.
            for key in (*before[0], *before[1].by_key):
                if self.name_of(key) is None:
                    records.setdefault(key, ClientRecord())
                    if key in before[0]:
                        membership.last_keys[before[0][key]] = key
            for key, name in membership.clients.items():
                if former := membership.last_keys.pop(name, None):
                    idempotency.pass_on(records[former], records.setdefault(key, ClientRecord()))
        return encode(approval)

    def _close_removed_clients(self) -> None:
        for client, record in self.sessions.clients.items():
            if self.name_of(client) is None:
                self.sessions.close(client)
                if client not in self.system.membership.last_keys.values():
                    record.remembered, record.remembered_bytes = {}, 0

    def _caller(self, client: bytes) -> tuple[str, int | None]:
        membership = self.system.membership
        if (name := membership.clients.get(client)) is not None:
            return name, None
        member = membership.committee.by_key.get(client)
        return (member.name, member.id) if member else ("", None)

    def _contexts(self, name: str, member: int | None) -> Iterator[Context]:
        """Those of the next requests. They are made without a call of Python's."""
        system = self.system
        return map(
            Context,
            repeat(name),
            repeat(member),
            repeat(system.sequence),
            count(system.index + 1),
            repeat(system.timestamp_ms / 1000),
            repeat(system.membership.committee),
            repeat(self._batch_version or 1),
            repeat(self._invoker.notices),
        )
