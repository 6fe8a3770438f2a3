"""A replica's connected sessions, and where each of their messages goes."""

from collections.abc import Callable

from pbftnet.errors import ProtocolError
from pbftnet.protocol.consensus.mempool import Mempool
from pbftnet.protocol.execution.executor import Executor
from pbftnet.protocol.execution.sessions import Standing, reply_size
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.serving.endorsement import Endorser
from pbftnet.protocol.serving.reads import Reads
from pbftnet.protocol.serving.replies import Replies
from pbftnet.protocol.serving.watches import Watches
from pbftnet.protocol.wire.bundles import Bundle, Caller
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.messages import Open, Position
from pbftnet.protocol.wire.records import Archive

USELESS_BYTES = 100_000
"""A message that was of no use is charged like the sending of this much."""


class Callers:
    def __init__(
        self,
        id: int,
        executor: Executor,
        mempool: Mempool,
        archive: Archive,
        limits: Limits,
        outbox: Outbox,
        stopwatch: Callable[[], float],
    ) -> None:
        self._executor = executor
        self._mempool = mempool
        self._limits = limits
        self._outbox = outbox
        self._keys = mempool.tag_keys
        self._told: dict[Caller, int] = {}
        """The last sequence number that each session was told of."""
        self.replies = Replies(id, self._keys, limits, outbox)
        self.reads = Reads(id, self._keys, executor, limits, outbox, stopwatch)
        self.watches = Watches(executor, archive, limits, outbox)
        self.endorser = Endorser(limits, outbox)

    def __len__(self) -> int:
        return len(self._told)

    def open(self, caller: Caller, opening: Open, position: Position) -> None:
        self._keys[caller], self._told[caller] = opening.tag_key, position.executed
        (self.replies.direct.add if opening.is_direct else self.replies.direct.discard)(caller)
        self._outbox.send(caller, position)

    def close(self, caller: Caller) -> None:
        for table in (self._told, self._keys):
            table.pop(caller, None)
        self.watches.close(caller)
        self.replies.direct.discard(caller)

    def announce(self, position: Position, least_progress: int = 0) -> None:
        for caller, told in self._told.items():
            if position.executed - told >= least_progress:
                self._told[caller] = position.executed
                self._outbox.send(caller, position)

    def broadcast(self, message: Wire) -> None:
        for caller in self._told:
            self._outbox.send(caller, message)

    def on_bundle(self, caller: Caller, bundle: Bundle, may_reply: bool) -> int:
        """Returns the bytes to charge the client for."""
        if bundle.caller != caller:
            raise ProtocolError("a bundle came from another session than its own")
        sessions = self._executor.sessions
        if sessions.standing(bundle) is not Standing.PAST:
            return 0 if self._mempool.add(bundle) else USELESS_BYTES
        replies = sessions.replies_to(bundle) if may_reply else []
        for reply in replies:
            self._outbox.send(caller, reply)
        return USELESS_BYTES + sum(map(reply_size, replies))
