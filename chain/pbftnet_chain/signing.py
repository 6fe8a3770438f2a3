"""secp256k1 on OpenSSL, for everything that touches a private key.

eth-keys would otherwise multiply by the secret in Python, which is slow and leaks it through
timing. Recovering a signer uses public values only, and stays with eth-keys.
"""

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from eth_keys.backends.native.main import NativeECCBackend
from eth_keys.constants import SECPK1_N
from eth_keys.datatypes import PrivateKey, PublicKey, Signature

# Any 32-byte digest passes as SHA-256's, which is also the hash of Ethereum's RFC 6979 nonces.
_ECDSA = ec.ECDSA(utils.Prehashed(hashes.SHA256()), deterministic_signing=True)


class OpenSslBackend(NativeECCBackend):
    def private_key_to_public_key(self, private_key: PrivateKey) -> PublicKey:
        point = (
            _load(private_key)
            .public_key()
            .public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
        )
        return PublicKey(point[1:], backend=self)

    def ecdsa_sign(self, msg_hash: bytes, private_key: PrivateKey) -> Signature:
        r, s = utils.decode_dss_signature(_load(private_key).sign(msg_hash, _ECDSA))
        s = min(s, SECPK1_N - s)  # EIP-2
        # OpenSSL does not say which of the two points over r it used.
        even = Signature(vrs=(0, r, s), backend=self)
        if self.ecdsa_recover(msg_hash, even) == private_key.public_key:
            return even
        return Signature(vrs=(1, r, s), backend=self)


def _load(private_key: PrivateKey) -> ec.EllipticCurvePrivateKey:
    return ec.derive_private_key(int.from_bytes(private_key.to_bytes()), ec.SECP256K1())
