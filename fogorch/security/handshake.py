"""Keys that only the holders of two certificates have, however many nodes pass their messages on.

This is triple Diffie-Hellman, the key exchange of RFC 9807, with HKDF-SHA256 and AES-256-GCM. Each end sends
its certificate and a new public key. Nothing is signed: whoever lacks a certificate's key cannot work out the
keys, and so can neither read nor write. Past keys stay secret if a certificate's key is stolen later.
"""

import os
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fogorch.codec import wire
from fogorch.errors import ProtocolError
from fogorch.security.identity import Credentials, from_point, new_key, public_key_of, to_der, to_point

_KEY_BYTES, _NONCE_BYTES = 32, 12


@dataclass(frozen=True, slots=True)
class Hello:
    """An end that gets no chance to send a new `public_key` has none, and its certificate's stands in."""

    certificate: bytes
    public_key: bytes = b""


class Keys(NamedTuple):
    """One end's. These methods are for messages that may be lost or repeated; a stream takes a `Cipher`."""

    outgoing: bytes
    incoming: bytes

    def encrypt(self, data: bytes, in_reply_to: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(self.outgoing).encrypt(nonce, data, in_reply_to[:_NONCE_BYTES])

    def decrypt(self, message: bytes, in_reply_to: bytes = b"") -> bytes:
        nonce, data = message[:_NONCE_BYTES], message[_NONCE_BYTES:]
        try:
            return AESGCM(self.incoming).decrypt(nonce, data, in_reply_to[:_NONCE_BYTES])
        except (InvalidTag, ValueError):
            raise ProtocolError("encrypted data was altered, or is meant for another key") from None


class Handshake:
    """One end. Check the other's certificate before you finish it, since this believes any."""

    def __init__(self, credentials: Credentials, *, is_static: bool = False) -> None:
        self._key = credentials.key
        self._once = self._key if is_static else new_key()
        point = b"" if is_static else to_point(self._once.public_key())
        self.hello = Hello(to_der(credentials.certificate), point)

    def finish(self, other: Hello, purpose: bytes, *, is_caller: bool) -> Keys:
        certified = public_key_of(x509.load_der_x509_certificate(other.certificate))
        fresh = from_point(other.public_key) if other.public_key else certified
        order = 1 if is_caller else -1
        pairs = [(self._once, fresh), *[(self._once, certified), (self._key, fresh)][::order]]
        secret = b"".join(own.exchange(ec.ECDH(), theirs) for own, theirs in pairs)
        transcript = b"".join(sha256(wire.encode(hello)).digest() for hello in (self.hello, other)[::order])
        keys = HKDF(hashes.SHA256(), 2 * _KEY_BYTES, transcript, b"fogorch/1 3dh " + purpose).derive(secret)
        return Keys(*(keys[:_KEY_BYTES], keys[_KEY_BYTES:])[::order])
