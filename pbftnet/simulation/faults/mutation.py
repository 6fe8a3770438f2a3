"""A replica that changes any one field of any message, and signs the result."""

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from random import Random
from typing import Any

from msgspec.structs import replace

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Caller
from pbftnet.protocol.wire.certificates import Vote
from pbftnet.protocol.wire.encoding import Wire
from pbftnet.protocol.wire.messages import new_view_digest, view_change_digest
from pbftnet.simulation.faults.insider import Behaviour, Insider, Send


class Mutate(Behaviour):
    proposes_early = True

    def __init__(self, random: Random) -> None:
        super().__init__(random)
        self._rate = random.choice([0.05, 0.3, 0.9])

    def alter(self, me: Insider, to: int | Caller, message: Wire) -> Iterator[Send]:
        if self.random.random() < self._rate:
            # Some combinations of fields cannot even be built.
            with suppress(ValueError):
                message = self._mutated(me, message)
        yield Send(to, message)

    def _mutated(self, me: Insider, value: Any) -> Any:
        random = self.random
        match value:
            case Wire() if value.__struct_fields__:
                name = random.choice(value.__struct_fields__)
                changed = replace(value, **{name: self._mutated(me, getattr(value, name))})
                return changed if name in ("signer", "signature") else _made_good(me, changed)
            case bool():
                return not value
            case IntEnum():
                return random.choice(list(type(value)))
            case int():
                return random.choice([0, max(0, value - 1), value + 1, value + 17, 2**60])
            case bytes():
                return random.choice([random.randbytes(len(value)), bytes(len(value)), value[1:]])
            case tuple() | list() if value:
                items, at = list(value), random.randrange(len(value))
                edits = [[], [items[at]] * 2, *[[self._mutated(me, items[at])]] * 3]
                items[at : at + 1] = random.choice(edits)
                return type(value)(items)
            case dict():
                return {}
        return value


def _made_good(me: Insider, message: Wire) -> Wire:
    """With the digests and the signature that go with its new contents."""
    if isinstance(message, m.PrePrepare):
        return me.proposing(message.prepare, message.batch)
    if not isinstance(message, Vote) or message.signer != me.status.id:
        return message
    digest = message.digest
    if isinstance(message, m.ViewChange):
        digest = view_change_digest(message.stable, message.prepared, message.accepted)
    elif isinstance(message, m.NewView):
        digest = new_view_digest(message.view_changes)
    elif isinstance(message, m.Checkpoint):
        digest = message.state.digest
    return me.signed(message, digest=digest)
