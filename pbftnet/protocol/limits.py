"""Every bound and pace of the protocol. docs/reference/guarantees.md explains them to users."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB

MAX_VALUE_BYTES = 16 * MIB + 5  # the five are MessagePack's header on 16 MiB of bytes
MAX_DEPTH = 100
MAX_BUNDLE_REQUESTS = 4096
MAX_BUNDLE_BYTES = 18 * MIB
MAX_BATCH_BUNDLES = 1024
MAX_BATCH_BYTES = 20 * MIB
MAX_MESSAGE_BYTES = 40 * MIB
MAX_NOTICE_BYTES = 17 * MIB
MAX_WINDOW = 256
MAX_FETCH_SLOTS = 256
MAX_CLIENTS = 100_000
MAX_RELAYED_QUERY_BYTES = KIB
MAX_CHUNKS = 2**20
MAX_NAME_LENGTH = 256
MAX_TEXT_LENGTH = 4 * KIB
MAX_ATTACHMENT_BYTES = 4 * KIB


@dataclass(frozen=True)
class Limits:
    """Only the simulator changes any but `timeout_s`, to reach rare states in few steps."""

    # These shape the replicated state, so they must be the same at every replica.
    checkpoint_interval: int = 16
    window: int = 64
    snapshot_after_bytes: int = 64 * MIB
    slot_weight_bytes: int = 8 * KIB  # so that many tiny batches also bound the replay time
    chunk_bytes: int = MIB
    sessions_per_client: int = 1024
    session_reply_bytes: int = 16 * MIB
    client_reply_bytes: int = 256 * MIB
    idempotency_keys: int = 100_000
    idempotency_bytes: int = 64 * MIB
    idempotency_s: int = 300
    young_keys: int = 1_000_000
    young_key_bytes: int = 256 * MIB
    ticks_per_batch: int = 1024
    asked_snapshot_bytes_per_s: int = 4 * MIB
    approvals_per_member: int = 16

    # These are each replica's or client's own.
    timeout_s: float = 1.0
    tick_s: float = 0.02
    clock_skew_s: float = 10.0
    pipeline_depth: int = 8
    takes_fast_path: bool = True
    early_batch_bytes: int = 2 * KIB
    batch_bytes: int = MIB
    crowded_bundles: int = 4
    bundle_bytes: int = 512 * KIB
    bundle_requests: int = 1024
    session_bundles: int = 32
    session_bytes: int = 8 * MIB
    pool_bundles: int = 4096
    pool_bytes: int = 64 * MIB
    backlog_slots: int = 4096
    backlog_bytes: int = 32 * MIB
    fetch_bytes: int = 4 * MIB
    fetch_slots: int = MAX_FETCH_SLOTS
    forwarded_weight: int = 4 * MIB
    compared_state_bytes: int = 8 * MIB
    replay_s: float = 30.0
    watches_per_client: int = 16_384
    watch_bytes: int = MIB
    waiting_queries: int = 4096
    validations_per_client: int = 8
    segment_bytes: int = 16 * MIB

    @property
    def status_interval_s(self) -> float:
        return self.timeout_s / 4

    @property
    def nudge_s(self) -> float:
        """How long a client waits for the primary alone."""
        return 0.06 * self.timeout_s

    @property
    def sweep_interval_s(self) -> float:
        return 10 * self.timeout_s

    @property
    def rest_s(self) -> float:
        """How long a replica must have had nothing to execute to count as idle."""
        return 0.1 * self.timeout_s

    def transfer_s(self, size: int) -> float:
        """The time that a slow link is allowed for `size` bytes."""
        return self.timeout_s * size / (8 * MIB)
