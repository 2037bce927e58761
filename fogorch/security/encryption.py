"""Encryption for one certificate's key, and for the two ends of a conversation."""

from contextlib import suppress
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fogorch.errors import ProtocolError
from fogorch.security.identity import (
    Authority,
    Credentials,
    Key,
    from_point,
    key_from_pem,
    key_to_pem,
    new_key,
    to_point,
)
from fogorch.security.signing import Trust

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
    shared = own.exchange(ec.ECDH(), from_point(point))
    points = b"".join(sorted((to_point(own.public_key()), point)))
    return Cipher(HKDF(hashes.SHA256(), _KEY_BYTES, points, f"fogorch/1 {purpose}".encode()).derive(shared))


def seal(data: bytes, reader: ec.EllipticCurvePublicKey, purpose: str) -> bytes:
    once = new_key()
    return to_point(once.public_key()) + agree(once, to_point(reader), purpose).encrypt(data)


def unseal(sealed: bytes, key: Key, purpose: str) -> bytes:
    return agree(key, sealed[:_POINT_BYTES], purpose).decrypt(sealed[_POINT_BYTES:])


def sealed_authority(authority: Authority, reader: ec.EllipticCurvePublicKey) -> bytes:
    return seal(key_to_pem(authority.key).encode(), reader, "authority")


def unsealed_authority(sealed: bytes, credentials: Credentials, trust: Trust) -> Authority:
    """Anyone can seal, so what comes out is checked."""
    with suppress(ValueError):
        key = key_from_pem(unseal(sealed, credentials.key, "authority").decode())
        if trust.is_newest(authority := Authority(credentials.authority, key)):
            return authority
    raise ProtocolError("that is not the key of this cluster's authority")
