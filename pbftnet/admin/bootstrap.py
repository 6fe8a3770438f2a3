"""Making the keys, data folders and file of a new committee on one host."""

import os
import secrets
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
lazy from tempfile import TemporaryFile

from pbftnet.config.file import CONFIG_NAME, Config, write_config
from pbftnet.config.schema import check_member_address
from pbftnet.errors import ConfigError, StorageError
from pbftnet.keys import Key
from pbftnet.protocol.wire.committee import MAX_MEMBERS, Committee, Member
from pbftnet.storage.folder import create_data_folder, is_used
lazy from pbftnet.history.founding import Inheritance

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7400


def consecutive_addresses(host: str, first_port: int, count: int) -> list[str]:
    """`host` is an IP address or a DNS name."""
    if not 0 < first_port <= 2**16 - count:
        raise ConfigError(f"ports run from 1 to 65535, so {count} cannot start at {first_port}")
    try:
        kind = f"ip{ip_address(host).version}"
    except ValueError:
        kind = "dns"
    return [check_member_address(f"/{kind}/{host}/tcp/{first_port + i}") for i in range(count)]


def local_members(config: Config) -> list[int]:
    """The ids of the members whose keys are beside the committee file; at least one."""
    if ids := [id for id in config.committee.by_id if config.node_key_path(id).exists()]:
        return ids
    raise ConfigError(
        f"no member's key is under {config.folder / 'keys'}. Run this in an operator's folder."
    )


def local_nodes(config: Config) -> list[int]:
    """As `local_members`, with observers too."""
    ids = [id for id in config.nodes if config.node_key_path(id).exists()]
    return ids or local_members(config)


def free_addresses(count: int) -> list[str]:
    """Loopback addresses that are free now, below the ports that outgoing connections take."""
    addresses: list[str] = []
    with ExitStack() as sockets:
        while len(addresses) < count:
            port = 10_000 + secrets.randbelow(22_000)
            probe = sockets.enter_context(socket.socket())
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
            addresses.append(f"/ip4/{LOOPBACK}/tcp/{port}")
    return addresses


def refuse_to_overwrite(files: Iterable[Path], data_folders: Iterable[Path] = ()) -> None:
    for path in (*filter(os.path.lexists, files), *filter(is_used, data_folders)):
        raise ConfigError(
            f"{path} exists, and is never overwritten. Choose another name or folder."
        )


@contextmanager
def founding(config: Config, inheritance: Inheritance | None) -> Iterator[Config]:
    """Gives the committee's file as it is to be written. The block makes the data folders.

    Those that are here then get the inherited state, which has been read whole before the block.
    """
    if inheritance is None:
        yield config
        return
    # Beside the data folders, since /tmp may be too small.
    nearest = next(each for each in config.path.parents if each.exists())
    try:
        with TemporaryFile(dir=nearest) as scratch:
            snapshot = inheritance.bequeath(config.committee, config.clients, scratch)
            yield replace(config, committee=snapshot.committee)
            for member in config.committee.members:
                if config.node_key_path(member.id).exists():
                    snapshot.install(config.data_path(member.id), member)
    except OSError as error:
        raise StorageError(
            f"cannot write the state in {config.folder}: {error.strerror}. Mend that, and found "
            "the committee again with new keys, in a new folder."
        ) from None


def found_committee(
    folder: str | os.PathLike[str],
    nodes: int = 4,
    *,
    addresses: Sequence[str] | None = None,
    clients: Sequence[str] = ("client",),
    app: str | None = None,
    inheritance: Inheritance | None = None,
) -> Config:
    """Write a committee file, keys and data folders. Nothing that exists is overwritten.

    Without `addresses`, the nodes get free ports on loopback. `inheritance` is for `init --from`.
    """
    if not 1 <= nodes <= MAX_MEMBERS:
        raise ConfigError(f"a committee has 1 to {MAX_MEMBERS} members, not {nodes}")
    node_keys = [Key.generate() for _ in range(nodes)]
    client_keys = {name: Key.generate() for name in clients}
    listed = zip(node_keys, addresses or free_addresses(nodes), strict=True)
    members = tuple(Member(id, key.public_key, address) for id, (key, address) in enumerate(listed))
    config = Config(
        Path(folder, CONFIG_NAME).absolute(),
        Committee(secrets.token_bytes(32), members),
        {name: key.public_key for name, key in client_keys.items()},
        app,
    )
    keys = {config.node_key_path(id): key for id, key in enumerate(node_keys)}
    keys |= {config.client_key_path(name): key for name, key in client_keys.items()}
    refuse_to_overwrite([config.path, *keys], map(config.data_path, range(nodes)))
    with founding(config, inheritance) as config:
        write_config(config)
        for path, key in keys.items():
            key.save(path)
        for member in members:
            create_data_folder(config.data_path(member.id), member.public_key)
    return config
