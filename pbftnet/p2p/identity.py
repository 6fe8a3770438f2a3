"""Who a host is, and how it proves that to its peers."""

import os
from collections.abc import Iterable
lazy from importlib.metadata import version

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from google.protobuf.message import DecodeError
lazy from multiaddr import Multiaddr

from pbftnet.errors import ProtocolError
from pbftnet.keys import Key, verify
from pbftnet.p2p.protobufs import ED25519, Identify, NoiseHandshakePayload, PublicKey

SIGNED_PREFIX = b"noise-libp2p-static-key:"


class Identity:
    """A host's long-lived key, and the Noise key that it vouches for while this process lives."""

    def __init__(self, key: Key) -> None:
        self.noise_secret = os.urandom(32)
        noise_key = X25519PrivateKey.from_private_bytes(self.noise_secret).public_key()
        self._key = PublicKey(key_type=ED25519, data=key.public_key).SerializeToString()
        self.handshake_payload: bytes = NoiseHandshakePayload(
            identity_key=self._key,
            identity_sig=key.sign(SIGNED_PREFIX + noise_key.public_bytes_raw()),
        ).SerializeToString()

    @staticmethod
    def authenticate(handshake_payload: bytes, noise_key: bytes) -> bytes:
        """The Ed25519 key that vouches for the peer's Noise key."""
        try:
            payload = NoiseHandshakePayload.FromString(handshake_payload)
            key = PublicKey.FromString(payload.identity_key)
        except DecodeError as error:
            raise ProtocolError("the handshake payload is malformed") from error
        if key.key_type != ED25519:
            raise ProtocolError("the peer's key is not Ed25519")
        if not verify(key.data, SIGNED_PREFIX + noise_key, payload.identity_sig):
            raise ProtocolError("the handshake's signature is wrong")
        return bytes(key.data)

    def describe(self, addresses: Iterable[str], protocols: Iterable[str], seen_at: str) -> bytes:
        """The answer to identify."""
        answer: bytes = Identify(
            protocol_version="ipfs/0.1.0",
            agent_version=f"pbftnet/{version('pbftnet')}",
            public_key=self._key,
            listen_addrs=[Multiaddr(address).to_bytes() for address in addresses],
            observed_addr=Multiaddr(seen_at).to_bytes(),
            protocols=protocols,
        ).SerializeToString()
        return answer
