"""Members, observers and client keys as replicated state, changed by a quorum of operators.

Castro and Liskov's committee is fixed. Every text here is replicated, so none quotes a library.
"""

from msgspec import Struct, field

from pbftnet.errors import Refused
from pbftnet.protocol.execution.changes import (
    CLIENT_NAME_RULE,
    Approval,
    Change,
    Consent,
    Handover,
    is_client_name,
    is_new_client_name,
)
from pbftnet.protocol.limits import MAX_CLIENTS
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Committee, Member
from pbftnet.protocol.wire.encoding import digest_of


class Membership(Struct, array_like=True):
    committee: Committee
    clients: dict[bytes, str]
    former: list[Member] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    pending: dict[int, dict[bytes, bytes]] = field(default_factory=dict)
    """Each member's attachments, by the digest of the change that it approved."""

    # Format 1 has none of these.
    version: int = 0
    """Of the application's rules. It is 0 until the first batch of format 2."""
    observers: tuple[Member, ...] = ()
    locked: Change | None = None
    past: tuple[Committee, ...] = ()
    last_keys: dict[str, bytes] = field(default_factory=dict)
    """For each removed client, the key of the record that holds its idempotency keys."""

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
        if self._is_in_force(change) or (consent.locks and change == self.locked):
            return Approval((), committee.quorum, done=True)
        if consent.epoch != committee.epoch:
            raise Refused("the members changed meanwhile; approve it again")
        if change != self.locked:
            self._check(change)

        locks = consent.locks and change.changes_members
        digest = digest_of("lock", change.digest) if locks else change.digest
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
            if locks:
                self.locked = change
            else:
                self._apply(change, approvals)
        return Approval(tuple(approvals), committee.quorum, done)

    def _is_in_force(self, change: Change) -> bool:
        """So that an operator who approves after the quorum is told that all is well."""
        for add, remove, present in (
            (change.add, change.remove, self.committee.members),
            (change.add_observer, change.remove_observer, self.observers),
        ):
            if add is not None or remove is not None:
                has_left = remove is None or any(each.id == remove for each in self.former)
                return has_left and (add is None or add in present)
        if change.add_client:
            name, key = change.add_client
            return self.clients.get(key) == name and change.remove_client in (None, name)
        return change.version == self.version

    def _check(self, change: Change) -> None:
        kinds = change.changes_members, change.changes_clients, change.changes_observers
        if sum(kinds) + (change.version is not None) != 1:
            raise Refused("a change concerns either members or clients")
        if change.version is not None:
            if change.version < self.version:
                raise Refused(f"the committee is at version {self.version}, and never goes back")
        elif self.locked is not None:
            raise Refused(
                "a change of members is waiting for the nodes to sign it for the chain. Their "
                "logs say why they have not; nothing else can change until they have."
            )
        elif change.changes_members:
            self._check_members(change)
        elif change.changes_observers:
            self._check_observers(change)
        else:
            self._check_clients(change)

    def _check_clients(self, change: Change) -> None:
        names = set(self.clients.values())
        if change.remove_client is not None and change.remove_client not in names:
            raise Refused(f"there is no client named {self._quoted(change.remove_client)}")
        if change.add_client:
            name, key = change.add_client
            if not (is_new_client_name if self.version else is_client_name)(name):
                raise Refused(f"{self._quoted(name)} cannot name a client. {CLIENT_NAME_RULE}")
            if name in names - {change.remove_client}:
                raise Refused(f"there is a client named {self._quoted(name)} already")
            if len(names - {change.remove_client}) >= MAX_CLIENTS:
                raise Refused(f"a committee has at most {MAX_CLIENTS:,} clients")
            self._check_unused(key)

    def _quoted(self, name: str) -> str:
        """What `repr` escapes depends on Python's version, so only format 1 has that."""
        return f"'{name}'" if self.version else repr(name)

    def _check_members(self, change: Change) -> None:
        committee, add = self.committee, change.add
        if change.remove is not None and change.remove not in committee.by_id:
            raise Refused(f"there is no member {change.remove}")
        if change.remove is not None and len(committee.members) == 1:
            raise Refused("the only member holds the only state; add another before removing it")
        if len(change.successor(committee).members) > MAX_MEMBERS:
            raise Refused(f"a committee has at most {MAX_MEMBERS} members")
        if add is not None and add not in self.observers:
            self._check_newcomer(add, change.remove)

    def _check_observers(self, change: Change) -> None:
        leaving = change.remove_observer
        if leaving is not None and all(each.id != leaving for each in self.observers):
            raise Refused(f"there is no observer {leaving}")
        if change.add_observer is not None:
            if leaving is None and len(self.observers) >= MAX_MEMBERS:
                raise Refused(f"a committee has at most {MAX_MEMBERS} observers")
            self._check_newcomer(change.add_observer, leaving)

    def _check_newcomer(self, new: Member, leaving: int | None) -> None:
        present = (*self.committee.members, *self.observers)
        ids = {member.id for member in (*present, *self.former)}
        if new.id in ids:
            raise Refused(f"id {new.id} has been used; the next free one is {max(ids) + 1}")
        account = new.account.encode().lower()
        for member in present:
            shares_account = account and account == member.account.encode().lower()
            if member.id != leaving and (new.address == member.address or shares_account):
                raise Refused(f"member {member.id} has that address or account")
        self._check_unused(new.public_key)

    def _check_unused(self, key: bytes) -> None:
        nodes = (*self.former, *self.observers)
        if self.name_of(key) is not None or any(each.public_key == key for each in nodes):
            raise Refused("that key is or was in use; make a new one")

    def _apply(self, change: Change, approvals: dict[int, bytes]) -> None:
        self.version = change.version or self.version
        if change.changes_members:
            if change.remove is not None:
                self.former.append(self.committee.by_id[change.remove])
            self.past += (self.committee,) if self.version else ()
            self.committee = successor = change.successor(self.committee)
            self.handovers.append(Handover(successor.epoch, successor.members, approvals))
            self.pending, self.locked = {}, None
        self.former += [each for each in self.observers if each.id == change.remove_observer]
        staying = (o for o in self.observers if o != change.add and o.id != change.remove_observer)
        self.observers = (*staying, *([change.add_observer] if change.add_observer else []))
        self.clients = {k: name for k, name in self.clients.items() if name != change.remove_client}
        if change.add_client:
            self.clients[change.add_client[1]] = change.add_client[0]
