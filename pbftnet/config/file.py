"""The committee file, and where the keys and data beside it are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import tomlkit

from pbftnet.config.schema import DEFAULT_TIMEOUT_S, FORMAT, CommitteeFile, MemberTable
from pbftnet.config.toml_files import parse_toml, read_text, validate_table
from pbftnet.errors import ConfigError
from pbftnet.files import write_atomically
from pbftnet.protocol.wire.committee import Committee, Member

CONFIG_NAME = "pbftnet.toml"


@dataclass(frozen=True)
class Config:
    """A committee file's settings, and where the keys and data beside it are. See `load_config`."""

    path: Path
    committee: Committee
    clients: dict[str, bytes] = field(default_factory=dict)
    """Public keys by name."""
    app: str | None = None
    """The application, as `module:Class`."""
    listen: dict[int, str] = field(default_factory=dict)
    """By member id, where a node listens if not on its advertised address."""
    timeout: float = DEFAULT_TIMEOUT_S
    """The least silence, in seconds, after which a primary is suspected."""
    chain: Mapping[str, Any] | None = None
    """The [chain] table as written; `pbftnet_chain` gives it meaning."""
    observers: tuple[Member, ...] = ()
    """The nodes that follow the committee and have no vote."""

    @property
    def nodes(self) -> dict[int, Member]:
        """Members and observers, by id."""
        return self.committee.by_id | {each.id: each for each in self.observers}

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def is_on_chain(self) -> bool:
        """Whether a meta contract mirrors this committee."""
        return self.chain is not None and "meta" in self.chain

    def node_key_path(self, id: int) -> Path:
        return self.folder / "keys" / f"node-{id}.key"

    def client_key_path(self, name: str) -> Path:
        return self.folder / "keys" / f"{name}.key"

    def data_path(self, id: int) -> Path:
        return self.folder / "data" / str(id)


ConfigSource = Config | str | os.PathLike[str]


def as_config(config: ConfigSource) -> Config:
    return config if isinstance(config, Config) else load_config(config)


def load_config(path: str | os.PathLike[str] = CONFIG_NAME) -> Config:
    """`path` is a committee file, or the folder that holds pbftnet.toml."""
    path = _locate(path)
    table = parse_toml(path)
    # First, since a newer file's new settings would otherwise read as misspellings.
    if isinstance(found := table.get("format"), int) and found > FORMAT:
        raise ConfigError(
            f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade pbftnet."
        )
    file = validate_table(table, CommitteeFile, source=str(path))
    nodes = (*file.members, *file.observers)
    return Config(
        path=path.absolute(),
        committee=Committee(
            id=bytes.fromhex(file.committee),
            members=_in_order(file.members),
            epoch=file.epoch,
            start=file.start,
            anchor=bytes.fromhex(file.anchor or ""),
        ),
        clients={name: bytes.fromhex(key) for name, key in file.clients.items()},
        app=file.app,
        listen={m.id: m.listen for m in nodes if m.listen and m.listen != m.address},
        timeout=file.timeout,
        chain=file.chain,
        observers=_in_order(file.observers),
    )


def _in_order(tables: list[MemberTable]) -> tuple[Member, ...]:
    return tuple(each.to_member() for each in sorted(tables, key=lambda each: each.id))


def write_config(config: Config, *, replace: bool = False) -> None:
    """Write `config.path`, which must not exist unless `replace` is set."""
    committee = config.committee
    document = tomlkit.document()
    document.add(tomlkit.comment("A pbftnet committee. Every node and client needs this file."))
    document.add(tomlkit.comment("It holds only public keys; the private ones are under keys/."))
    document["format"] = FORMAT
    document["committee"] = committee.id.hex()
    if config.app is not None:
        document["app"] = config.app
    timeout = tomlkit.item(config.timeout)
    document["timeout"] = timeout.comment("The least silence, in seconds, that ousts a primary.")
    if committee.epoch:
        document.add(tomlkit.nl())
        document.add(tomlkit.comment("Where these members took over from the ones before."))
        document.update(epoch=committee.epoch, start=committee.start)
        if committee.anchor:
            document["anchor"] = committee.anchor.hex()
    for name, nodes in (("members", committee.members), ("observers", config.observers)):
        if nodes:
            document[name] = [member_table(m, config.listen.get(m.id)) for m in nodes]
    clients = tomlkit.table()
    clients.update({name: key.hex() for name, key in config.clients.items()})
    document["clients"] = clients.comment("Besides the members, only these keys may connect.")
    if config.chain is not None:
        document["chain"] = dict(config.chain)
    _save(config.path, document, replace=replace)


