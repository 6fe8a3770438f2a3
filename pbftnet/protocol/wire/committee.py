"""Who the members are in one epoch, and how many of them make a quorum."""

from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct

from pbftnet.protocol.wire.encoding import Count, Digest, Name, PublicKey, Wire

MAX_MEMBERS = 64


def tolerated_faults(size: int) -> int:
    return (size - 1) // 3


def quorum_size(size: int) -> int:
    """The least number of which any two sets share an honest member: ⌈(n + f + 1) / 2⌉."""
    return (size + tolerated_faults(size) + 2) // 2


class Member(Wire):
    """One node of a committee, or an observer of it."""

    id: Count
    public_key: PublicKey
    address: Name
    """The multiaddr that others dial, without a /p2p part."""
    account: Name = ""
    """Its address on the public chain, if the committee has one."""

    @property
    def name(self) -> str:
        """What `context.client` shows for this member's own requests."""
        return f"node-{self.id}"


Members = Annotated[tuple[Member, ...], Meta(max_length=MAX_MEMBERS)]


class Committee(Struct, frozen=True, array_like=True, forbid_unknown_fields=True, dict=True):
    """The members of one epoch, in rising order of id."""

    id: Digest
    """Random, and the same in every epoch."""
    members: Members
    epoch: Count = 0
    start: Count = 0
    """The last sequence number of the epoch before."""
    anchor: Annotated[bytes, Meta(max_length=32)] = b""
    """The digest of the checkpoint at `start`, by which a newcomer trusts its first state."""

    @cached_property
    def f(self) -> int:
        return tolerated_faults(len(self.members))

    @cached_property
    def quorum(self) -> int:
        return quorum_size(len(self.members))

    @cached_property
    def by_id(self) -> dict[int, Member]:
        return {member.id: member for member in self.members}

    @cached_property
    def by_key(self) -> dict[bytes, Member]:
        return {member.public_key: member for member in self.members}

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each id's place among the members."""
        return {member.id: position for position, member in enumerate(self.members)}

    def primary(self, view: int) -> Member:
        return self.members[view % len(self.members)]
