"""Encryption for one certificate's key, and for the two ends of a conversation."""

from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fogorch.core.errors import ProtocolError
from fogorch.core.identity import CURVE, Key, new_key, to_point

_POINT_BYTES, _KEY_BYTES, _NONCE_BYTES = 33, 32, 12


class Cipher:
    """AES-GCM, for one direction. Messages are numbered, so none can be dropped, repeated or reordered.

    A key must never be given to two ciphers that encrypt different things.
    """

    def __init__(self, key: bytes) -> None:
        if len(key) != _KEY_BYTES:
            raise ProtocolError("that is no key")
        self._aes, self._numbers = AESGCM(key), count()

    def encrypt(self, data: bytes) -> bytes:
        return self._aes.encrypt(next(self._numbers).to_bytes(_NONCE_BYTES), data, None)

    def decrypt(self, data: bytes) -> bytes:
        try:
            return self._aes.decrypt(next(self._numbers).to_bytes(_NONCE_BYTES), data, None)
        except InvalidTag:
            raise ProtocolError("encrypted data was altered, or is meant for another key") from None


def agree(own: Key, point: bytes, purpose: str) -> Cipher:
    """The holder of `point`'s key gets the same from the point of `own`."""
    try:
        shared = own.exchange(ec.ECDH(), ec.EllipticCurvePublicKey.from_encoded_point(CURVE, point))
    except ValueError:
        raise ProtocolError("that is no public key") from None
    points = b"".join(sorted((to_point(own.public_key()), point)))
    return Cipher(HKDF(hashes.SHA256(), _KEY_BYTES, points, f"fogorch/1 {purpose}".encode()).derive(shared))


def seal(data: bytes, reader: ec.EllipticCurvePublicKey, purpose: str) -> bytes:
    once = new_key()
    return to_point(once.public_key()) + agree(once, to_point(reader), purpose).encrypt(data)


def unseal(sealed: bytes, key: Key, purpose: str) -> bytes:
    return agree(key, sealed[:_POINT_BYTES], purpose).decrypt(sealed[_POINT_BYTES:])
