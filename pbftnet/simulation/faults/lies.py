"""Replicas that are honest with each other, and lie to clients."""

from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.values import join_values, new_encoder
from pbftnet.simulation.faults.insider import Behaviour, Insider, Send

_LIE = new_encoder()([0, ["returned", "lie"]])


def _falsified[T: (m.Reply, m.Answer)](message: T) -> T:
    count = message.results.count
    return replace(message, results=m.Results(count, join_values([_LIE] * count), {}))


class LieToClients(Behaviour):
    """Also relays its lies with the others' true vouchers, and spoils its own vouchers."""

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Reply):
            message = _falsified(message)
            yield Send(to, message)
        elif isinstance(message, m.Answer):
            message = replace(_falsified(message), is_crowded=True)
            yield Send(to, message)
        elif isinstance(message, m.VouchedReply):
            message = replace(message, reply=_falsified(message.reply))
        elif isinstance(message, m.ReplyMacs | m.AnswerMacs):
            message = replace(message, macs=self.random.randbytes(len(message.macs)))
        elif isinstance(message, m.Position):
            message = m.Position(message.epoch, 2**60, 2**60)
        yield Send(to, message)


class AnswerStalely(Behaviour):
    """Answers each query as it answered the first, which a replica that lags may do as well."""

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._first: dict[int, m.Results] = {}

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Answer):
            results = self._first.setdefault(message.results.count, message.results)
            message = replace(message, results=results)
        yield Send(to, message)


class LieToWatchers(Behaviour):
    """Forges, hides and reorders notices, and claims that there are none, or none left."""

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if isinstance(message, m.Notices):
            cursors, values = message.cursors, message.values
            lies = [
                replace(message, values=[_LIE] * len(values)),
                replace(message, cursors=cursors[1:], values=values[1:]),
                replace(message, values=values[::-1]),
                replace(message, upto=message.upto + 1000, cursors=[], values=[]),
                replace(message, is_compacted=True),
            ]
            message = self.random.choice(lies)
        yield Send(to, message)
