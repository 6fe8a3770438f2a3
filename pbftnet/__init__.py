"""Byzantine-fault-tolerant replication for asyncio."""

lazy from pbftnet.admin.bootstrap import found_committee, free_addresses, local_members
lazy from pbftnet.admin.cards import ClientCard, assemble, create_client, create_member, read_card
lazy from pbftnet.admin.reconfigure import approve_change, current_config
lazy from pbftnet.admin.status import CommitteeStatus, survey
lazy from pbftnet.client.blocking import SyncClient, SyncWatch, connect_sync
lazy from pbftnet.client.client import Client, connect
lazy from pbftnet.client.watch import Notice, Watch
lazy from pbftnet.config.file import (
    Config,
    advance_config,
    load_config,
    update_config,
    write_config,
)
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
lazy from pbftnet.files import atomic_file, write_atomically
lazy from pbftnet.key_value import KeyValue
lazy from pbftnet.keys import Key, verify
lazy from pbftnet.loading import load_object
lazy from pbftnet.local.cluster import LocalCluster
lazy from pbftnet.local.supervisor import Child, Supervisor
lazy from pbftnet.node.daemon import Daemon, load_application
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
lazy from pbftnet.protocol.wire.committee import Committee, Member, quorum_size
lazy from pbftnet.protocol.wire.messages import Report
lazy from pbftnet.receipts import OrderedRequest, Receipt, verify_receipt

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
    "CommitteeStatus",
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
    "Supervisor",
    "SyncClient",
    "SyncWatch",
    "TooLarge",
    "ViewEntered",
    "Watch",
    "advance_config",
    "approve_change",
    "assemble",
    "atomic_file",
    "connect",
    "connect_sync",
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
