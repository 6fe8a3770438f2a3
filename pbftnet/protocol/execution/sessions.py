"""The replicated record by which each request runs once, in its client's order."""

from enum import Enum, auto

from msgspec import Struct, field

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.protocol.wire.messages import Failure, Reply, Results


class Standing(Enum):
    DUE = auto()
    PAST = auto()
    EARLY = auto()
    EXPIRED = auto()
    """Its session may have been evicted after it ran, so it can only be refused."""


class Session(Struct, array_like=True):
    next: int
    used: int
    replies: list[Reply] = field(default_factory=list)
    reply_bytes: int = 0


class Remembered(Struct, array_like=True):
    """The outcome of a request that had an idempotency key."""

    request_digest: bytes
    outcome: bytes | Failure
    at_ms: int = 0


class ClientRecord(Struct, array_like=True):
    """All that is kept for one client key. Both tables have their oldest entry first."""

    floor: int = 0
    """The last sequence number at which an evicted session was used."""
    sessions: dict[bytes, Session] = field(default_factory=dict)
    reply_bytes: int = 0
    remembered: dict[str, Remembered] = field(default_factory=dict)
    remembered_bytes: int = 0


def outcome_size(outcome: bytes | Failure) -> int:
    if isinstance(outcome, bytes):
        return len(outcome)
    return len(outcome.detail) + len(outcome.data)


def results_size(results: Results) -> int:
    return len(results.body) + sum(map(outcome_size, results.failures.values()))


def reply_size(reply: Reply) -> int:
    return 64 + results_size(reply.results)


class Sessions:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.clients: dict[bytes, ClientRecord] = {}

    def standing(self, bundle: Bundle, expected: int | None = None) -> Standing:
        """`expected` overrides the session's next number, to look past bundles in flight."""
        if expected is None:
            record = self.clients.get(bundle.client)
            session = record.sessions.get(bundle.session) if record else None
            if session is None and record and bundle.first_sent_after < record.floor:
                return Standing.EXPIRED
            expected = session.next if session else 0
        if bundle.first < expected:
            return Standing.PAST
        # What a client has acknowledged it has given up on, so the session may skip ahead.
        return Standing.DUE if bundle.first in (expected, bundle.acknowledged) else Standing.EARLY

    def next_number(self, bundle: Bundle) -> int:
        record = self.clients.get(bundle.client)
        session = record.sessions.get(bundle.session) if record else None
        return session.next if session else 0

    def replies_to(self, bundle: Bundle) -> list[Reply]:
        record = self.clients.get(bundle.client)
        session = record.sessions.get(bundle.session) if record else None
        return [r for r in session.replies if r.first == bundle.first] if session else []

    def begin(self, bundle: Bundle, sequence: int) -> int:
        """Take up a due bundle. Returns how many bytes of replies the session has room for."""
        record = self.clients.get(bundle.client)
        if record is None:
            record = self.clients[bundle.client] = ClientRecord()
        session = record.sessions.pop(bundle.session, None) or Session(0, 0)
        record.sessions[bundle.session] = session
        session.next, session.used = bundle.first, sequence
        while session.replies and session.replies[0].first < bundle.acknowledged:
            size = reply_size(session.replies.pop(0))
            session.reply_bytes -= size
            record.reply_bytes -= size
        return self._limits.session_reply_bytes - session.reply_bytes

    def finish(self, bundle: Bundle, reply: Reply) -> Reply:
        """Keep the reply. Returns it as the client is to see it."""
        limits, record = self._limits, self.clients[bundle.client]
        session, size = record.sessions[bundle.session], reply_size(reply)
        session.next += reply.results.count
        session.reply_bytes += size
        record.reply_bytes += size
        if session.reply_bytes >= limits.session_reply_bytes:
            reply = Reply(reply.first, reply.results, full=True)
        session.replies.append(reply)
        while len(record.sessions) > limits.sessions_per_client or (
            record.reply_bytes > limits.client_reply_bytes and len(record.sessions) > 1
        ):
            self._evict(record)
        return reply

    def close(self, client: bytes) -> None:
        """The floor stays, so that old bundles stay refused if the key is admitted again."""
        if record := self.clients.get(client):
            while record.sessions:
                self._evict(record)

    @staticmethod
    def _evict(record: ClientRecord) -> None:
        session = record.sessions.pop(next(iter(record.sessions)))
        record.floor = max(record.floor, session.used)
        record.reply_bytes -= session.reply_bytes
