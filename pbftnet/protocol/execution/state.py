"""The replicated state other than the application's, and how a snapshot begins with it."""

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.sessions import ClientRecord
from pbftnet.protocol.wire.encoding import Wire, encode


class SystemState(Struct, array_like=True):
    membership: Membership
    sequence: int = 0
    timestamp_ms: int = 0
    index: int = 0
    history: bytes = bytes(32)

    # Format 1 has none of these.
    last_cursor: int = 0
    urgent_sequence: int = 0
    """Of the last snapshot that could not wait: for a new epoch, a new version or a member."""
    urgent_ms: int = 0

    @property
    def is_of_format_one(self) -> bool:
        """Until the first batch of format 2, every replica must derive what format 1 did."""
        return self.membership.version == 0

    @property
    def version(self) -> int:
        """A history of format 1 is of version 1. No history at all is of none, which is 0."""
        return self.membership.version or int(self.timestamp_ms > 0)


class Header(Wire):
    """The first piece of a snapshot."""

    system: SystemState
    clients: dict[bytes, ClientRecord]
    yielded: bool


def encode_header(header: Header) -> bytes:
    system = header.system
    if not system.is_of_format_one:
        return encode(header)
    clients = {
        key: (
            *astuple(record)[:3],
            {name: astuple(each)[:2] for name, each in record.remembered.items()},
            record.remembered_bytes,
        )
        for key, record in header.clients.items()
    }
    return encode(
        ((astuple(system.membership)[:5], *astuple(system)[1:5]), clients, header.yielded)
    )


def decode_header(data: bytes) -> Header:
    return msgspec.msgpack.decode(data, type=Header)
