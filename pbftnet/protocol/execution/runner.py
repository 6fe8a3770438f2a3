"""Running the requests of one bundle: what may reach the application, and with what context."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from typing import Any, Never

from pbftnet.errors import Refused
from pbftnet.protocol.execution import idempotency
from pbftnet.protocol.execution.application import Application, Context, NoticeBuffer, overrides
from pbftnet.protocol.execution.changes import read_consent
from pbftnet.protocol.execution.invocation import MALFORMED, Invoker, Outcome, collect
from pbftnet.protocol.execution.request_types import Convert, converter
from pbftnet.protocol.execution.sessions import ClientRecord, Remembered, Sessions
from pbftnet.protocol.execution.state import SystemState
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Kind, Notary, Signer
from pbftnet.protocol.wire.encoding import encode, hash_bytes
from pbftnet.protocol.wire.messages import Cause, Failure, Results, all_failed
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


def _refuse_to_emit(_: object) -> Never:
    raise RuntimeError("a query cannot emit")


_NO_NOTICES = NoticeBuffer(_refuse_to_emit)


class Runner:
    def __init__(
        self,
        app: Application,
        sessions: Sessions,
        signer: Signer,
        limits: Limits,
        report: Callable[[Exception], None],
    ) -> None:
        self._app = app
        self._sessions = sessions
        self._signer = signer
        self._limits = limits
        self._invokers = Invoker(report, first_format=False), Invoker(report, first_format=True)
        self._validates = overrides(app, "needs_validation")
        self._convert_request, self._convert_query = converter(app.execute), converter(app.query)
        self.version = 1
        """That of the batch being executed, or 0 for one of format 1."""

    @property
    def invoker(self) -> Invoker:
        return self._invokers[self.version == 0]

    def query(
        self, system: SystemState, version: int, client: bytes, body: bytes, count: int, room: int
    ) -> Results:
        first_format = version == 0
        try:
            requests = decode_values(body, count, first_format=first_format)
        except ValueError:
            return all_failed(count, MALFORMED)
        context = Context(
            *_caller(system, client),
            system.sequence,
            system.index,
            system.timestamp_ms / 1000,
            system.membership.committee,
            version or 1,
            _NO_NOTICES,
        )
        invoker, query = self._invokers[first_format], self._app.query
        if self._convert_query is None or first_format:
            return collect(map(invoker.call, repeat(query), requests, repeat(context)), room)
        typed = map(self._typed, repeat(self._convert_query), requests)
        return collect(
            (t if isinstance(t, Failure) else invoker.call(query, t, context) for t in typed), room
        )

    def contexts(self, system: SystemState, name: str, member: int | None) -> Iterator[Context]:
        """Those of the next requests. They are made without a call of Python's."""
        return map(
            Context,
            repeat(name),
            repeat(member),
            repeat(system.sequence),
            count(system.index + 1),
            repeat(system.timestamp_ms / 1000),
            repeat(system.membership.committee),
            repeat(self.version or 1),
            repeat(self.invoker.notices),
        )

    def run(self, system: SystemState, bundle: Bundle, room: int) -> tuple[Results, Positions]:
        mode, first_format = bundle.mode, self.version == 0
        if mode is Mode.QUERY:
            return self.query(
                system, self.version, bundle.client, bundle.body, bundle.count, room
            ), 0
        try:
            requests = decode_values(bundle.body, bundle.count, first_format=first_format)
        except ValueError:
            return all_failed(bundle.count, MALFORMED), 0
        if (bundle.endorsement or mode is Mode.APPROVE) and (flaw := self._judge(system, bundle)):
            return all_failed(bundle.count, flaw), 0
        if mode is Mode.APPROVE:
            return collect(map(partial(self._approve, system, bundle.client), requests), room), 0
        name, member = _caller(system, bundle.client)
        if mode is Mode.SNAPSHOT:
            outcome = _NOT_A_MEMBER if member is None else encode(system.sequence)
            return collect([outcome] * bundle.count, room), 0

        contexts = self.contexts(system, name, member)
        if not (bundle.idempotency_keys or self._validates or self._convert_request):
            call, execute = self.invoker.call, self._app.execute
            results = collect(map(call, repeat(execute), requests, contexts), room)
            system.index += results.count
            return results, results.count
        applied: list[int] = []
        results = collect(self._guarded(system, bundle, requests, contexts, applied), room)
        system.index += len(applied)
        return results, results.count if len(applied) == results.count else tuple(applied)

    def _guarded(
        self,
        system: SystemState,
        bundle: Bundle,
        requests: list[Any],
        contexts: Iterator[Context],
        applied: list[int],
    ) -> Iterator[Outcome]:
        """The outcomes of requests of which some may not reach `execute`."""
        invoker, limits = self.invoker, self._limits
        record, first_format = self._sessions.clients[bundle.client], self.version == 0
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
                outcome = invoker.call(self._app.execute, request, next(contexts))
                if key is not None:
                    at_ms = 0 if first_format else system.timestamp_ms
                    idempotency.remember(record, key, Remembered(digest, outcome, at_ms))
                    if first_format:
                        idempotency.forget_old([record], 0, limits)
                yield outcome

    def _screened(self, bundle: Bundle, request: Any) -> Any:
        """The request as `execute` takes it, or the Failure that keeps it from running."""
        if self._convert_request is not None and self.version:
            request = self._typed(self._convert_request, request)
        if isinstance(request, Failure) or bundle.endorsement is not None:
            return request
        return _NOT_ENDORSED if self._app.needs_validation(request) else request

    def _typed(self, convert: Convert, request: Any) -> Any:
        try:
            return convert(request)
        except Refused as misfit:
            return Failure(Cause.REFUSED, str(misfit)[:1024])
        except Exception as error:
            return self._invokers[False].failure(error)

    def _judge(self, system: SystemState, bundle: Bundle) -> Failure | None:
        endorsement = bundle.endorsement
        if endorsement is None:
            return _NOT_ENDORSED
        if endorsement.epoch != system.membership.committee.epoch:
            return _STALE
        notary = Notary(system.membership.committee, self._signer)
        is_valid = (
            bundle.count == 1
            and endorsement.digest == endorsed_digest(bundle.client, bundle.mode, bundle.body)
            and notary.is_valid(endorsement, Kind.ENDORSEMENT)
        )
        return None if is_valid else _NOT_ENDORSED

    def _approve(self, system: SystemState, client: bytes, value: Any) -> Outcome:
        membership, records = system.membership, self._sessions.clients
        clients, members = membership.clients, membership.committee.by_key
        try:
            consent = read_consent(value)
            approval = membership.approve(client, consent, self._limits.approvals_per_member)
        except Refused as refusal:
            return Failure(Cause.REFUSED, str(refusal))
        if membership.clients is not clients and not system.is_of_format_one:
            # A key that leaves keeps a record, which shows that it was once admitted.
            for key in (*clients, *members):
                if membership.name_of(key) is None:
                    records.setdefault(key, ClientRecord())
            idempotency.follow_names(records, clients, membership)
        return encode(approval)


def _caller(system: SystemState, client: bytes) -> tuple[str, int | None]:
    membership = system.membership
    if (name := membership.clients.get(client)) is not None:
        return name, None
    member = membership.committee.by_key.get(client)
    return (member.name, member.id) if member else ("", None)
