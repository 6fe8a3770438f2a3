"""Byzantine-fault-tolerant replication for asyncio."""

lazy from pbftnet.admin.bootstrap import found_committee
lazy from pbftnet.client.blocking import SyncClient, SyncWatch, connect_sync
lazy from pbftnet.client.client import Client, connect
lazy from pbftnet.client.watch import Notice, Watch
lazy from pbftnet.config.file import Config, load_config, update_config
lazy from pbftnet.config.toml_files import read_toml, validate_table
lazy from pbftnet.errors import (
    ApplicationError,
    Compacted,
    ConfigError,
    DiskFull,
    Diverged,
    InvalidReceipt,
    LocalFailure,
    NotEndorsed,
    OutcomeUnknown,
    PbftnetError,
    Refused,
    Reject,
    StorageError,
    TooLarge,
)
lazy from pbftnet.files import write_atomically
lazy from pbftnet.key_value import KeyValue
lazy from pbftnet.keys import Key
lazy from pbftnet.local.cluster import LocalCluster
lazy from pbftnet.node.node import Node, serve
lazy from pbftnet.protocol.events import (
    EpochStarted,
    Equivocated,
    Event,
    Executed,
    ExecutedRequest,
    Restored,
    ViewEntered,
)
lazy from pbftnet.protocol.execution.application import Application, Context, Frozen
lazy from pbftnet.protocol.execution.changes import Approval, Change, Handover
lazy from pbftnet.protocol.wire.certificates import Certificate
lazy from pbftnet.protocol.wire.committee import Committee, Member
lazy from pbftnet.protocol.wire.messages import Report
lazy from pbftnet.receipts import OrderedRequest, Receipt, verify_receipt

__all__ = [
    "Application",
    "ApplicationError",
    "Approval",
    "Certificate",
    "Change",
    "Client",
    "Committee",
    "Compacted",
    "Config",
    "ConfigError",
    "Context",
    "DiskFull",
    "Diverged",
    "EpochStarted",
    "Equivocated",
    "Event",
    "Executed",
    "ExecutedRequest",
    "Frozen",
    "Handover",
    "InvalidReceipt",
    "Key",
    "KeyValue",
    "LocalCluster",
    "LocalFailure",
    "Member",
    "Node",
    "NotEndorsed",
    "Notice",
    "OrderedRequest",
    "OutcomeUnknown",
    "PbftnetError",
    "Receipt",
    "Refused",
    "Reject",
    "Report",
    "Restored",
    "StorageError",
    "SyncClient",
    "SyncWatch",
    "TooLarge",
    "ViewEntered",
    "Watch",
    "connect",
    "connect_sync",
    "found_committee",
    "load_config",
    "read_toml",
    "serve",
    "update_config",
    "validate_table",
    "verify_receipt",
    "write_atomically",
]
