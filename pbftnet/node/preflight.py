"""What keeps a node from running, found early and put in its operator's words."""

import errno
import socket

from pbftnet.config.file import Config
from pbftnet.errors import ConfigError, DiskFull, PbftnetError, StorageError
from pbftnet.files import shortage
from pbftnet.keys import Key
from pbftnet.p2p.addresses import parse_address
from pbftnet.protocol.execution.application import Application, versions_of
from pbftnet.protocol.execution.snapshots import application_pieces
from pbftnet.protocol.status import ReplicaStatus


class NameNotReady(PbftnetError):
    """The name to listen on does not lead to this host, as is usual for a while after a boot."""

    def __init__(self, text: str, address: str) -> None:
        super().__init__(text)
        self.address = address


def load_node_key(config: Config, id: int) -> Key:
    member = config.nodes.get(id)
    if member is None:
        ids = ", ".join(map(str, config.nodes))
        hint = " A new member needs a file exported since its approval."
        raise ConfigError(
            f"{config.path} has no member {id}. Its ids are {ids}."
            + (hint if config.node_key_path(id).exists() else "")
        )
    key = Key.load(config.node_key_path(id))
    if key.public_key != member.public_key:
        raise ConfigError(
            f"{config.node_key_path(id)} is not the key that {config.path.name} lists for node "
            f"{id}. Put that node's own key there."
        )
    return key


def check_application(app: Application) -> None:
    if not isinstance(app, Application):
        raise ConfigError(f"app must be an instance of a pbftnet.Application subclass, not {app!r}")
    kind = type(app)
    declared = (kind.version, 1 if kind.oldest_version is None else kind.oldest_version)
    if not all(type(each) is int and 0 < each < 2**31 for each in declared) or not versions_of(app):
        raise ConfigError(
            f"{kind.__name__}.version and oldest_version must be whole numbers from 1 up, "
            "with oldest_version no higher than version. They number the application's rules, so "
            "give a class attribute that means something else another name."
        )
    # Otherwise a state that is not a value would stop every node at its first snapshot.
    next(application_pieces(app)[1], None)


def check_origin(config: Config, status: ReplicaStatus) -> None:
    listed, origin = config.committee, status.origin.committee
    known = status.committees.get(listed.epoch)
    if listed.id != origin.id or (known and known.by_key.keys() != listed.by_key.keys()):
        raise ConfigError(
            f"{config.path} names another committee than {config.data_path(status.id)} belongs "
            "to. Restore the file; members change with `pbftnet member`."
        )


def cannot_listen(id: int, address: str, error: OSError) -> PbftnetError:
    if error.errno == errno.EADDRINUSE:
        return ConfigError(
            f"port {parse_address(address).port} is in use, so node {id} cannot listen. "
            "Is it running already? See `pbftnet status`."
        )
    text = (
        f"node {id} cannot listen on {address}: {error.strerror or error}. If that address is not "
        "this host's own, give `--listen /ip4/0.0.0.0/tcp/PORT`, or `listen` in the committee file."
    )
    if parse_address(address).is_name and leads_elsewhere(error):
        return NameNotReady(text, address)
    return shortage(error) or ConfigError(text)


def leads_elsewhere(error: OSError) -> bool:
    return isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL


def cannot_store(error: OSError, config: Config, id: int) -> PbftnetError:
    folder = config.data_path(id)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(
            f"the disk of {folder} is full, so node {id} has stopped. Nothing is lost: make room "
            "and start it again."
        )
    return shortage(error) or StorageError(
        f"node {id} cannot use {folder}: {error.strerror or error}"
    )
