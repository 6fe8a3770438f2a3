"""A client without I/O: bundles calls, resends them, and believes only enough matching replies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from pbftnet.errors import ProtocolError
from pbftnet.protocol.client.call_queue import CallQueue, Calls, flaw_in
from pbftnet.protocol.client.endorsements import EndorsementCollector
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Signer
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Wire, digest_of
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import all_failed
from pbftnet.protocol.wire.values import join_values

_NUDGE_AFTER_TIMEOUTS = 0.06
_LONGEST_RETRY_TIMEOUTS = 2


@dataclass(slots=True)
class _Sent:
    calls: Calls
    bundle: Bundle
    sent_at: float
    replies: dict[int, m.Reply] = field(default_factory=dict)


@dataclass(slots=True)
class _Asked:
    calls: Calls
    give_up_at: float
    answers: dict[int, m.Results] = field(default_factory=dict)


class ClientCore:
    def __init__(
        self, committee: Committee, signer: Signer, session: bytes, limits: Limits
    ) -> None:
        self.epochs = Epochs(committee, signer)
        self._signer = signer
        self._session = session
        self._limits = limits
        self._keys = self._derive_keys()
        self.messages: list[tuple[int | None, Wire]] = []
        """What to send, and to which member; None is all of them."""
        self.finished: list[tuple[list[Any], m.Results | None]] = []
        """Tokens with their results; None where the session expired and the outcome is unknown."""
        self._endorsements = EndorsementCollector(self.epochs, limits)
        self.endorsed = self._endorsements.finished
        self.connected: set[int] = set()
        self.queued = CallQueue(limits)
        self.queries = CallQueue(limits)
        self.submit = self.queued.add
        self._positions: dict[int, m.Position] = {}
        self.primary = committee.primary(0).id
        self._first_sent_after: int | None = None
        self._next_number = 0
        self._sent: dict[int, _Sent] = {}
        self._sent_bytes = 0
        self._asked: dict[int, _Asked] = {}
        self._next_query = 0
        self._latency_s = 0.0
        self._progress_at = self._nudged_at = self._opened_at = 0.0
        self._retries = 0

    @property
    def committee(self) -> Committee:
        return self.epochs.current

    @property
    def is_idle(self) -> bool:
        return not (
            self._sent or self.queued or self._asked or self.queries or self._endorsements.open
        )

    @property
    def replies_differ(self) -> bool:
        return any(len(sent.replies) >= self.committee.quorum for sent in self._sent.values())

    # Calls

    def query(self, token: Any, request: bytes) -> None:
        self.queries.add(token, request, None, Mode.QUERY)

    def seek_endorsement(self, token: Any, request: bytes, mode: Mode) -> None:
        """Collect a quorum's endorsements of `request`."""
        if flaw := flaw_in([request]):
            self.finished.append(([token], all_failed(1, flaw)))
            return
        body = join_values([request])
        digest = endorsed_digest(self._signer.public_key, mode, body)
        self._endorsements.add(token, digest, m.Endorse(mode, body))

    def abandon(self, is_abandoned: Callable[[Any], bool]) -> None:
        """Forget the calls that nobody waits for, unless they were sent and so hold a number."""
        self.queued.abandon(is_abandoned)
        self._endorsements.abandon(is_abandoned)

    # Sending

    def flush(self, now: float) -> None:
        """Send what has been asked for since the last flush, as far as the window allows."""
        limits = self._limits
        while self.queries:
            if screened := self._screened(self.queries.popleft()):
                self._ask(screened, now)
        if self._endorsements.open:
            self.messages += self._endorsements.take_due(now)
        while (
            self.queued
            and self._first_sent_after is not None
            and len(self._sent) < limits.session_bundles
            and self._sent_bytes < limits.session_bytes
        ):
            if not self._sent:
                self._progress_at = now
            if screened := self._screened(self.queued.popleft()):
                sent = self._sign(screened, self._next_number, self._first_sent_after, now)
                self._next_number += len(screened.tokens)
                self.messages.append((self._destination, sent.bundle))

    def tick(self, now: float) -> None:
        if now >= max(self._progress_at, self._opened_at) + self._limits.timeout_s:
            # A notice or the proof of an epoch may have been dropped on the way here.
            self._opened_at = now
            if self._first_sent_after is None or self._endorsements.open or self._retries:
                self.messages += [(id, self._opening(id)) for id in sorted(self.connected)]
        for id, asked in list(self._asked.items()):
            if now >= asked.give_up_at:
                self.queued.append(self._asked.pop(id).calls)
        limits = self._limits
        nudge_after_s = _NUDGE_AFTER_TIMEOUTS * limits.timeout_s
        if self._sent and now - self._progress_at >= nudge_after_s:
            oldest = self._sent[min(self._sent)]
            waited = now - self._progress_at - limits.transfer_s(oldest.bundle.size)
            patience = max(limits.status_interval_s, 3 * self._latency_s) * (1 << self._retries)
            if waited >= min(patience, _LONGEST_RETRY_TIMEOUTS * limits.timeout_s):
                self._progress_at, self._retries = now, min(self._retries + 1, 4)
                self._resend(None)
            elif waited >= nudge_after_s and self._nudged_at < self._progress_at:
                # Backups cannot notice a slow primary unless they know that work is waiting.
                self._nudged_at = now
                self.messages.append((None, oldest.bundle))
        self.flush(now)

    @property
    def _destination(self) -> int | None:
        return self.primary if self.primary in self.connected else None

    def _screened(self, calls: Calls) -> Calls | None:
        """Fail each request for which replicas would refuse the whole bundle."""
        if flaw_in(calls.requests) is None:
            return calls
        sound = []
        for position, request in enumerate(calls.requests):
            if flaw := flaw_in([request]):
                self.finished.append(([calls.tokens[position]], all_failed(1, flaw)))
            else:
                sound.append(position)
        return calls.only(sound) if sound else None

    def _opening(self, member: int) -> m.Open:
        return m.Open(self.committee.id, self.committee.epoch, self._session, self._keys[member])

    def _derive_keys(self) -> dict[int, bytes]:
        secret = self._signer.sign(b"pbftnet/tag-keys/1" + self._session)
        return {id: digest_of(secret, id) for id in self.committee.by_id}

    def _signed(self, bundle: Bundle) -> Bundle:
        return bundle.signed(self.committee.id, self._signer, self._keys)

    def _ask(self, calls: Calls, now: float) -> None:
        if len(self.connected) < self.committee.quorum:
            self.queued.append(calls)
            return
        self._next_query += 1
        patience = max(self._limits.status_interval_s, 3 * self._latency_s)
        give_up_at = now + patience + self._limits.transfer_s(calls.size)
        self._asked[self._next_query] = _Asked(calls, give_up_at)
        body = join_values(calls.requests)
        self.messages.append((None, m.Query(self._next_query, len(calls.tokens), body)))

    def _sign(self, calls: Calls, first: int, first_sent_after: int, now: float) -> _Sent:
        bundle = Bundle(
            self._signer.public_key,
            self._session,
            first,
            len(calls.tokens),
            min([first, *self._sent]),
            first_sent_after,
            calls.mode,
            calls.keys,
            calls.endorsement,
            join_values(calls.requests),
        )
        sent = self._sent[first] = _Sent(calls, self._signed(bundle), now)
        self._sent_bytes += calls.size
        return sent

    def _resend(self, to: int | None) -> None:
        acknowledged = min(self._sent, default=0)
        for _, sent in sorted(self._sent.items()):
            if sent.bundle.acknowledged < acknowledged:
                bundle = structs.replace(sent.bundle, acknowledged=acknowledged)
                sent.bundle = self._signed(bundle)
            self.messages.append((to, sent.bundle))

    # Receiving

    def on_link(self, member: int, connected: bool) -> None:
        if connected and member in self.committee.by_id:
            self.connected.add(member)
            self.messages.append((member, self._opening(member)))
            self._resend(member)
            self._endorsements.hurry()
        elif member in self.connected:
            self.connected.remove(member)
            if member == self.primary:
                self._resend(None)

    def receive(self, member: int, message: m.ToClient, now: float) -> None:
        if member not in self.committee.by_id:
            return
        if isinstance(message, m.Reply):
            self._on_reply(member, message, now)
        elif isinstance(message, m.Answer):
            self._on_answer(member, message)
        elif isinstance(message, m.Position):
            self._positions[member] = message
            self._read_positions()
        elif isinstance(message, m.StableCheckpoint):
            if message.certificate.epoch == self.committee.epoch:
                if not self.epochs.trusts(message):
                    raise ProtocolError("a change of members is not backed by its certificate")
                if self.epochs.follow(message):
                    self._on_epoch()
        elif isinstance(message, m.Endorsement | m.Declined):
            self._endorsements.on_verdict(member, message)

    def _on_reply(self, member: int, reply: m.Reply, now: float) -> None:
        sent = self._sent.get(reply.first)
        if sent is None:
            return
        sent.replies[member] = reply
        if list(sent.replies.values()).count(reply) <= self.committee.f:
            return
        self._progress_at, self._retries = now, 0
        results, calls = reply.results, sent.calls
        failure = results.failures.get(0)
        if failure is not None and failure.cause is m.Cause.SESSION_EXPIRED:
            self.finished += [(each.calls.tokens, None) for each in self._sent.values()]
            self._sent, self._sent_bytes = {}, 0
            return
        del self._sent[reply.first]
        self._sent_bytes -= calls.size
        self._latency_s += (min(now - sent.sent_at, self._limits.timeout_s) - self._latency_s) / 8
        self.finished.append((calls.tokens[: results.count], results))
        if results.count < len(calls.tokens):
            rest = calls.without_first(results.count)
            self._sign(rest, reply.first + results.count, sent.bundle.first_sent_after, now)
        if reply.full:
            self._resend(self._destination)

    def _on_answer(self, member: int, answer: m.Answer) -> None:
        asked, committee = self._asked.get(answer.id), self.committee
        if asked is None or answer.epoch != committee.epoch:
            return
        asked.answers[member] = answer.results
        answers = list(asked.answers.values())
        most = max(map(answers.count, answers))
        if answers.count(answer.results) >= committee.quorum:
            count = answer.results.count
            self.finished.append((asked.calls.tokens[:count], answer.results))
            if count < len(asked.calls.tokens):
                self.queries.append(asked.calls.without_first(count))
        elif most + len(self.connected - asked.answers.keys()) < committee.quorum:
            self.queued.append(asked.calls)
        else:
            return
        del self._asked[answer.id]

    def _read_positions(self) -> None:
        """Believe the (f+1)th highest of each figure, which some honest member has reached."""
        committee, positions = self.committee, self._positions.values()
        heights = sorted((position.executed for position in positions), reverse=True)
        if len(heights) > committee.f:
            self._first_sent_after = max(self._first_sent_after or 0, heights[committee.f])
        views = sorted((n.view for n in positions if n.epoch == committee.epoch), reverse=True)
        primary = committee.primary(views[committee.f] if len(views) > committee.f else 0).id
        if primary != self.primary:
            self.primary = primary
            self._resend(self._destination)

    def _on_epoch(self) -> None:
        members = self.committee.by_id
        self.connected &= members.keys()
        self._keys = self._derive_keys()
        self._positions = {
            id: position for id, position in self._positions.items() if id in members
        }
        for sent in self._sent.values():
            sent.replies = {id: reply for id, reply in sent.replies.items() if id in members}
        self.queries += [asked.calls for asked in self._asked.values()]
        self._asked.clear()
        self._endorsements.start_again()
        self._read_positions()
