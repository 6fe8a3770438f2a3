"""Getting replies to clients: directly, or for a crowded batch in one message from the primary.

In PBFT (§4.1) every replica writes to every client. A relayed reply carries backups' MACs under
keys that only they and the session know, so it proves as much.
"""

from dataclasses import dataclass, field

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox
from pbftnet.protocol.wire.bundles import Caller, mac_at
from pbftnet.protocol.wire.committee import Committee
from pbftnet.protocol.wire.encoding import MAC_BYTES
from pbftnet.protocol.wire.messages import Reply, ReplyMacs, VouchedReply, reply_voucher

NO_MAC = bytes(MAC_BYTES)


def vouchers_at(macs: dict[int, bytes], position: int) -> tuple[tuple[int, bytes], ...]:
    return tuple(
        [(id, mac) for id, each in macs.items() if (mac := mac_at(each, position)) != NO_MAC]
    )


@dataclass(slots=True)
class _Relay:
    macs: dict[int, bytes] = field(default_factory=dict)
    replies: list[tuple[int, Caller, Reply]] = field(default_factory=list)
    needed: int = 0


class Replies:
    def __init__(self, id: int, keys: dict[Caller, bytes], limits: Limits, outbox: Outbox) -> None:
        self._id = id
        self._keys = keys
        self._limits = limits
        self._outbox = outbox
        self.direct: set[Caller] = set()
        self._relays: dict[int, _Relay] = {}
        self._sequence = 0

    def send(
        self, sequence: int, replies: list[tuple[Caller, Reply]], committee: Committee, view: int
    ) -> None:
        self._sequence, send, primary = sequence, self._outbox.send, committee.primary(view).id
        self._relays.pop(sequence - self._limits.window, None)
        is_relayed = committee.f > 0 and len(replies) >= self._limits.crowded_bundles
        if self._id == primary and is_relayed:
            relay = self._relays.setdefault(sequence, _Relay())
            relay.needed = committee.f
            relay.replies = [
                (n, to, reply) for n, (to, reply) in enumerate(replies) if to not in self.direct
            ]
            self._pass_on(sequence, relay)
        elif is_relayed:
            macs, keys = [], self._keys
            for to, reply in replies:
                if to in self.direct:
                    send(to, reply)
                macs.append(reply_voucher(keys[to], reply) if to in keys else NO_MAC)
            send(primary, ReplyMacs(sequence, b"".join(macs)))
        elif self._id != primary or committee.f == 0:
            # The backups alone include f+1 honest members.
            for to, reply in replies:
                send(to, reply)

    def on_macs(self, sender: int, message: ReplyMacs) -> None:
        sequence = message.sequence
        if 0 < sequence - self._sequence <= self._limits.window:
            self._relays.setdefault(sequence, _Relay()).macs[sender] = message.macs
        elif relay := self._relays.get(sequence):
            relay.macs[sender] = message.macs
            self._pass_on(sequence, relay)

    def sweep(self) -> None:
        """A client that has had no reply asks every member."""
        self._relays = {s: relay for s, relay in self._relays.items() if s >= self._sequence}

    def _pass_on(self, sequence: int, relay: _Relay) -> None:
        if len(relay.macs) < relay.needed:
            return
        waiting = []
        for position, to, reply in relay.replies:
            if len(vouchers := vouchers_at(relay.macs, position)) >= relay.needed:
                self._outbox.send(to, VouchedReply(reply, vouchers))
            elif to in self._keys:
                waiting.append((position, to, reply))
        relay.replies = waiting
        if not waiting:
            del self._relays[sequence]
