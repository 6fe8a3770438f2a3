"""Batches and their certificates on their way from ordering or catch-up to execution."""

from pbftnet.protocol.limits import Limits
from pbftnet.protocol.wire.bundles import NULL_BATCH, Batch
from pbftnet.protocol.wire.certificates import Certificate
from pbftnet.protocol.wire.records import Archive, StoredBatch


class Backlog:
    def __init__(self, archive: Archive, limits: Limits) -> None:
        self._archive = archive
        self._limits = limits
        self.executed = 0
        self.certificates: dict[int, Certificate] = {}
        self._cached: dict[int, Batch] = {}
        self.waiting_bytes = 0
        self.stored_bytes = self.stored_weight = 0
        """Of all batches since the start."""

    def store(self, sequence: int, batch: Batch) -> None:
        if not self.has_batch(sequence, batch.digest):
            self._archive.append(StoredBatch(sequence, batch.digest, batch))
            self.stored_bytes += batch.size
            self.stored_weight += sum([bundle.weight for bundle in batch.bundles])
        self._uncache(sequence)
        if sequence > self.executed and self.waiting_bytes < self._limits.backlog_bytes:
            self._cached[sequence] = batch
            self.waiting_bytes += batch.size

    def has_batch(self, sequence: int, digest: bytes) -> bool:
        return digest == NULL_BATCH.digest or self._archive.has_batch(sequence, digest)

    def batch(self, sequence: int, digest: bytes) -> Batch | None:
        cached = self._cached.get(sequence, NULL_BATCH)
        if cached.digest == digest:
            return cached
        return NULL_BATCH if digest == NULL_BATCH.digest else self._archive.batch(sequence, digest)

    def decide(self, certificate: Certificate) -> None:
        sequence = certificate.sequence
        known = self.certificates.get(sequence)
        # An epoch's end voids its later slots, so the later epoch's word stands.
        if 0 < sequence - self.executed <= self._limits.backlog_slots and (
            known is None or known.epoch < certificate.epoch
        ):
            self.certificates[sequence] = certificate

    def offer(self, sequence: int, batch: Batch) -> None:
        """Keep a batch that is not being voted on, if it was decided."""
        certificate = self.certificates.get(sequence)
        if certificate is not None and certificate.digest == batch.digest:
            self.store(sequence, batch)

    def next_certificate(self, epoch: int) -> Certificate | None:
        """The certificate of the next slot, if it and its batch are here."""
        certificate = self.certificates.get(self.executed + 1)
        if (
            certificate is not None
            and certificate.epoch == epoch
            and self.has_batch(certificate.sequence, certificate.digest)
        ):
            return certificate
        return None

    def advance(self, executed: int) -> None:
        passed = (
            [executed]
            if executed == self.executed + 1
            else [s for s in (*self.certificates, *self._cached) if s <= executed]
        )
        for sequence in passed:
            self.certificates.pop(sequence, None)
            self._uncache(sequence)
        self.executed = executed

    def _uncache(self, sequence: int) -> None:
        if batch := self._cached.pop(sequence, None):
            self.waiting_bytes -= batch.size
