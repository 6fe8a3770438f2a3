"""Byzantine-fault-tolerant replication for asyncio."""

from pbftnet.errors import ConfigError, PbftnetError
from pbftnet.protocol.committee import Committee, Member, quorum_size

__all__ = ["Committee", "ConfigError", "Member", "PbftnetError", "quorum_size"]
