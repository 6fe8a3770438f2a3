"""Every bound and pace of the protocol. docs/guarantees.md explains them to users."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB

MAX_VALUE_BYTES = 16 * MIB + 5  # the five are MessagePack's header on 16 MiB of bytes
MAX_DEPTH = 100
MAX_BUNDLE_REQUESTS = 4096
MAX_BUNDLE_BYTES = 18 * MIB
MAX_BATCH_BUNDLES = 1024
MAX_BATCH_BYTES = 20 * MIB
MAX_NAME_LENGTH = 256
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
    approvals_per_member: int = 16

    # These are each replica's or client's own.
    timeout_s: float = 1.0
    tick_s: float = 0.02
    clock_skew_s: float = 10.0
    pipeline_depth: int = 8
    batch_bytes: int = MIB
    crowded_bundles: int = 16
    bundle_bytes: int = 512 * KIB
    bundle_requests: int = 1024
    session_bundles: int = 32
    session_bytes: int = 8 * MIB
    pool_bundles: int = 4096
    pool_bytes: int = 64 * MIB
    backlog_slots: int = 4096
    backlog_bytes: int = 32 * MIB
    fetch_bytes: int = 4 * MIB
    fetch_slots: int = 256
    waiting_queries: int = 4096
    validations_per_client: int = 8
    segment_bytes: int = 16 * MIB

    @property
    def status_interval_s(self) -> float:
        return self.timeout_s / 4

    def transfer_s(self, size: int) -> float:
        """The time that a slow link is allowed for `size` bytes."""
        return self.timeout_s * size / (8 * MIB)
