"""The outcomes of requests with an idempotency key, which a repeat gets instead of running."""

from collections.abc import Iterable

from pbftnet.protocol.execution.sessions import ClientRecord, Remembered, outcome_size
from pbftnet.protocol.limits import Limits


def has_room(record: ClientRecord, limits: Limits) -> bool:
    return (
        len(record.remembered) < limits.young_keys
        and record.remembered_bytes < limits.young_key_bytes
    )


def remember(record: ClientRecord, key: str, remembered: Remembered) -> None:
    record.remembered[key] = remembered
    record.remembered_bytes += outcome_size(remembered.outcome)


def forget_old(records: Iterable[ClientRecord], before_ms: int, limits: Limits) -> None:
    """Past the limits, drop the oldest keys, but none that was used after `before_ms`."""
    for record in records:
        spare, old = len(record.remembered) - limits.idempotency_keys, list[str]()
        for key, remembered in record.remembered.items():
            is_over = len(old) < spare or record.remembered_bytes > limits.idempotency_bytes
            if not is_over or remembered.at_ms > before_ms:
                break
            old.append(key)
            record.remembered_bytes -= outcome_size(remembered.outcome)
        for key in old:
            del record.remembered[key]


def pass_on(former: ClientRecord, heir: ClientRecord) -> None:
    """Give one key's table to the next key of the same name."""
    if heir is not former:
        for key, remembered in former.remembered.items():
            if key not in heir.remembered:
                remember(heir, key, remembered)
        former.remembered, former.remembered_bytes = {}, 0
