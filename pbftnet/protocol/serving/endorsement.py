"""Endorsing requests that the application must validate, outside any slot and any timer."""

from pbftnet.errors import ProtocolError
from pbftnet.protocol.limits import Limits
from pbftnet.protocol.outbox import Outbox, Validation
from pbftnet.protocol.wire.bundles import Caller, Mode, endorsed_digest
from pbftnet.protocol.wire.certificates import Notary
from pbftnet.protocol.wire.messages import Declined, Endorse, Endorsement
from pbftnet.protocol.wire.values import decode_values

_REMEMBERED_PASSES = 1024


class Endorser:
    def __init__(self, limits: Limits, outbox: Outbox) -> None:
        self._limits = limits
        self._outbox = outbox
        self._running: dict[bytes, Validation] = {}
        self._passed: dict[tuple[int, bytes], None] = {}
        """By epoch, since a change of members is judged against the present ones."""

    def on_request(self, notary: Notary, caller: Caller, message: Endorse) -> None:
        client, epoch = caller[0], notary.committee.epoch
        digest = endorsed_digest(client, message.mode, message.body)
        if message.mode is Mode.APPROVE and client not in notary.committee.by_key:
            self._outbox.send(caller, Declined(epoch, digest))
            return
        if (epoch, digest) in self._passed:
            self._outbox.send(caller, notary.sign(Endorsement, 0, 0, digest))
            return
        job = self._running.get(digest)
        if job is None:
            running = sum(each.client == client for each in self._running.values())
            if running >= self._limits.validations_per_client:
                return
            try:
                [request] = decode_values(message.body, 1)
            except ValueError:
                raise ProtocolError("a request to endorse is not a value") from None
            job = self._running[digest] = Validation(client, message.mode, request, digest, epoch)
            self._outbox.news.append(job)
        if len(job.asked_by) < self._limits.sessions_per_client:
            job.asked_by[caller] = None

    def on_validated(self, notary: Notary | None, job: Validation, passed: bool) -> None:
        """`notary` is None where this replica has lost its vote meanwhile."""
        del self._running[job.digest]
        if notary is None or notary.committee.epoch != job.epoch:
            return
        if passed:
            self._passed[job.epoch, job.digest] = None
            if len(self._passed) > _REMEMBERED_PASSES:
                del self._passed[next(iter(self._passed))]
        declined = Declined(notary.committee.epoch, job.digest)
        verdict = notary.sign(Endorsement, 0, 0, job.digest) if passed else declined
        for caller in job.asked_by:
            self._outbox.send(caller, verdict)
