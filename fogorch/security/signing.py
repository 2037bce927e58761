"""Signed records: they can be passed on by any node, and changed by none.

A signature covers the cluster, the kind of record and its bytes, so none can be replayed as something else.
Dates play no part: what an author signed stays valid whatever a node's clock says.
"""

import hashlib
import struct
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.codec import wire
from fogorch.codec.tags import TAGS
from fogorch.errors import DeniedError, ProtocolError
from fogorch.security.identity import Credentials, Identity, Key, fingerprint, public_key_of, to_der

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

HASH_WORDS = 4

_ECDSA = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
_NOT_A_CERTIFICATE = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.ExtensionNotFound,
    x509.InvalidVersion,
)


@dataclass(frozen=True, slots=True)
class Signed:
    kind: str
    payload: bytes
    signature: bytes
    certificate: bytes

    def is_a(self, *kinds: type) -> bool:
        """By what it says of itself, which nothing has verified."""
        return any(self.kind == TAGS[kind] for kind in kinds)

    @property
    def hash(self) -> bytes:
        """Names the content alone: anyone can turn one ECDSA signature into a second valid one."""
        return hashlib.sha256(self.payload).digest()

    @property
    def digest(self) -> int:
        """The hash's first 64 bits. An author can give two records the same, so it settles no dispute."""
        return int.from_bytes(self.hash[:8])


@dataclass(frozen=True)
class Verified(Generic[R_co]):
    record: R_co
    author: Identity
    signed: Signed
    digest: int

    @cached_property
    def key(self) -> str:
        """Of two stored records with one key, the one with the higher `order` stays."""
        key: str = self.record.key  # type: ignore[attr-defined]
        return key

    @cached_property
    def hash(self) -> bytes:
        return self.signed.hash

    @cached_property
    def mark(self) -> int:
        """Tells this copy from one that says the same, and that another key has signed."""
        return int.from_bytes(hashlib.sha256(self.signed.signature).digest()[:8])

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The version, and then the hash as `HASH_WORDS` numbers."""
        return (*self.record.version, *struct.unpack(f">{HASH_WORDS}Q", self.hash))  # type: ignore[attr-defined]


class Trust:
    """Checks certificates and signatures against one cluster's authority."""

    def __init__(self, authority: x509.Certificate) -> None:
        self._authority = authority
        self.cluster = fingerprint(public_key_of(authority))
        self._holder = lru_cache(maxsize=1024)(self._check_certificate)

    def sign(self, record: object, credentials: Credentials) -> Signed:
        kind, payload = TAGS[type(record)], wire.encode(record)
        signature = credentials.key.sign(self._message(kind, payload), _ECDSA)
        return Signed(kind, payload, signature, to_der(credentials.certificate))

    def verify(self, kind: type[R], signed: Signed) -> Verified[R]:
        author, key = self._holder(signed.certificate)
        try:
            key.verify(signed.signature, self._message(TAGS[kind], signed.payload), _ECDSA)
        except InvalidSignature:
            raise DeniedError(f"the signature on a {kind.__name__} by {author.name} is wrong") from None
        return Verified(wire.decode(kind, signed.payload), author, signed, signed.digest)

    def holder_of(self, certificate: bytes) -> Identity:
        return self._holder(certificate)[0]

    def key_of(self, signed: Signed) -> ec.EllipticCurvePublicKey:
        """The public key of the record's author."""
        return self._holder(signed.certificate)[1]

    def credentials_for(self, key: Key, certificate: bytes) -> Credentials:
        """Pairs a new key with the certificate that a signer has sent for it."""
        if self.holder_of(certificate).key != fingerprint(key.public_key()):
            raise ProtocolError("the signer's answer has another's certificate")
        return Credentials(self._authority, x509.load_der_x509_certificate(certificate), key)

    def renewed(self, credentials: Credentials, certificate: bytes) -> Credentials:
        """The same key with another certificate, which may have passed through anyone's hands."""
        old, new = credentials.identity, self.holder_of(certificate)
        if (new.key, new.name) != (old.key, old.name) or new.issued_at < old.issued_at:
            raise DeniedError("the renewed certificate is another's, or an older one")
        return replace(credentials, certificate=x509.load_der_x509_certificate(certificate))

    def _message(self, kind: str, payload: bytes) -> bytes:
        return f"fogorch/1 {self.cluster} {kind} ".encode() + payload

    def _check_certificate(self, der: bytes) -> tuple[Identity, ec.EllipticCurvePublicKey]:
        try:
            certificate = x509.load_der_x509_certificate(der)
            certificate.verify_directly_issued_by(self._authority)
            return Identity.of(certificate), public_key_of(certificate)
        except (InvalidSignature, *_NOT_A_CERTIFICATE):
            raise DeniedError("the certificate was not issued by this cluster's authority") from None


def require_author(author: Identity, allowed: bool, what: str) -> None:
    if not allowed:
        raise DeniedError(f"the {author.role} {author.name} may not sign {what}")
