"""A real client core on the simulated network, honest or not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from pbftnet.errors import ProtocolError
from pbftnet.protocol.client.core import ClientCore
from pbftnet.protocol.client.watch import WatchState
from pbftnet.protocol.execution.changes import Change, Consent
from pbftnet.protocol.execution.request_types import new_request_encoder
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Certificate, Kind, Signer
from pbftnet.protocol.wire.encoding import Wire, hash_bytes
from pbftnet.protocol.wire.values import decode_value, join_values
from pbftnet.simulation.monitors.calls import Call
from pbftnet.simulation.monitors.votes import least_quorum
from pbftnet.simulation.scene import Scene
from pbftnet.simulation.world import Violation

MISCHIEF = ("backups-only", "two-bodies", "forged", "gaps", "padded", "self-endorsed")

_UNKNOWN = m.Failure(m.Cause.SESSION_EXPIRED, "")
_DECLINED = m.Failure(m.Cause.NOT_ENDORSED, "")


@dataclass
class Watching:
    state: WatchState
    since: int | None
    received: list[tuple[int, Any]] = field(default_factory=list)


class SimulatedClient:
    def __init__(
        self,
        scene: Scene,
        name: str,
        label: str,
        signer: Signer,
        transmit: Callable[[SimulatedClient, int, Wire], None],
        on_epoch: Callable[[], None],
    ) -> None:
        self._scene = scene
        self._world = scene.world
        self._transmit = transmit
        self._on_epoch = on_epoch
        self.name = name
        self.watches: list[Watching] = []
        self._answered_by: dict[int, set[int]] = {}
        self._queries: dict[int, m.Query] = {}
        self._keys: dict[int, bytes] = {}
        self._signer = signer
        self._encode = new_request_encoder()
        self.label = label
        session = label.encode() if len(label.encode()) <= 16 else hash_bytes(label.encode())[:16]
        self.caller = (signer.public_key, session.ljust(16, b"\0"))
        self.core = ClientCore(scene.committee, signer, self.caller[1], scene.limits)
        self.mischief: str | None = None
        self._made = self._numbered = 0
        self._is_flush_due = self._is_ticking = False

    def submit(self, request: Any, *, endorse: bool = False, key: str | None = None) -> Call:
        call = self._call(request, "endorsed" if endorse else "write", key)
        if endorse:
            self.core.seek_endorsement(call, self._bytes(call), Mode.EXECUTE)
        else:
            self._number(call, None)
        return call

    def query(self, request: Any = None) -> Call:
        call = self._call(request, "read")
        self.core.query(call, self._encode(request))
        return call

    def watch(self, since: int | None = 0) -> Watching:
        self.watches.append(Watching(self.core.watch(since), since))
        self._wake()
        return self.watches[-1]

    def approve(self, change: Change, epoch: int) -> Call:
        consent = msgspec.to_builtins(Consent(epoch, change, b""), builtin_types=[bytes])
        call = self._call(consent, "approval")
        self.core.seek_endorsement(call, self._bytes(call), Mode.APPROVE)
        return call

    def on_link(self, member: int, connected: bool) -> None:
        self.core.on_link(member, connected)
        self._drain()

    def receive(self, member: int, message: m.ToClient) -> None:
        committee = self.core.committee
        try:
            self.core.receive(member, message, self._world.now)
        except ProtocolError as error:
            if member not in self._scene.faulty:
                raise Violation(f"a client blamed honest replica {member}: {error}") from None
        if committee is not self.core.committee:
            self._on_epoch()
        if isinstance(message, m.Answer):
            members = self._answered_by.setdefault(message.id, set())
            query, claim = self._queries.get(message.id), (message.epoch, message.results)
            members.add(member)
            for id, voucher in message.vouchers:
                if (
                    query
                    and id in self._keys
                    and voucher == m.answer_voucher(self._keys[id], query, *claim)
                ):
                    members.add(id)
            if self.core.finished and len(members) < least_quorum(committee):
                raise Violation(f"{self.label} believed an answer that no quorum gave")
        self._flush()

    def _call(self, request: Any, kind: str, key: str | None = None) -> Call:
        self._made += 1
        monitor = self._scene.calls
        call = Call(
            key or f"{self.label}/{self._made}", self.label, request, kind, monitor.shown, key
        )
        monitor.on_call(call)
        self._world.note(f"{self.label} calls {kind} {call.tag}: {request!r:.40}")
        self._wake()
        return call

    def _wake(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._world.after(0, self._flush)
        if not self._is_ticking:
            self._is_ticking = True
            self._world.after(self._scene.limits.tick_s, self._tick)

    def _bytes(self, call: Call) -> bytes:
        return self._encode(call.request if call.kind == "approval" else [call.tag, call.request])

    def _number(self, call: Call, endorsement: Certificate | None) -> None:
        self._numbered += 1
        call.number = 0 if self.mischief else self._numbered
        mode = Mode.APPROVE if call.kind == "approval" else Mode.EXECUTE
        self.core.submit(call, self._bytes(call), call.key, mode, endorsement)

    def _tick(self) -> None:
        self.core.tick(self._world.now)
        self._drain()
        self._is_ticking = not self.core.is_idle
        if self._is_ticking:
            self._world.after(self._scene.limits.tick_s, self._tick)

    def _flush(self) -> None:
        self._is_flush_due = False
        self._drain()
        self.core.flush(self._world.now)
        self._drain()

    def _drain(self) -> None:
        core = self.core
        while core.endorsed:
            calls, endorsement = core.endorsed.pop(0)
            for call in calls:
                if endorsement is None:
                    self._finish(call, None, _DECLINED)
                else:
                    self._number(call, endorsement)
        while core.finished:
            calls, results = core.finished.pop(0)
            values = decode_value(results.body) if results else [None] * len(calls)
            for position, (call, value) in enumerate(zip(calls, values, strict=True)):
                self._finish(call, value, results.failures.get(position) if results else _UNKNOWN)
        core.stirred.clear()
        for watching in self.watches:
            if watching.since is None:
                watching.since = watching.state.position
            if taken := watching.state.take():
                watching.received += [(cursor, decode_value(value)) for cursor, value in taken]
                self._scene.calls.on_notices(self.name, watching.since or 0, watching.received)
        messages, core.messages = core.messages, []
        for to, message in messages:
            if isinstance(message, m.Query):
                self._queries[message.id] = message
            elif isinstance(message, m.Open) and to is not None:
                self._keys[to] = message.tag_key
            everyone = to is None or (self.mischief and isinstance(message, Bundle))
            for member in core.committee.by_id if everyone or to is None else (to,):
                if altered := self._alter(member, message):
                    self._transmit(self, member, altered)

    def _finish(self, call: Call, value: Any, failure: m.Failure | None) -> None:
        if failure is not None and failure.cause is m.Cause.STALE_ENDORSEMENT:
            mode = Mode.APPROVE if call.kind == "approval" else Mode.EXECUTE
            self.core.seek_endorsement(call, self._bytes(call), mode)
        elif self.mischief:
            call.done = True
        else:
            self._world.note(f"{self.label} gets {call.tag}: {(failure or value)!r:.60}")
            self._scene.calls.on_result(call, value, failure)

    def _alter(self, member: int, message: Wire) -> Wire | None:
        if self.mischief is None or not isinstance(message, Bundle):
            return message
        if self.mischief == "backups-only":
            return None if member == self.core.primary else message
        if self.mischief == "forged":
            return replace(message, signature=bytes(64)) if member % 2 else message
        if self.mischief == "padded":
            return replace(message, tags=bytes(1024))
        if self.mischief == "self-endorsed":
            return self._self_endorsed(message)
        if self.mischief == "gaps":
            message = replace(message, first=message.first + member % 3 * 1000)
        if member % 2 or self.mischief == "gaps":
            body = [self._bytes(self._invented()) for _ in range(message.count)]
            message = replace(message, body=join_values(body))
        return message.signed(self.core.committee.id, self._signer)

    def _self_endorsed(self, bundle: Bundle) -> Bundle:
        if bundle.count > 1:
            return bundle
        committee = self.core.committee
        body = join_values([self._bytes(self._invented({"valid": False}))])
        digest = endorsed_digest(bundle.client, bundle.mode, body)
        signatures = tuple((each.id, bytes(64)) for each in committee.members[: committee.quorum])
        forged = Certificate(Kind.ENDORSEMENT, committee.epoch, 0, 0, digest, signatures)
        return replace(bundle, body=body, endorsement=forged).signed(committee.id, self._signer)

    def _invented(self, request: Any = "other") -> Call:
        self._made += 1
        call = Call(f"{self.label}/{self._made}", self.label, request, "write", 0, done=True)
        self._scene.calls.on_call(call)
        return call
