"""A client without I/O: bundles calls, resends them, and believes only enough matching replies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import Any

from msgspec import structs

from pbftnet.errors import ProtocolError
from pbftnet.protocol.client.call_queue import CallQueue, Calls, flaw_in
from pbftnet.protocol.client.endorsements import EndorsementCollector
from pbftnet.protocol.client.queries import Asked
from pbftnet.protocol.client.watch import WatchState
from pbftnet.protocol.limits import MAX_RELAYED_QUERY_BYTES, Limits
from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Signer
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import Wire, digest_of, mac
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import all_failed
from pbftnet.protocol.wire.values import join_values

# In timeouts.
_LONGEST_RETRY = 2
_OVERDUE = 0.75
_DIRECT = 10


@dataclass(slots=True)
class _Sent:
    calls: Calls
    bundle: Bundle
    sent_at: float
    replies: dict[int, m.Reply] = field(default_factory=dict)
    is_shown: bool = False
    """To every member, and not only the primary."""
    was_falsely_vouched: bool = False


class ClientCore:
    def __init__(
        self, committee: Committee, signer: Signer, session: bytes, limits: Limits
    ) -> None:
        self.epochs = Epochs(committee, signer)
        self._signer = signer
        self._session = session
        self._limits = limits
        self._secret = digest_of(signer.sign(b"pbftnet/tag-keys/1" + session))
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
        self._asked: dict[int, Asked] = {}
        self._next_query = 0
        self._latency_s = 0.0
        self._progress_at = self._nudged_at = self._opened_at = 0.0
        self._retries = 0
        self._direct_until: float | None = None
        """Relaying has failed, so until then every member is to reply for itself."""
        self._unrelayed_at: float | None = None
        """When backups answered a bundle that it had shown them, unless a relay has come since."""
        self._is_crowded = False
        self._ask_everyone_until = 0.0
        self._watches: dict[int, WatchState] = {}
        self._next_watch = 0
        self.stirred: set[WatchState] = set()
        """The watches that have news for their readers."""
        self.is_abandoned: Callable[[Any], bool] | None = None
        """Calls of whose token this holds are dropped just before they would be sent."""

    @property
    def committee(self) -> Committee:
        return self.epochs.current

    @property
    def is_idle(self) -> bool:
        return not (
            self._sent
            or self.queued
            or self._asked
            or self.queries
            or self._endorsements.open
            or self._watches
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

    def watch(self, since: int | None) -> WatchState:
        self._next_watch += 1
        watch = self._watches[self._next_watch] = WatchState(self._next_watch, since, self._limits)
        return watch

    def unwatch(self, watch: WatchState) -> None:
        if self._watches.pop(watch.id, None):
            self.messages.append((None, m.Watch(watch.id, None, 0)))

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
        for watch in self._watches.values():
            self.messages += watch.requests(self.connected, now)
        while (
            self.queued
            and len(self.connected) > self.committee.f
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
        if self._unrelayed_at is not None and now >= self._unrelayed_at + self._limits.nudge_s:
            self._unrelayed_at = None
            self._stop_relaying(now)
        if self._direct_until is not None and now >= self._direct_until:
            self._direct_until = None
            self._open_again()
        if now >= max(self._progress_at, self._opened_at) + self._limits.timeout_s:
            # A position or the proof of an epoch may have been dropped on the way here.
            self._opened_at = now
            if (
                self._first_sent_after is None
                or self._endorsements.open
                or self._retries
                or self._watches
            ):
                self._open_again()
        for id, asked in list(self._asked.items()):
            if now >= asked.give_up_at:
                self._fall_back(id, now + _DIRECT * self._limits.timeout_s)
        for watch in self._watches.values():
            if not watch.is_compacted and watch.check_compaction(self.committee, now):
                self.stirred.add(watch)
        if self._sent and now - self._sent[next(iter(self._sent))].sent_at >= self._limits.nudge_s:
            self._complain(now)
        self.flush(now)

    def _complain(self, now: float) -> None:
        """Backups cannot notice a slow primary unless they know that work is waiting."""
        limits, oldest = self._limits, self._sent[min(self._sent)]
        waited = now - self._progress_at - limits.transfer_s(oldest.bundle.size)
        patience = max(limits.status_interval_s, 3 * self._latency_s) * (1 << self._retries)
        if waited >= min(patience, _LONGEST_RETRY * limits.timeout_s):
            if self._retries:
                # A refusal is not kept for a repeat, so a silent relay would hide it for ever.
                self._stop_relaying(now)
            self._progress_at, self._retries = now, min(self._retries + 1, 4)
            self._resend(None)
            return
        overdue = now - _OVERDUE * limits.timeout_s
        late = [s for s in self._sent.values() if s.sent_at <= overdue and not s.is_shown]
        # Under a heavy load every bundle is slow, and showing each would make that worse.
        is_slow = now - oldest.sent_at >= limits.nudge_s + limits.transfer_s(oldest.bundle.size)
        if is_slow and not oldest.is_shown and now >= self._nudged_at + limits.status_interval_s:
            self._nudged_at, late = now, late or [oldest]
        for sent in late:
            sent.is_shown = True
            self.messages.append((None, sent.bundle))

    def _stop_relaying(self, now: float) -> None:
        is_news, self._direct_until = (
            self._direct_until is None,
            now + _DIRECT * self._limits.timeout_s,
        )
        if is_news:
            self._open_again()

    def _open_again(self) -> None:
        self.messages += [(id, self._opening(id)) for id in sorted(self.connected)]

    @property
    def _destination(self) -> int | None:
        return self.primary if self.primary in self.connected else None

    def _screened(self, calls: Calls) -> Calls | None:
        """Fail each request for which replicas would refuse the whole bundle."""
        if self.is_abandoned is not None and any(map(self.is_abandoned, calls.tokens)):
            calls = calls.only([n for n, t in enumerate(calls.tokens) if not self.is_abandoned(t)])
        if calls.tokens and flaw_in(calls.requests) is None:
            return calls
        sound = []
        for position, request in enumerate(calls.requests):
            if flaw := flaw_in([request]):
                self.finished.append(([calls.tokens[position]], all_failed(1, flaw)))
            else:
                sound.append(position)
        return calls.only(sound) if sound else None

    def _opening(self, member: int) -> m.Open:
        committee, is_direct = self.committee, self._direct_until is not None
        return m.Open(committee.id, committee.epoch, self._session, self._keys[member], is_direct)

    def _derive_keys(self) -> dict[int, bytes]:
        return {id: digest_of(self._secret, id) for id in self.committee.by_id}

    def _signed(self, bundle: Bundle) -> Bundle:
        return bundle.signed(self.committee.id, self._signer, self._keys.values())

    def _ask(self, calls: Calls, now: float) -> None:
        if len(self.connected) < self.committee.quorum:
            self.queued.append(calls)
            return
        limits, self._next_query = self._limits, self._next_query + 1
        id = int.from_bytes(mac(self._secret, self._next_query.to_bytes(8))[:7])
        body, to = join_values(calls.requests), self._destination
        is_relayed = (
            self._is_crowded
            and now >= self._ask_everyone_until
            and len(body) <= MAX_RELAYED_QUERY_BYTES
            and to is not None
        )
        patience = max(
            limits.nudge_s if is_relayed else limits.status_interval_s, 3 * self._latency_s
        )
        query = m.Query(id, len(calls.tokens), body, is_relayed)
        self._asked[id] = Asked(calls, query, now + patience + limits.transfer_s(calls.size))
        self.messages.append((to if is_relayed else None, query))

    def _fall_back(self, id: int, until: float) -> None:
        """From relaying to asking everyone, and from that to having the query ordered."""
        asked = self._asked.pop(id)
        if asked.query.is_relayed:
            self._ask_everyone_until = until
        (self.queries if asked.query.is_relayed else self.queued).append(asked.calls)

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
            sent.is_shown = sent.is_shown or to is None
            self.messages.append((to, sent.bundle))

    # Receiving

    def on_link(self, member: int, connected: bool) -> None:
        if connected and member in self.committee.by_id:
            self.connected.add(member)
            self.messages.append((member, self._opening(member)))
            self._resend(member)
            self._endorsements.hurry()
            for watch in self._watches.values():
                watch.forget(member)
        elif member in self.connected:
            self.connected.remove(member)
            if member == self.primary:
                self._resend(None)

    def receive(self, member: int, message: m.ToClient, now: float) -> None:
        if member not in self.committee.by_id:
            return
        if isinstance(message, m.VouchedReply):
            self._on_reply(member, message.reply, message.vouchers, now)
        elif isinstance(message, m.Reply):
            self._on_reply(member, message, None, now)
        elif isinstance(message, m.Answer):
            self._on_answer(member, message, now)
        elif isinstance(message, m.Notices):
            if watch := self._watches.get(message.id):
                if watch.on_notices(member, message, self.committee, now):
                    self.stirred.add(watch)
                self.messages += watch.requests(self.connected, now)
        elif isinstance(message, m.Position):
            self._positions[member] = message
            self._read_positions()
        elif isinstance(message, m.StableCheckpoint):
            if message.certificate.epoch == self.committee.epoch:
                if not self.epochs.is_signed(message):
                    raise ProtocolError("a change of members is not backed by its certificate")
                if self.epochs.follow(message):
                    self._on_epoch()
        elif isinstance(message, m.Endorsement | m.Declined):
            self._endorsements.on_verdict(member, message)

    def _on_reply(
        self, member: int, reply: m.Reply, vouchers: m.Vouchers | None, now: float
    ) -> None:
        sent = self._sent.get(reply.first)
        if vouchers is not None:
            self._unrelayed_at = None
        if sent is None:
            return
        sent.replies[member] = reply
        for id, voucher in vouchers or ():
            key = self._keys.get(id)
            if key and compare_digest(voucher, m.reply_voucher(key, reply)):
                sent.replies[id] = reply
        if list(sent.replies.values()).count(reply) <= self.committee.f:
            if vouchers is not None and not sent.was_falsely_vouched:
                sent.was_falsely_vouched = True
                self._stop_relaying(now)
                self.messages.append((None, sent.bundle))
            return
        if vouchers is None and sent.is_shown and self._direct_until is None:
            self._unrelayed_at = self._unrelayed_at or now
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

    def _on_answer(self, member: int, answer: m.Answer, now: float) -> None:
        asked, committee = self._asked.get(answer.id), self.committee
        if asked is None or answer.epoch != committee.epoch:
            return
        if asked.count(member, answer, self._keys) >= committee.quorum:
            del self._asked[answer.id]
            count, self._is_crowded = answer.results.count, answer.is_crowded and committee.f > 0
            self.finished.append((asked.calls.tokens[:count], answer.results))
            if count < len(asked.calls.tokens):
                self.queries.append(asked.calls.without_first(count))
        elif asked.query.is_relayed or asked.is_hopeless(self.connected, committee):
            self._fall_back(answer.id, now + self._limits.status_interval_s)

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
        for watch in self._watches.values():
            watch.keep(members.keys())
        self._endorsements.start_again()
        self._read_positions()
