"""Byzantine-fault-tolerant replication for asyncio."""

from pbftnet.cards import ClientCard, assemble, create_client, create_member, read_card
from pbftnet.changes import approve_change, current_config
from pbftnet.client import Client, connect
from pbftnet.config import Config, advance_config, load_config, update_config, write_config
from pbftnet.daemon import Daemon, load_application
from pbftnet.errors import (
    ApplicationError,
    Compacted,
    ConfigError,
    DiskFull,
    Diverged,
    InvalidReceipt,
    NotEndorsed,
    OutcomeUnknown,
    PbftnetError,
    Refused,
    Reject,
    StorageError,
    TooLarge,
)
from pbftnet.files import write_atomically
from pbftnet.founding import found_committee, free_addresses, local_members
from pbftnet.key_value import KeyValue
from pbftnet.keys import Key, verify
from pbftnet.loading import load_object
from pbftnet.local_cluster import LocalCluster
from pbftnet.node import Node, serve
from pbftnet.protocol.application import Application, Context
from pbftnet.protocol.certificates import Certificate
from pbftnet.protocol.committee import Committee, Member, quorum_size
from pbftnet.protocol.events import (
    EpochStarted,
    Equivocated,
    Event,
    Executed,
    ExecutedRequest,
    Restored,
    ViewEntered,
)
from pbftnet.protocol.membership import Approval, Change, Handover
from pbftnet.protocol.messages import Report
from pbftnet.receipts import OrderedRequest, Receipt, verify_receipt
from pbftnet.supervisor import Child, Supervisor
from pbftnet.surveys import Survey, survey
from pbftnet.toml_files import read_toml, validate_table

__all__ = [
    "Application",
    "ApplicationError",
    "Approval",
    "Certificate",
    "Change",
    "Child",
    "Client",
    "ClientCard",
    "Committee",
    "Compacted",
    "Config",
    "ConfigError",
    "Context",
    "Daemon",
    "DiskFull",
    "Diverged",
    "EpochStarted",
    "Equivocated",
    "Event",
    "Executed",
    "ExecutedRequest",
    "Handover",
    "InvalidReceipt",
    "Key",
    "KeyValue",
    "LocalCluster",
    "Member",
    "Node",
    "NotEndorsed",
    "OrderedRequest",
    "OutcomeUnknown",
    "PbftnetError",
    "Receipt",
    "Refused",
    "Reject",
    "Report",
    "Restored",
    "StorageError",
    "Supervisor",
    "Survey",
    "TooLarge",
    "ViewEntered",
    "advance_config",
    "approve_change",
    "assemble",
    "connect",
    "create_client",
    "create_member",
    "current_config",
    "found_committee",
    "free_addresses",
    "load_application",
    "load_config",
    "load_object",
    "local_members",
    "quorum_size",
    "read_card",
    "read_toml",
    "serve",
    "survey",
    "update_config",
    "validate_table",
    "verify",
    "verify_receipt",
    "write_atomically",
    "write_config",
]
