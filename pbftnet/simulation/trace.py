"""One readable line for a message."""

from msgspec.structs import asdict

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Bundle
from pbftnet.protocol.wire.certificates import Vote
from pbftnet.protocol.wire.encoding import Wire


def describe(message: Wire) -> str:
    name = type(message).__name__
    vote = message.prepare if isinstance(message, m.PrePrepare) else message
    if isinstance(vote, Vote):
        where = f"epoch {vote.epoch} view {vote.view} sequence {vote.sequence}"
        text = f"{name} {where} digest {vote.digest[:3].hex()}"
        if isinstance(message, m.PrePrepare):
            return f"{text} [{', '.join(map(_numbers, message.batch.bundles))}]"
        if isinstance(message, m.ViewChange):
            return f"{text} prepared {[(c.sequence, c.view) for c in message.prepared]}"
        return text
    if isinstance(message, Bundle | m.Forward):
        return f"{name} {_numbers(message if isinstance(message, Bundle) else message.bundle)}"
    if isinstance(message, m.Decisions):
        return f"{name} {[certificate.sequence for certificate, _ in message.decisions]}"
    if isinstance(message, m.StableCheckpoint):
        return f"{name} epoch {message.certificate.epoch} sequence {message.sequence}"
    if isinstance(message, m.CertifiedSnapshot):
        return f"{name} sequence {message.manifest.sequence}"
    numbers = (
        f"{field} {value}"
        for field, value in asdict(message).items()
        if isinstance(value, int) and not field.endswith("_us")
    )
    return " ".join([name, *numbers])


def _numbers(bundle: Bundle) -> str:
    label = bundle.session.rstrip(b"\0").decode(errors="replace")
    return f"{label}#{bundle.first}+{bundle.count}"
