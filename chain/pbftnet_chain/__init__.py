"""The contracts, the chain client and the model stores. The devnet is in `pbftnet_chain.devnet`."""

import sys
from importlib import import_module

# Importing web3 lifts the recursion limit to 100,000, after which a deeply nested reply from
# a server would overflow the C stack instead of raising RecursionError.
_recursion_limit = sys.getrecursionlimit()
import_module("web3")
sys.setrecursionlimit(_recursion_limit)

# ruff: noqa: E402
from pbftnet_chain.access import discover, open_meta, open_store
from pbftnet_chain.anchoring import anchor, vet_approval
from pbftnet_chain.contracts.eip712 import Award, Fault, Settlement
from pbftnet_chain.contracts.meta import ChainView, Meta, ModelRecord, Role
from pbftnet_chain.contracts.refusals import Refusal
from pbftnet_chain.contracts.reputation import Reputation, reputation_of, running_reputation
from pbftnet_chain.contracts.rounds import (
    Funds,
    KeyFile,
    Phase,
    Reader,
    RoundState,
    RoundStatus,
    SettledRound,
    TrainerAccount,
    Upload,
)
from pbftnet_chain.contracts.task import Task
from pbftnet_chain.deployment import deploy, local_member_keys
from pbftnet_chain.errors import (
    ChainError,
    ChainUnavailable,
    FileInvalid,
    FileUnavailable,
    OutOfFunds,
    Reverted,
    RpcError,
    StoreError,
    Unconfirmed,
)
from pbftnet_chain.evm.client import Chain, open_chain
from pbftnet_chain.evm.transactions import Receipt
from pbftnet_chain.keys import (
    ChainKey,
    PasswordNeeded,
    create_key,
    load_member_key,
    member_key_path,
    recover,
)
from pbftnet_chain.publishing import publish_task, read_model_file, read_task_file
from pbftnet_chain.retrying import retry_forever
from pbftnet_chain.settings import ChainSettings
from pbftnet_chain.stores.cid import cid_of
from pbftnet_chain.stores.locations import store_at
from pbftnet_chain.stores.stores import MAX_FILE_BYTES, ModelStore
from pbftnet_chain.task_settings import MAX_TRAINERS, RULE_VERSIONS, TaskSettings
from pbftnet_chain.units import ONE, format_amount, parse_address, parse_amount, to_fixed

__all__ = [
    "MAX_FILE_BYTES",
    "MAX_TRAINERS",
    "ONE",
    "RULE_VERSIONS",
    "Award",
    "Chain",
    "ChainError",
    "ChainKey",
    "ChainSettings",
    "ChainUnavailable",
    "ChainView",
    "Fault",
    "FileInvalid",
    "FileUnavailable",
    "Funds",
    "KeyFile",
    "Meta",
    "ModelRecord",
    "ModelStore",
    "OutOfFunds",
    "PasswordNeeded",
    "Phase",
    "Reader",
    "Receipt",
    "Refusal",
    "Reputation",
    "Reverted",
    "Role",
    "RoundState",
    "RoundStatus",
    "RpcError",
    "SettledRound",
    "Settlement",
    "StoreError",
    "Task",
    "TaskSettings",
    "TrainerAccount",
    "Unconfirmed",
    "Upload",
    "anchor",
    "cid_of",
    "create_key",
    "deploy",
    "discover",
    "format_amount",
    "load_member_key",
    "local_member_keys",
    "member_key_path",
    "open_chain",
    "open_meta",
    "open_store",
    "parse_address",
    "parse_amount",
    "publish_task",
    "read_model_file",
    "read_task_file",
    "recover",
    "reputation_of",
    "retry_forever",
    "running_reputation",
    "store_at",
    "to_fixed",
    "vet_approval",
]