def update_config(
    path: str | os.PathLike[str],
    *,
    accounts: Mapping[int, str] = {},
    chain: Mapping[str, Any] | None = None,
) -> None:
    """Set members' accounts and keys of the [chain] table; comments and other keys are kept."""
    config = load_config(path)
    if unknown := accounts.keys() - config.committee.by_id.keys():
        raise ConfigError(f"{config.path} has no member {min(unknown)}.")
    document = _editable(config.path)
    for table in document["members"]:
        if table["id"] in accounts:
            table["account"] = accounts[table["id"]]
    if chain is not None:
        document.setdefault("chain", tomlkit.table()).update(chain)
    _save(config.path, document, replace=True)


def advance_config(config: Config) -> bool:
    """Bring the file at `config.path` up to `config`'s nodes and clients, keeping the rest.

    Returns whether it changed. A file of a later epoch is left alone.
    """
    old, committee = load_config(config.path), config.committee
    if (old.committee, old.observers, old.clients) == (committee, config.observers, config.clients):
        return False
    if old.committee.id != committee.id or old.committee.epoch > committee.epoch:
        return False
    document = _editable(config.path)
    document.update(epoch=committee.epoch, start=committee.start)
    if committee.anchor:
        document["anchor"] = committee.anchor.hex()
    for name, nodes in (("members", committee.members), ("observers", config.observers)):
        _advance_nodes(document, name, nodes, old)
    clients = document.setdefault("clients", tomlkit.table())
    for name in old.clients.keys() - config.clients.keys():
        del clients[name]
    clients.update({name: key.hex() for name, key in config.clients.items()})
    _save(config.path, document, replace=True)
    return True


def _advance_nodes(document: Any, name: str, nodes: tuple[Member, ...], old: Config) -> None:
    tables, wanted = document.setdefault(name, tomlkit.aot()), {each.id: each for each in nodes}
    listed = {table["id"] for table in tables}
    for id in sorted(wanted.keys() - listed):
        # An observer that has become a member keeps what its operator set.
        tables.append(member_table(old.nodes.get(id, wanted[id]), old.listen.get(id)))
    for position in reversed(range(len(tables))):
        if tables[position]["id"] not in wanted:
            del tables[position]
    if not tables:
        del document[name]


def _editable(path: Path) -> Any:
    return tomlkit.parse(read_text(path).replace("\r\n", "\n"))


def _locate(path: str | os.PathLike[str]) -> Path:
    # Unlike Path's methods, these never raise; reading the file gives the better error.
    found = Path(path, CONFIG_NAME) if os.path.isdir(path) else Path(path)  # noqa: PTH112
    if not os.path.exists(found):  # noqa: PTH110
        raise ConfigError(
            f"cannot find the committee file {found}. "
            "Make one with `pbftnet init`, or name one with --config."
        )
    return found


def member_table(member: Member, listen: str | None = None) -> dict[str, Any]:
    table = {"id": member.id, "public_key": member.public_key.hex(), "address": member.address}
    optional = {"listen": listen, "account": member.account}
    return table | {name: value for name, value in optional.items() if value}


def _save(path: Path, document: tomlkit.TOMLDocument, *, replace: bool) -> None:
    validate_table(document.unwrap(), CommitteeFile, source=f"cannot write {path}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A [chain] table may hold a provider's private URL, for which the owner narrowed the mode.
        mode = path.stat().st_mode & 0o777 if path.exists() else 0o644
        write_atomically(path.resolve(), document.as_string().encode(), mode=mode, replace=replace)
    except FileExistsError as error:
        raise ConfigError(f"{path} exists already. Move it or choose another folder.") from error
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from error
