"""A client without I/O: bundles calls, resends them, and believes only enough matching replies."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from pbftnet.errors import ProtocolError
from pbftnet.protocol import messages as m
from pbftnet.protocol.bundles import Bundle, Mode, endorsed_digest
from pbftnet.protocol.calls import all_failed
from pbftnet.protocol.certificates import Certificate, Signer, Tally
from pbftnet.protocol.committee import Committee
from pbftnet.protocol.encoding import Wire, digest_of
from pbftnet.protocol.epochs import Epochs
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.values import decode_values, join_values

_NUDGE_AFTER_TIMEOUTS = 0.06
_LONGEST_RETRY_TIMEOUTS = 2


@dataclass(slots=True)
class Calls:
    """Calls of one kind that travel together. A token is whatever the caller knows a call by."""

    mode: Mode = Mode.EXECUTE
    endorsement: Certificate | None = None
    tokens: list[Any] = field(default_factory=list)
    requests: list[bytes] = field(default_factory=list)
    keys: dict[int, str] = field(default_factory=dict)
    size: int = 0

    def only(self, positions: Sequence[int]) -> "Calls":
        keys = {new: self.keys[old] for new, old in enumerate(positions) if old in self.keys}
        tokens, requests = (
            [self.tokens[i] for i in positions],
            [self.requests[i] for i in positions],
        )
        return Calls(self.mode, self.endorsement, tokens, requests, keys, sum(map(len, requests)))

    def without_first(self, count: int) -> "Calls":
        return self.only(range(count, len(self.tokens)))


def _flaw(requests: list[bytes]) -> m.Failure | None:
    try:
        decode_values(join_values(requests), len(requests))
    except ValueError as error:
        return m.Failure(
            m.Cause.REFUSED, f"the request was not sent: {str(error) or 'it is too deep'}"
        )
    return None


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


@dataclass(slots=True)
class _Canvass:
    request: m.Endorse
    tokens: list[Any]
    resend_at: float = 0.0
    endorsements: Tally[m.Endorsement] = field(default_factory=Tally)
    declined: set[int] = field(default_factory=set)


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
        self.endorsed: list[tuple[list[Any], Certificate | None]] = []
        self.connected: set[int] = set()
        self.queued: deque[Calls] = deque()
        self.queries: list[Calls] = []
        self._notices: dict[int, m.Notice] = {}
        self.primary = committee.primary(0).id
        self._born: int | None = None
        self._next_number = 0
        self._sent: dict[int, _Sent] = {}
        self._sent_bytes = 0
        self._asked: dict[int, _Asked] = {}
        self._next_query = 0
        self._canvasses: dict[bytes, _Canvass] = {}
        self._latency_s = 0.0
        self._progress_at = self._nudged_at = self._opened_at = 0.0
        self._retries = 0

    @property
    def committee(self) -> Committee:
        return self.epochs.current

    @property
    def is_idle(self) -> bool:
        return not (self._sent or self.queued or self._asked or self.queries or self._canvasses)

    @property
    def replies_differ(self) -> bool:
        return any(len(sent.replies) >= self.committee.quorum for sent in self._sent.values())

    # Calls

    def submit(
        self,
        token: Any,
        request: bytes,
        key: str | None = None,
        mode: Mode = Mode.EXECUTE,
        endorsement: Certificate | None = None,
    ) -> None:
        calls = self._with_room(self.queued, len(request), mode, endorsement)
        if key is not None:
            calls.keys[len(calls.tokens)] = key
        calls.tokens.append(token)
        calls.requests.append(request)

    def query(self, token: Any, request: bytes) -> None:
        calls = self._with_room(self.queries, len(request), Mode.QUERY, None)
        calls.tokens.append(token)
        calls.requests.append(request)

    def canvass(self, token: Any, request: bytes, mode: Mode) -> None:
        """Collect a quorum's endorsements of `request`."""
        if flaw := _flaw([request]):
            self.finished.append(([token], all_failed(1, flaw)))
            return
        body = join_values([request])
        digest = endorsed_digest(self._signer.public_key, mode, body)
        self._canvasses.setdefault(digest, _Canvass(m.Endorse(mode, body), [])).tokens.append(token)

    def abandon(self, is_abandoned: Callable[[Any], bool]) -> None:
        """Forget the calls that nobody waits for, unless they were sent and so hold a number."""
        queued, self.queued = self.queued, deque()
        for calls in queued:
            for position, (token, request) in enumerate(
                zip(calls.tokens, calls.requests, strict=True)
            ):
                if not is_abandoned(token):
                    key = calls.keys.get(position)
                    self.submit(token, request, key, calls.mode, calls.endorsement)
        for digest, canvass in list(self._canvasses.items()):
            if all(map(is_abandoned, canvass.tokens)):
                del self._canvasses[digest]

    def _with_room(
        self, queue: deque[Calls] | list[Calls], size: int, mode: Mode, proof: Certificate | None
    ) -> Calls:
        calls = queue[-1] if queue else None
        if (
            calls is None
            or calls.size + size > self._limits.bundle_bytes
            or len(calls.tokens) >= self._limits.bundle_requests
            or calls.mode is not mode
            or calls.endorsement is not None
            or proof is not None
        ):
            calls = Calls(mode, proof)
            queue.append(calls)
        calls.size += size
        return calls

    # Sending

    def flush(self, now: float) -> None:
        """Send what has been asked for since the last flush, as far as the window allows."""
        limits = self._limits
        for calls in self.queries:
            if screened := self._screened(calls):
                self._ask(screened, now)
        self.queries.clear()
        for canvass in self._canvasses.values():
            if now >= canvass.resend_at:
                size = len(canvass.request.body)
                canvass.resend_at = now + limits.timeout_s + 4 * limits.transfer_s(size)
                for id in self.committee.by_id:
                    if id not in canvass.endorsements.votes and id not in canvass.declined:
                        self.messages.append((id, canvass.request))
        while (
            self.queued
            and self._born is not None
            and len(self._sent) < limits.session_bundles
            and self._sent_bytes < limits.session_bytes
        ):
            if not self._sent:
                self._progress_at = now
            if screened := self._screened(self.queued.popleft()):
                sent = self._sign(screened, self._next_number, self._born, now)
                self._next_number += len(screened.tokens)
                self.messages.append((self._destination, sent.bundle))

    def tick(self, now: float) -> None:
        if now >= max(self._progress_at, self._opened_at) + self._limits.timeout_s:
            # A notice or the proof of an epoch may have been dropped on the way here.
            self._opened_at = now
            if self._born is None or self._canvasses or self._retries:
                self.messages += [(id, self._opening(id)) for id in sorted(self.connected)]
        for id, asked in list(self._asked.items()):
            if now >= asked.give_up_at:
                self.queued.append(self._asked.pop(id).calls)
        if self._sent:
            limits, oldest = self._limits, self._sent[min(self._sent)]
            waited = now - self._progress_at - limits.transfer_s(oldest.bundle.size)
            patience = max(limits.status_interval_s, 3 * self._latency_s) * (1 << self._retries)
            if waited >= min(patience, _LONGEST_RETRY_TIMEOUTS * limits.timeout_s):
                self._progress_at, self._retries = now, min(self._retries + 1, 4)
                self._resend(None)
            elif waited >= _NUDGE_AFTER_TIMEOUTS * limits.timeout_s and (
                self._nudged_at < self._progress_at
            ):
                # Backups cannot notice a slow primary unless they know that work is waiting.
                self._nudged_at = now
                self.messages.append((None, oldest.bundle))
        self.flush(now)

    @property
    def _destination(self) -> int | None:
        return self.primary if self.primary in self.connected else None

    def _screened(self, calls: Calls) -> Calls | None:
        """Fail each request for which replicas would refuse the whole bundle."""
        if _flaw(calls.requests) is None:
            return calls
        sound = []
        for position, request in enumerate(calls.requests):
            if flaw := _flaw([request]):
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

    def _sign(self, calls: Calls, first: int, born: int, now: float) -> _Sent:
        bundle = Bundle(
            self._signer.public_key,
            self._session,
            first,
            len(calls.tokens),
            min([first, *self._sent]),
            born,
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
            for canvass in self._canvasses.values():
                canvass.resend_at = 0.0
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
        elif isinstance(message, m.Notice):
            self._notices[member] = message
            self._read_notices()
        elif isinstance(message, m.Stable):
            if message.certificate.epoch == self.committee.epoch:
                if not self.epochs.trusts(message):
                    raise ProtocolError("a change of members is not backed by its certificate")
                if self.epochs.follow(message):
                    self._on_epoch()
        elif isinstance(message, m.Endorsement | m.Declined):
            self._on_verdict(member, message)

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
            self._sign(rest, reply.first + results.count, sent.bundle.born, now)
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

    def _on_verdict(self, member: int, verdict: m.Endorsement | m.Declined) -> None:
        canvass, committee = self._canvasses.get(verdict.digest), self.committee
        if canvass is None or verdict.epoch != committee.epoch:
            return
        certificate = None
        if isinstance(verdict, m.Declined):
            canvass.declined.add(member)
            if len(committee.members) - len(canvass.declined) >= committee.quorum:
                return
        else:
            if (verdict.signer, verdict.view, verdict.sequence) != (member, 0, 0):
                raise ProtocolError("an endorsement is not in its sender's name")
            canvass.endorsements.add(verdict)
            certificate = canvass.endorsements.certify(self.epochs.notary, verdict)
            if certificate is None:
                return
        self.endorsed.append((self._canvasses.pop(verdict.digest).tokens, certificate))

    def _read_notices(self) -> None:
        """Believe the (f+1)th highest of each figure, which some honest member has reached."""
        committee, notices = self.committee, self._notices.values()
        heights = sorted((notice.executed for notice in notices), reverse=True)
        if len(heights) > committee.f:
            self._born = max(self._born or 0, heights[committee.f])
        views = sorted((n.view for n in notices if n.epoch == committee.epoch), reverse=True)
        primary = committee.primary(views[committee.f] if len(views) > committee.f else 0).id
        if primary != self.primary:
            self.primary = primary
            self._resend(self._destination)

    def _on_epoch(self) -> None:
        members = self.committee.by_id
        self.connected &= members.keys()
        self._keys = self._derive_keys()
        self._notices = {id: notice for id, notice in self._notices.items() if id in members}
        for sent in self._sent.values():
            sent.replies = {id: reply for id, reply in sent.replies.items() if id in members}
        self.queries += [asked.calls for asked in self._asked.values()]
        self._asked.clear()
        for digest, canvass in self._canvasses.items():
            self._canvasses[digest] = _Canvass(canvass.request, canvass.tokens)
        self._read_notices()
