"""Running decided batches against the replicated state."""

from collections.abc import Callable
from typing import Any

from blake3 import blake3
from msgspec import Struct

from pbftnet.errors import Refused
from pbftnet.protocol.execution.application import Application, Context
from pbftnet.protocol.execution.invocation import MALFORMED, Invoker, Outcome, collect
from pbftnet.protocol.execution.membership import Membership, read_consent
from pbftnet.protocol.execution.sessions import Remembered, Sessions, Standing
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Batch, Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Certificate, Kind, Notary, Signer
from pbftnet.protocol.wire.encoding import encode, hash_bytes
from pbftnet.protocol.wire.messages import Cause, Failure, Reply, Results, all_failed
from pbftnet.protocol.wire.records import Decided, Origin
from pbftnet.protocol.wire.values import decode_values

_NOT_ENDORSED = Failure(
    Cause.NOT_ENDORSED, "this request needs a quorum's endorsement; submit it with endorse=True"
)
_STALE = Failure(Cause.STALE_ENDORSEMENT, "the members changed after this request was endorsed")
_KEY_REUSED = Failure(Cause.REFUSED, "that idempotency key was used for another request")
_EXPIRED = Failure(Cause.SESSION_EXPIRED, "")


class SystemState(Struct, array_like=True):
    """The replicated state other than the application's and the sessions."""

    membership: Membership
    sequence: int = 0
    timestamp_ms: int = 0
    index: int = 0
    history: bytes = bytes(32)


class Executor:
    def __init__(
        self, app: Application, origin: Origin, signer: Signer, limits: Limits, outbox: Outbox
    ) -> None:
        self.app = app
        self._signer = signer
        self._limits = limits
        self._outbox = outbox
        self._invoker = Invoker(outbox.exceptions)
        self._validates = type(app).needs_validation is not Application.needs_validation
        clients = {key: name for name, key in sorted(origin.clients.items())}
        self.system = SystemState(Membership(origin.committee, clients))
        self.sessions = Sessions(limits)

    @property
    def epoch(self) -> int:
        return self.system.membership.committee.epoch

    @property
    def has_state(self) -> bool:
        """False for a newcomer, until it has been sent a snapshot."""
        return self.system.sequence >= self.system.membership.committee.start

    def name_of(self, client: bytes) -> str | None:
        return self.system.membership.name_of(client)

    def execute(self, certificate: Certificate, batch: Batch) -> tuple[Decided, list[Bundle]]:
        """Returns the record, and those bundles that were not out of turn."""
        system = self.system
        system.sequence = certificate.sequence
        system.timestamp_ms = max(system.timestamp_ms, batch.timestamp_ms)
        history = blake3(system.history + batch.digest)
        ran: list[tuple[str, int | tuple[int, ...]]] = []
        taken = []
        replies = len(batch.bundles) < self._limits.crowded_bundles or self._must_reply(certificate)
        for bundle in batch.bundles:
            name, standing = self.name_of(bundle.client), self.sessions.standing(bundle)
            positions: int | tuple[int, ...] = 0
            if name is not None and standing is Standing.EXPIRED:
                refusal = Reply(bundle.first, all_failed(1, _EXPIRED), full=False)
                self._outbox.send(bundle.caller, refusal)
                taken.append(bundle)
            elif name is not None and standing is Standing.DUE:
                taken.append(bundle)
                room = self.sessions.begin(bundle, system.sequence)
                if room > 0:
                    results, positions = self._run(bundle, name, room)
                    reply = self.sessions.finish(bundle, Reply(bundle.first, results, full=False))
                    history.update(encode(results.failures)).update(results.body)
                    if replies:
                        self._outbox.send(bundle.caller, reply)
                    if bundle.mode is Mode.APPROVE:
                        self._close_removed_clients()
            ran.append((name or "", positions))
        system.history = history.digest()
        return Decided(certificate, system.timestamp_ms, system.index, tuple(ran)), taken

    def query(self, client: bytes, body: bytes, count: int, room: int) -> Results:
        try:
            requests = decode_values(body, count)
        except ValueError:
            return all_failed(count, MALFORMED)
        context = self._contexts(client, self.name_of(client) or "")(self.system.index)
        call, query = self._invoker.call, self.app.query
        return collect(lambda _, request: call(query, request, context), requests, room)

    def _must_reply(self, certificate: Certificate) -> bool:
        """Any 2f+1 include enough honest members. These are the furthest from the busy primary."""
        committee = self.system.membership.committee
        before_primary = range(certificate.view - 2 * committee.f - 1, certificate.view)
        return any(
            committee.primary(v).public_key == self._signer.public_key for v in before_primary
        )

    def _run(self, bundle: Bundle, name: str, room: int) -> tuple[Results, int | tuple[int, ...]]:
        if bundle.mode is Mode.QUERY:
            return self.query(bundle.client, bundle.body, bundle.count, room), 0
        try:
            requests = decode_values(bundle.body, bundle.count)
        except ValueError:
            return all_failed(bundle.count, MALFORMED), 0
        if refusal := self._judge_endorsement(bundle):
            return all_failed(bundle.count, refusal), 0
        if bundle.mode is Mode.APPROVE:
            return collect(lambda _, value: self._approve(bundle.client, value), requests, room), 0

        system, context = self.system, self._contexts(bundle.client, name)
        call, execute = self._invoker.call, self.app.execute
        before = system.index

        def apply(_: int, request: Any) -> Outcome:
            system.index += 1
            return call(execute, request, context(system.index))

        if not (bundle.idempotency_keys or self._validates):
            results = collect(apply, requests, room)
            return results, results.count

        applied = []

        def guarded(position: int, request: Any) -> Outcome:
            index = system.index
            outcome = self._guard(bundle, position, request, apply)
            if system.index > index:
                applied.append(position)
            return outcome

        results = collect(guarded, requests, room)
        return results, results.count if system.index - before == results.count else tuple(applied)

    def _guard(
        self, bundle: Bundle, position: int, request: Any, apply: Callable[[int, Any], Outcome]
    ) -> Outcome:
        try:
            if bundle.endorsement is None and self.app.needs_validation(request):
                return _NOT_ENDORSED
            key = bundle.idempotency_keys.get(position)
            digest = b"" if key is None else hash_bytes(self._invoker.encode(request))
        except Exception as error:
            return self._invoker.failure(error)
        if key is None:
            return apply(position, request)
        if remembered := self.sessions.recall(bundle.client, key):
            return remembered.outcome if remembered.request_digest == digest else _KEY_REUSED
        outcome = apply(position, request)
        self.sessions.remember(bundle.client, key, Remembered(digest, outcome))
        return outcome

    def _judge_endorsement(self, bundle: Bundle) -> Failure | None:
        endorsement = bundle.endorsement
        if endorsement is None:
            return _NOT_ENDORSED if bundle.mode is Mode.APPROVE else None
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
        try:
            approval = self.system.membership.approve(
                client, read_consent(value), self._limits.approvals_per_member
            )
        except Refused as refusal:
            return Failure(Cause.REFUSED, str(refusal))
        return encode(approval)

    def _close_removed_clients(self) -> None:
        for client in self.sessions.clients:
            if self.name_of(client) is None:
                self.sessions.close(client)

    def _contexts(self, client: bytes, name: str) -> Callable[[int], Context]:
        system = self.system
        committee = system.membership.committee
        member = committee.by_key.get(client)
        id = member.id if member else None
        sequence, timestamp = system.sequence, system.timestamp_ms / 1000
        return lambda index: Context(name, id, sequence, index, timestamp, committee)
