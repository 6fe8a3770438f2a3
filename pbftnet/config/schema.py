"""What a committee file may hold."""

import re
from collections.abc import Hashable, Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from pbftnet.errors import ConfigError
from pbftnet.p2p.addresses import parse_address
from pbftnet.protocol.execution.membership import CLIENT_NAME_RULE, is_client_name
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


def _checked_by(check: Any) -> AfterValidator:
    """Pydantic adds the setting's place to a ValueError only."""

    def validate(text: str) -> str:
        try:
            return str(check(text))
        except ConfigError as error:
            raise ValueError(str(error)) from None

    return AfterValidator(validate)


def _check_hex(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise ValueError("this should be 64 hexadecimal digits")
    return text.lower()


def _check_account(text: str) -> str:
    if not re.fullmatch(r"(0x[0-9a-fA-F]{40})?", text):
        raise ValueError("an account is 0x and 40 hexadecimal digits")
    return text


def _refuse_repeats(what: str, values: Iterable[Hashable]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"the {what} {value} appears twice. Give each its own")
        seen.add(value)


Hex32 = Annotated[str, AfterValidator(_check_hex)]
ClientName = Annotated[str, _checked_by(check_client_name)]
Count = Annotated[int, Field(ge=0, le=2**60)]


class MemberTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: Count
    public_key: Hex32
    address: Annotated[str, _checked_by(check_member_address)]
    listen: Annotated[str, _checked_by(parse_address)] | None = None
    account: Annotated[str, AfterValidator(_check_account)] = ""

    def to_member(self) -> Member:
        return Member(self.id, bytes.fromhex(self.public_key), self.address, self.account)


class CommitteeFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    format: Annotated[int, Field(ge=1)]
    committee: Hex32
    app: str | None = None
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = DEFAULT_TIMEOUT_S
    epoch: Count = 0
    start: Count = 0
    anchor: Hex32 | None = None
    members: Annotated[list[MemberTable], Field(min_length=1, max_length=MAX_MEMBERS)]
    clients: dict[ClientName, Hex32] = {}
    chain: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer_format(cls, table: Any) -> Any:
        # First, since a newer file's new settings would otherwise read as misspellings.
        if isinstance(found := table.get("format"), int) and found > FORMAT:
            raise ValueError(
                f"this file has format {found}, and this release reads up to {FORMAT}. "
                "Upgrade pbftnet"
            )
        return table

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        members = self.members
        _refuse_repeats("member id", (member.id for member in members))
        _refuse_repeats("key", [*(m.public_key for m in members), *self.clients.values()])
        _refuse_repeats("address", (member.address for member in members))
        _refuse_repeats("account", (m.account.lower() for m in members if m.account))
        # Names that differ only in case would share a key file on macOS.
        _refuse_repeats("client name", (name.casefold() for name in self.clients))
        if self.epoch == 0 and (self.start or self.anchor):
            raise ValueError("start and anchor need an epoch above 0. Export the file again")
        return self
