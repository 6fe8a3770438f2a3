"""libp2p's Noise XX handshake, and the encrypted records that follow it."""

from collections.abc import Callable
from struct import Struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from noise.connection import Keypair, NoiseConnection
from noise.exceptions import NoiseValueError

from pbftnet.errors import ProtocolError
from pbftnet.p2p.framing import Steps, take
from pbftnet.p2p.identity import Identity
from pbftnet.p2p.multistream import Write

PROTOCOL = "/noise"
SUITE = b"Noise_XX_25519_ChaChaPoly_SHA256"
MAX_PLAINTEXT_BYTES = 65535 - 16
MAX_HANDSHAKE_BYTES = 8192

_nonce = Struct("<4xQ").pack
_length = Struct(">H").pack


class Records:
    """Both directions of an established session. noiseprotocol's own path is far slower."""

    __slots__ = ("_decrypt", "_encrypt", "_received", "_sent", "_tail")

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._encrypt = ChaCha20Poly1305(sending_key).encrypt
        self._decrypt = ChaCha20Poly1305(receiving_key).decrypt
        self._sent = self._received = 0
        self._tail = b""

    def seal(self, plaintext: bytes) -> bytes:
        """One record, of at most MAX_PLAINTEXT_BYTES."""
        ciphertext = self._encrypt(_nonce(self._sent), plaintext, None)
        self._sent += 1
        return _length(len(ciphertext)) + ciphertext

    def open(self, data: bytes) -> list[bytes]:
        """The plaintext of each record that `data` completes."""
        data = self._tail + data
        at, end = 0, len(data)
        # Copying a small record costs less than making a view of it.
        source = data if end < 4096 else memoryview(data)
        plaintexts = []
        try:
            while at + 2 <= end and (stop := at + 2 + (data[at] << 8 | data[at + 1])) <= end:
                plaintexts.append(
                    self._decrypt(_nonce(self._received), source[at + 2 : stop], None)
                )
                self._received += 1
                at = stop
        except InvalidTag:
            raise ProtocolError("a record failed authentication") from None
        self._tail = data[at:]
        return plaintexts


def shake_hands(
    inbox: bytearray,
    write: Write,
    identity: Identity,
    *,
    initiator: bool,
    admit: Callable[[bytes], bool],
) -> Steps[Records | None]:
    """Returns None if `admit` refuses the peer's key; an initiator has then not shown its own."""
    noise = NoiseConnection.from_name(SUITE)
    noise.set_keypair_from_private_bytes(Keypair.STATIC, identity.noise_secret)
    if initiator:
        noise.set_as_initiator()
    else:
        noise.set_as_responder()
    noise.start_handshake()
    state = noise.noise_protocol.handshake_state  # The library drops it after the last message.

    def send(payload: bytes) -> None:
        message = noise.write_message(payload)
        write(_length(len(message)) + bytes(message))

    def receive() -> Steps[bytes]:
        size = int.from_bytes((yield from take(inbox, 2)))
        if size > MAX_HANDSHAKE_BYTES:
            raise ProtocolError("a handshake message is too large")
        return bytes(noise.read_message((yield from take(inbox, size))))

    try:
        if initiator:
            send(b"")
        else:
            yield from receive()
            send(identity.handshake_payload)
        payload = yield from receive()
        if not admit(identity.authenticate(payload, state.rs.public_bytes)):
            return None
        if initiator:
            send(identity.handshake_payload)
    except (InvalidTag, NoiseValueError, ValueError) as error:
        raise ProtocolError("the Noise handshake failed") from error
    done = noise.noise_protocol
    return Records(done.cipher_state_encrypt.k, done.cipher_state_decrypt.k)
