"""Cards: the public part of a key, which its owner hands to whoever builds the committee."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import tomlkit
from msgspec import Meta

from pbftnet.admin.bootstrap import founding, refuse_to_overwrite
from pbftnet.config.file import CONFIG_NAME, Config, member_table, write_config
from pbftnet.config.schema import MemberTable, Table, check_client_name, check_hex
from pbftnet.config.toml_files import read_toml, validate_table
from pbftnet.errors import ConfigError
from pbftnet.files import write_atomically
from pbftnet.keys import Key
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.encoding import digest_of
from pbftnet.storage.folder import create_data_folder, has_history, is_used
lazy from pbftnet.history.founding import Inheritance

FORMAT = 1


class ClientCard(NamedTuple):
    """The name and public key under which a client asks to be admitted."""

    name: str
    public_key: bytes


Card = Member | ClientCard


class _ClientTable(Table):
    name: str
    public_key: str

    def __post_init__(self) -> None:
        self.check(name=check_client_name, public_key=check_hex)


class _CardFile(Table):
    format: Annotated[int, Meta(ge=1, le=FORMAT)]
    member: MemberTable | None = None
    client: _ClientTable | None = None

    def __post_init__(self) -> None:
        if (self.member is None) == (self.client is None):
            raise ValueError("a card has one [member] or one [client]. See `pbftnet keygen`")
        if self.member is not None and self.member.listen is not None:
            raise ValueError("`listen` is its operator's own affair. Use `pbftnet node --listen`")


def read_card(path: str | os.PathLike[str]) -> Card:
    """The member or client in a card that `pbftnet keygen` wrote."""
    file = read_toml(path, _CardFile)
    if file.client is not None:
        return ClientCard(file.client.name, bytes.fromhex(file.client.public_key))
    assert file.member is not None
    return file.member.to_member()


def folder_layout(folder: Path) -> Config:
    """Says where keys and data go in a folder that has no committee file yet."""
    return Config(folder / CONFIG_NAME, Committee(bytes(32), ()))


def create_member(folder: Path, id: int, address: str, account: str = "") -> Path:
    """Make a node's key and data folder, and return its card's path. Overwrites nothing."""
    layout, key = folder_layout(folder), Key.generate()
    member = Member(id, key.public_key, address, account)
    key_path, data_path = layout.node_key_path(id), layout.data_path(id)
    path = folder / f"{member.name}.card.toml"
    text = _card_text("member", member_table(member))
    refuse_to_overwrite([key_path, path], [data_path])
    key.save(key_path)
    create_data_folder(data_path, key.public_key)
    write_atomically(path, text, mode=0o644, replace=False)
    return path


def create_client(folder: Path, name: str) -> Path:
    """Make a client's key, and return its card's path. Overwrites nothing."""
    key, key_path = Key.generate(), folder_layout(folder).client_key_path(name)
    path = folder / f"{name}.card.toml"
    text = _card_text("client", {"name": name, "public_key": key.public_key.hex()})
    refuse_to_overwrite([key_path, path])
    key.save(key_path)
    write_atomically(path, text, mode=0o644, replace=False)
    return path


def assemble(
    path: Path,
    cards: Iterable[Card],
    app: str | None = None,
    inheritance: Inheritance | None = None,
) -> Config:
    """Write a new committee's file.

    The same cards always give the same file, so no operator has to trust another's copy.
    `inheritance` is for `assemble --from`.
    """
    distinct = set(cards)
    members = sorted((each for each in distinct if isinstance(each, Member)), key=lambda m: m.id)
    clients = sorted(each for each in distinct if isinstance(each, ClientCard))
    if not members:
        raise ConfigError("none of these cards is a member's. See `pbftnet keygen --id`.")
    _refuse_namesakes(clients)
    id = digest_of("committee", [member.public_key for member in members])
    if inheritance is not None:
        id = digest_of("committee", id, inheritance.digest)
    config = Config(path.absolute(), Committee(id, tuple(members)), dict(clients), app)
    if inheritance is not None:
        refuse_to_overwrite([config.path])
        _refuse_old_keys(config, inheritance)
    with founding(config, inheritance) as config:
        write_config(config)
    return config


def _refuse_old_keys(config: Config, inheritance: Inheritance) -> None:
    """Only a folder that `keygen` has just made proves that its key has promised nothing."""
    former = inheritance.header.system.membership.committee.by_key
    for member in config.committee.members:
        key, folder = config.node_key_path(member.id), config.data_path(member.id)
        is_spent = key.exists() and (not is_used(folder) or has_history(folder))
        if is_spent or member.public_key in former:
            raise ConfigError(
                f"the key of node {member.id} has been used. A new committee needs new keys: run "
                "`pbftnet keygen` in a new folder, and assemble it there."
            )
        if key.exists() and Key.load(key).public_key != member.public_key:
            raise ConfigError(f"{key} is not the key on the card of node {member.id}")


def _refuse_namesakes(clients: Sequence[ClientCard]) -> None:
    keys = dict(clients)
    for name, key in clients:
        if keys[name] != key:
            raise ConfigError(f"two cards name the client {name!r}. Give each its own name.")


def _card_text(kind: str, table: dict[str, object]) -> bytes:
    """Made before the key is saved, so that a mistake leaves no half-made key behind."""
    content = {"format": FORMAT, kind: table}
    validate_table(content, _CardFile, source="cannot make the key")
    return f"# The public part of a pbftnet key. Share it.\n{tomlkit.dumps(content)}".encode()
