"""Byzantine-fault-tolerant replication for asyncio."""

from pbftnet.config import Config, load_config, update_config, write_config
from pbftnet.errors import ConfigError, PbftnetError
from pbftnet.files import write_atomically
from pbftnet.keys import Key, verify
from pbftnet.loading import load_object
from pbftnet.protocol.committee import Committee, Member, quorum_size
from pbftnet.toml_files import read_toml, validate_table

__all__ = [
    "Committee",
    "Config",
    "ConfigError",
    "Key",
    "Member",
    "PbftnetError",
    "load_config",
    "load_object",
    "quorum_size",
    "read_toml",
    "update_config",
    "validate_table",
    "verify",
    "write_atomically",
    "write_config",
]
