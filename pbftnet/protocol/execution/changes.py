"""What operators can ask the committee to change, and what they are told."""

import re
from typing import Annotated, NamedTuple
from unicodedata import ucd_3_2_0

import msgspec
from msgspec import Meta
from msgspec.structs import astuple

from pbftnet.errors import Refused
from pbftnet.protocol.limits import MAX_ATTACHMENT_BYTES
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.encoding import Count, Name, PublicKey, Wire, digest_of

_CLIENT_NAME = re.compile(r"(?!node-[0-9]+$)\w[\w.@-]{0,59}", re.IGNORECASE | re.ASCII)
_FORMAT_ONE_CLIENT_NAME = re.compile(r"(?!node-\d+$)\w[\w.@-]{0,59}", re.IGNORECASE)
CLIENT_NAME_RULE = (
    "Use up to 60 letters, digits and the signs _ . @ -, starting with a letter or digit. "
    "A name like node-3 is kept for a member."
)


def is_client_name(name: str) -> bool:
    """A name is also a file's name, and must not pass for a member's."""
    return _FORMAT_ONE_CLIENT_NAME.fullmatch(name) is not None


def is_new_client_name(name: str) -> bool:
    """The same, by a table of letters that no version of Python changes."""
    plain = ("x" if not c.isascii() and ucd_3_2_0.category(c)[0] == "L" else c for c in name)
    return _CLIENT_NAME.fullmatch("".join(plain)) is not None


class Change(Wire):
    """Adds, removes or replaces (both at once) a member, a client or an observer; or upgrades.

    To add an observer as a member is to promote it.
    """

    add: Member | None = None
    remove: Count | None = None
    add_client: tuple[Name, PublicKey] | None = None
    remove_client: Name | None = None
    add_observer: Member | None = None
    remove_observer: Count | None = None
    version: Count | None = None
    """Of the application's rules."""

    @property
    def changes_members(self) -> bool:
        return self.add is not None or self.remove is not None

    @property
    def changes_clients(self) -> bool:
        return self.add_client is not None or self.remove_client is not None

    @property
    def changes_observers(self) -> bool:
        return self.add_observer is not None or self.remove_observer is not None

    @property
    def digest(self) -> bytes:
        is_of_format_one = not self.changes_observers and self.version is None
        return digest_of("change", astuple(self)[:4] if is_of_format_one else self)

    def successor(self, committee: Committee) -> Committee:
        """The committee of the next epoch, less its `start` and `anchor`."""
        members = [member for member in committee.members if member.id != self.remove]
        members += [self.add] if self.add else []
        members.sort(key=lambda member: member.id)
        return Committee(committee.id, tuple(members), committee.epoch + 1)


class Consent(Wire):
    """One operator's request for a change."""

    epoch: Count
    change: Change
    attachment: Annotated[bytes, Meta(max_length=MAX_ATTACHMENT_BYTES)]
    locks: bool = False
    """A quorum of these only rules out every other change of members. Nodes then sign this one."""


def read_consent(value: object) -> Consent:
    try:
        return msgspec.convert(value, Consent)
    except msgspec.ValidationError:
        raise Refused("that is not a change of members, clients or version") from None


class Approval(NamedTuple):
    """Which members have approved a change, how many must, and whether that many have."""

    approvals: tuple[int, ...]
    needed: int
    done: bool


class Handover(Wire):
    """A change of members that has taken effect."""

    epoch: Count
    members: tuple[Member, ...]
    approvals: dict[Count, bytes]
    """What each approving member of the epoch before attached."""
