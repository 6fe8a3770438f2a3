"""The outcomes of requests with an idempotency key, which a repeat gets instead of running."""

from collections.abc import Iterable

from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.sessions import ClientRecord, Remembered, outcome_size
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.encoding import digest_of


def has_room(record: ClientRecord, limits: Limits) -> bool:
    return (
        len(record.remembered) < limits.young_keys
        and record.remembered_bytes < limits.young_key_bytes
    )


def remember(record: ClientRecord, key: str, remembered: Remembered) -> None:
    record.remembered[key] = remembered
    record.remembered_bytes += _size(key, remembered)


def forget_old(records: Iterable[ClientRecord], before_ms: int, limits: Limits) -> None:
    """Past the limits, drop the oldest keys, but none that was used after `before_ms`."""
    most_keys, most_bytes = limits.idempotency_keys, limits.idempotency_bytes
    for record in records:
        if len(record.remembered) <= most_keys and record.remembered_bytes <= most_bytes:
            continue
        spare, old = len(record.remembered) - most_keys, list[str]()
        for key, remembered in record.remembered.items():
            is_over = len(old) < spare or record.remembered_bytes > most_bytes
            if not is_over or remembered.at_ms > before_ms:
                break
            old.append(key)
            record.remembered_bytes -= _size(key, remembered)
        for key in old:
            del record.remembered[key]


def follow_names(
    records: dict[bytes, ClientRecord], former: dict[bytes, str], membership: Membership
) -> None:
    """After a change of clients, give each name's idempotency keys to the key that has it now."""
    for key, name in former.items():
        if membership.clients.get(key) != name and (record := records.get(key)):
            shelf = membership.last_keys[name] = shelf_of(name)
            _pass_on(record, records.setdefault(shelf, ClientRecord()))
    for key, name in membership.clients.items():
        if name in membership.last_keys:
            shelved = records[membership.last_keys.pop(name)]
            _pass_on(shelved, records.setdefault(key, ClientRecord()))


def shelf_of(name: str) -> bytes:
    """Where a removed client's keys wait: not under its own key, which may get another name."""
    return digest_of("removed client", name)


def _pass_on(former: ClientRecord, heir: ClientRecord) -> None:
    table = former.remembered, former.remembered_bytes
    former.remembered, former.remembered_bytes = {}, 0
    heir.remembered, heir.remembered_bytes = table


def _size(key: str, remembered: Remembered) -> int:
    """Format 1, whose entries have no time, did not count the key."""
    return outcome_size(remembered.outcome) + (len(key.encode()) if remembered.at_ms else 0)
