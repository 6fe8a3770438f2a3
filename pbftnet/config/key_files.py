"""Which of the key files beside a committee file to connect with."""

import os
from pathlib import Path

from pbftnet.config.file import Config
from pbftnet.errors import ConfigError
from pbftnet.protocol.execution.changes import is_client_name


def chosen_key(config: Config, key: str | os.PathLike[str] | None) -> Path:
    if key is not None:
        named = config.client_key_path(str(key))
        is_name = isinstance(key, str) and (is_client_name(key) or named.exists())
        return named if is_name and (named.exists() or not Path(key).exists()) else Path(key)
    return _default_client_key(config)


def status_key(config: Config) -> Path:
    """A key to ask for reports with: a present member's if one is here, or else a client's."""
    # A member's comes first, since the file may still list a client that has been removed.
    for id in (*reversed(config.committee.by_id), *config.nodes):
        if config.node_key_path(id).exists():
            return config.node_key_path(id)
    try:
        return _default_client_key(config)
    except ConfigError:
        raise ConfigError(
            f"members answer only keys that they admit, and {config.folder / 'keys'} holds none. "
            "Name a client's or a node's key file with --key."
        ) from None


def _default_client_key(config: Config) -> Path:
    for name in config.clients:
        if config.client_key_path(name).exists():
            return config.client_key_path(name)
    # A client that was admitted later is not in the founding file.
    keys = (config.folder / "keys").glob("*.key")
    unlisted = [path for path in keys if is_client_name(path.stem)]
    if len(unlisted) == 1:
        return unlisted[0]
    raise ConfigError(
        f"no listed client's key is under {config.folder / 'keys'}. Put one there, or name it "
        "with key= or --key."
    )
