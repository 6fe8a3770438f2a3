"""What a committee file may hold."""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct

from pbftnet.errors import ConfigError
from pbftnet.p2p.addresses import parse_address
from pbftnet.protocol.execution.changes import CLIENT_NAME_RULE, is_client_name
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Member

FORMAT = 1
DEFAULT_TIMEOUT_S = 1.0


def check_client_name(name: str) -> str:
    """A client's name is also the name of its key file, and what applications see."""
    if not is_client_name(name):
        raise ConfigError(f"{name!r} cannot name a client. {CLIENT_NAME_RULE}")
    return name


def check_member_address(text: str) -> str:
    """Returns the address in its usual spelling."""
    address = parse_address(text)
    if address.port == 0 or address.host in ("0.0.0.0", "::"):
        raise ConfigError(
            f"others cannot dial {address}. Give the host and port that they reach this node at; "
            "a member's `listen` setting may name every interface."
        )
    return str(address)


def check_hex(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise ConfigError("this should be 64 hexadecimal digits")
    return text.lower()


def _check_account(text: str) -> str:
    if not re.fullmatch(r"(0x[0-9a-fA-F]{40})?", text):
        raise ConfigError("an account is 0x and 40 hexadecimal digits")
    return text


def _refuse_repeats(what: str, values: Iterable[Hashable]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"the {what} {value} appears twice. Give each its own")
        seen.add(value)


Count = Annotated[int, Meta(ge=0, le=2**60)]


class Table(Struct, forbid_unknown_fields=True):
    def check(self, **checks: Callable[[Any], object]) -> None:
        """Replace each named setting that is present with what its check returns."""
        for name, check in checks.items():
            try:
                if (value := getattr(self, name)) is not None:
                    setattr(self, name, check(value))
            except ConfigError as error:
                # msgspec adds the table's place to a ValueError only.
                raise ValueError(f"{name}: {error}") from None


class MemberTable(Table):
    id: Count
    public_key: str
    address: str
    listen: str | None = None
    account: str = ""

    def __post_init__(self) -> None:
        self.check(public_key=check_hex, address=check_member_address, account=_check_account)
        self.check(listen=lambda text: str(parse_address(text)))

    def to_member(self) -> Member:
        return Member(self.id, bytes.fromhex(self.public_key), self.address, self.account)


class CommitteeFile(Table):
    format: Annotated[int, Meta(ge=1)]
    committee: str
    members: list[MemberTable]
    app: str | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = DEFAULT_TIMEOUT_S
    epoch: Count = 0
    start: Count = 0
    anchor: str | None = None
    observers: list[MemberTable] = []
    clients: dict[str, str] = {}
    chain: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.check(committee=check_hex, anchor=check_hex, clients=_check_clients)
        if not 1 <= len(self.members) <= MAX_MEMBERS:
            raise ValueError(f"members: a committee has at least 1 and at most {MAX_MEMBERS}")
        members = [*self.members, *self.observers]
        _refuse_repeats("member id", (member.id for member in members))
        _refuse_repeats("key", [*(m.public_key for m in members), *self.clients.values()])
        _refuse_repeats("address", (member.address for member in members))
        _refuse_repeats("account", (m.account.lower() for m in members if m.account))
        # Names that differ only in case would share a key file on macOS.
        _refuse_repeats("client name", (name.casefold() for name in self.clients))
        if self.epoch == 0 and (self.start or self.anchor):
            raise ValueError("start and anchor need an epoch above 0. Export the file again")


def _check_clients(clients: dict[str, str]) -> dict[str, str]:
    checked = {}
    for name, key in clients.items():
        check_client_name(name)
        try:
            checked[name] = check_hex(key)
        except ConfigError as error:
            raise ConfigError(f"the key of {name}: {error}") from None
    return checked
