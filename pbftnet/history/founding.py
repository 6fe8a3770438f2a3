"""A new committee's first snapshot, made from an old committee's last state.

The new one starts in epoch 1. Its file names that snapshot by an anchor, as any newcomer's does.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from pbftnet.protocol.execution.idempotency import shelf_of
from pbftnet.protocol.execution.membership import Membership
from pbftnet.protocol.execution.sessions import ClientRecord
from pbftnet.protocol.execution.snapshots import cut
from pbftnet.protocol.execution.state import Header, encode_header
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.certificates import Certificate, Kind
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.encoding import digest_of, hash_bytes
from pbftnet.protocol.wire.messages import (
    CertifiedSnapshot,
    CheckpointState,
    Manifest,
    StableCheckpoint,
)
from pbftnet.storage.folder import open_data_folder
from pbftnet.storage.store import Store


@dataclass
class Inheritance:
    """An old committee's state. It can be given to one new committee."""

    header: Header
    pieces: Iterator[bytes]
    app: str | None

    @property
    def client_names(self) -> list[str]:
        return sorted(self.header.system.membership.clients.values())

    @property
    def digest(self) -> bytes:
        system = self.header.system
        return digest_of("inheritance", system.membership.committee.id, system.history)

    def bequeath(
        self, committee: Committee, clients: dict[str, bytes], scratch: IO[bytes]
    ) -> FoundingSnapshot:
        header = _new_header(self.header, replace(committee, epoch=1), clients)
        sequence, digests = header.system.sequence, []
        for chunk in cut(encode_header(header), self.pieces, Limits.chunk_bytes):
            scratch.write(chunk)
            digests.append(hash_bytes(chunk))
        manifest = Manifest(sequence, scratch.tell(), tuple(digests))
        state = CheckpointState(header.system.history, sequence, manifest.digest, committee.members)
        unsigned = Certificate(Kind.CHECKPOINT, 0, 0, sequence, state.digest, ())
        return FoundingSnapshot(
            replace(committee, epoch=1, start=sequence, anchor=state.digest),
            CertifiedSnapshot(StableCheckpoint(unsigned, state), manifest),
            scratch,
        )


@dataclass(frozen=True)
class FoundingSnapshot:
    committee: Committee
    snapshot: CertifiedSnapshot
    content: IO[bytes]

    def install(self, folder: Path, member: Member) -> None:
        """Into a data folder that has never been used."""
        sequence = self.snapshot.manifest.sequence
        with open_data_folder(folder, member.public_key) as (disk, mark):
            store = Store(disk, bytes.fromhex(mark.secret), Limits())
            store.recover()
            store.begin_snapshot(sequence)
            self.content.seek(0)
            for chunk in iter(partial(self.content.read, Limits.chunk_bytes), b""):
                store.extend_snapshot(sequence, chunk)
            store.append(self.snapshot)
            store.flush().run()
            store.close()


def _new_header(old: Header, committee: Committee, clients: dict[str, bytes]) -> Header:
    """Sessions end with the old committee. Idempotency keys go to the same names' new keys."""
    former, sequence = old.system.membership, max(1, old.system.sequence)
    names = {key: name for name, key in sorted(clients.items())}
    membership = Membership(committee, names, version=old.system.version)
    heirs = clients | _keys_by_name(committee.members)
    holders = former.last_keys | {name: key for key, name in former.clients.items()}
    records = {}
    for name, key in sorted((holders | _keys_by_name(former.committee.members)).items()):
        record = old.clients.get(key)
        if record is None or not record.remembered:
            continue
        if name not in heirs:
            if name not in holders:
                continue
            heirs[name] = membership.last_keys[name] = shelf_of(name)  # It may yet return.
        records[heirs[name]] = ClientRecord(
            remembered=record.remembered, remembered_bytes=record.remembered_bytes
        )
    system = replace(
        old.system,
        membership=membership,
        sequence=sequence,
        history=digest_of("founded", committee.id, old.system.history),
        urgent_sequence=sequence,
        urgent_ms=0,
    )
    return Header(system, records, old.yielded)


def _keys_by_name(members: Iterable[Member]) -> dict[str, bytes]:
    return {member.name: member.public_key for member in members}
