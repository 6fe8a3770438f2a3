"""Members and client keys as replicated state, changed by a quorum of operators."""

import re
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from pbftnet.errors import Refused
from pbftnet.protocol.limits import MAX_ATTACHMENT_BYTES
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Committee, Member
from pbftnet.protocol.wire.encoding import Count, Name, PublicKey, Wire, digest_of

_CLIENT_NAME = re.compile(r"(?!node-\d+$)\w[\w.@-]{0,59}", re.IGNORECASE)
CLIENT_NAME_RULE = (
    "Use up to 60 letters, digits and the signs _ . @ -, starting with a letter or digit. "
    "A name like node-3 is kept for a member."
)


def is_client_name(name: str) -> bool:
    """A name is also a file's name, and must not pass for a member's."""
    return _CLIENT_NAME.fullmatch(name) is not None


class Change(Wire):
    """Adds, removes or replaces (both at once) one member, or else one client."""

    add: Member | None = None
    remove: Count | None = None
    add_client: tuple[Name, PublicKey] | None = None
    remove_client: Name | None = None

    @property
    def changes_members(self) -> bool:
        return self.add is not None or self.remove is not None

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


def read_consent(value: object) -> Consent:
    try:
        return msgspec.convert(value, Consent)
    except msgspec.ValidationError as error:
        raise Refused(f"that is not a change of members or clients: {error}") from None


class Approval(NamedTuple):
    approvals: tuple[int, ...]
    needed: int
    done: bool


class Handover(Wire):
    epoch: Count
    members: tuple[Member, ...]
    approvals: dict[Count, bytes]
    """What each approving member of the epoch before attached."""


class Membership(Struct, array_like=True):
    committee: Committee
    clients: dict[bytes, str]
    former: list[Member] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    pending: dict[int, dict[bytes, bytes]] = field(default_factory=dict)
    """Each member's attachments, by the digest of the change that it approved."""

    def name_of(self, public_key: bytes) -> str | None:
        name = self.clients.get(public_key)
        if name is None and (member := self.committee.by_key.get(public_key)):
            return member.name
        return name

    def approve(self, public_key: bytes, consent: Consent, most_pending: int) -> Approval:
        committee, change = self.committee, consent.change
        member = committee.by_key.get(public_key)
        if member is None:
            raise Refused("only a member's key can approve a change")
        if self._is_in_force(change):
            return Approval((), committee.quorum, done=True)
        if consent.epoch != committee.epoch:
            raise Refused("the members changed meanwhile; approve it again")
        self._check(change)

        digest = digest_of("change", change)
        own = self.pending.setdefault(member.id, {})
        own[digest] = consent.attachment
        if len(own) > most_pending:
            del own[next(iter(own))]
        approvals = {
            id: each[digest] for id, each in sorted(self.pending.items()) if digest in each
        }
        done = len(approvals) >= committee.quorum
        if done:
            for id in approvals:
                del self.pending[id][digest]
            self._apply(change, approvals)
        return Approval(tuple(approvals), committee.quorum, done)

    def _is_in_force(self, change: Change) -> bool:
        """So that an operator who approves after the quorum is told that all is well."""
        if change.changes_members:
            return (change.add is None or change.add in self.committee.members) and (
                change.remove is None or any(each.id == change.remove for each in self.former)
            )
        if change.add_client:
            name, key = change.add_client
            return self.clients.get(key) == name and change.remove_client in (None, name)
        return False

    def _check(self, change: Change) -> None:
        changes_clients = change.add_client is not None or change.remove_client is not None
        if change.changes_members == changes_clients:
            raise Refused("a change concerns either members or clients")
        if change.changes_members:
            self._check_members(change)
            return
        names = set(self.clients.values())
        if change.remove_client is not None and change.remove_client not in names:
            raise Refused(f"there is no client named {change.remove_client!r}")
        if change.add_client:
            name, key = change.add_client
            if not is_client_name(name):
                raise Refused(f"{name!r} cannot name a client. {CLIENT_NAME_RULE}")
            if name in names - {change.remove_client}:
                raise Refused(f"there is a client named {name!r} already")
            self._check_unused(key)

    def _check_members(self, change: Change) -> None:
        committee, add = self.committee, change.add
        if change.remove is not None and change.remove not in committee.by_id:
            raise Refused(f"there is no member {change.remove}")
        if change.remove is not None and len(committee.members) == 1:
            raise Refused("the only member holds the only state; add another before removing it")
        if len(change.successor(committee).members) > MAX_MEMBERS:
            raise Refused(f"a committee has at most {MAX_MEMBERS} members")
        if add is not None:
            ids = {member.id for member in (*committee.members, *self.former)}
            if add.id in ids:
                raise Refused(f"id {add.id} has been used; the next free one is {max(ids) + 1}")
            for member in committee.members:
                shares_account = add.account and add.account.lower() == member.account.lower()
                if member.id != change.remove and (add.address == member.address or shares_account):
                    raise Refused(f"member {member.id} has that address or account")
            self._check_unused(add.public_key)

    def _check_unused(self, key: bytes) -> None:
        if self.name_of(key) is not None or any(each.public_key == key for each in self.former):
            raise Refused("that key is or was in use; make a new one")

    def _apply(self, change: Change, approvals: dict[int, bytes]) -> None:
        if change.changes_members:
            if change.remove is not None:
                self.former.append(self.committee.by_id[change.remove])
            self.committee = successor = change.successor(self.committee)
            self.handovers.append(Handover(successor.epoch, successor.members, approvals))
            self.pending.clear()
        self.clients = {k: name for k, name in self.clients.items() if name != change.remove_client}
        if change.add_client:
            self.clients[change.add_client[1]] = change.add_client[0]
