"""A portable proof that the committee ordered a batch, checked with its committee file alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from pbftnet.config.file import ConfigSource, as_config
from pbftnet.errors import InvalidReceipt
from pbftnet.keys import Key, signer_of
from pbftnet.protocol.events import Executed
from pbftnet.protocol.wire.bundles import Batch, Mode, is_decided
from pbftnet.protocol.wire.certificates import Certificate, Signer
from pbftnet.protocol.wire.encoding import Wire, encode
from pbftnet.protocol.wire.epochs import Epochs
from pbftnet.protocol.wire.messages import StableCheckpoint
from pbftnet.protocol.wire.values import decode_values

_HEADER = b"pbftnet/receipt/1\n"


class _Proof(Wire):
    certificate: Certificate
    batch: Batch
    checkpoints: tuple[StableCheckpoint, ...]
    """Those that ended each epoch, oldest first, and then the latest one."""


_decode: Callable[[bytes], _Proof] = msgspec.msgpack.Decoder(_Proof).decode


class OrderedRequest(NamedTuple):
    """A request in a receipt, with the key that signed it."""

    client_key: bytes
    request: Any


@dataclass(frozen=True)
class Receipt:
    """What a quorum signed. It does not say what the application made of each request."""

    epoch: int
    sequence: int
    timestamp: float
    """The primary's proposal, in seconds."""
    signers: tuple[int, ...]
    requests: list[OrderedRequest]
    is_final: bool
    """Whether a later checkpoint proves that no change of members voided this slot."""


def write_receipt(event: Executed, known: list[StableCheckpoint]) -> bytes:
    epoch = event.certificate.epoch
    by_epoch = {each.certificate.epoch: each for each in known if each.certificate.epoch <= epoch}
    # Tags mean something only to the members, and nothing certifies them.
    batch = replace(event.batch, bundles=tuple(replace(b, tags=b"") for b in event.batch.bundles))
    return _HEADER + encode(_Proof(event.certificate, batch, tuple(by_epoch.values())))


def verify_receipt(data: bytes, config: ConfigSource) -> Receipt:
    """Check the bytes of `node.receipt(event)`, offline, or raise `InvalidReceipt`.

    The committee file is of the receipt's epoch or an earlier one.
    """
    proof, committee = _read(data), as_config(config).committee
    certificate, batch = proof.certificate, proof.batch
    signer = signer_of(Key.generate())
    epochs = Epochs(committee, signer)
    reached = ended = 0
    for stable in proof.checkpoints:
        if stable.certificate.epoch == epochs.current.epoch:
            if not epochs.is_signed(stable):
                raise InvalidReceipt("a checkpoint in the receipt is not signed by this committee")
            if stable.certificate.epoch == certificate.epoch:
                reached, ended = stable.sequence, bool(stable.state.successor)
            epochs.follow(stable)
    notary = epochs.notaries.get(certificate.epoch)
    if notary is None:
        raise InvalidReceipt(
            f"the receipt is of epoch {certificate.epoch}, to which nothing in it leads from the "
            f"committee file's epoch {committee.epoch}. Use a file of epoch {certificate.epoch}."
        )
    if batch.digest != certificate.digest:
        raise InvalidReceipt("the receipt's requests are not those that the committee signed")
    if not is_decided(batch, certificate, notary):
        raise InvalidReceipt("the receipt is not signed by a quorum of this committee")
    if ended and certificate.sequence > reached:
        raise InvalidReceipt("a change of members voided the receipt's slot")
    return Receipt(
        certificate.epoch,
        certificate.sequence,
        batch.timestamp_ms / 1000,
        tuple(sorted(id for id, _ in certificate.signatures)),
        _requests(batch, committee.id, signer),
        is_final=certificate.sequence <= reached,
    )


def _read(data: bytes) -> _Proof:
    if not data.startswith(_HEADER):
        raise InvalidReceipt("this is not a receipt, or it needs a newer pbftnet")
    try:
        return _decode(data[len(_HEADER) :])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidReceipt(f"the receipt is damaged: {error}") from None


def _requests(batch: Batch, committee: bytes, signer: Signer) -> list[OrderedRequest]:
    requests = []
    for bundle in batch.bundles:
        # A faulty client and a faulty primary together can have an unsigned bundle ordered.
        if not bundle.is_authentic(committee, signer):
            continue
        try:
            values = decode_values(bundle.body, bundle.count) if bundle.mode is Mode.EXECUTE else []
        except ValueError:
            continue  # The replicas refused it too.
        requests += [OrderedRequest(bundle.client, value) for value in values]
    return requests
