"""Signed records: they can be passed on by any node, and changed by none.

A signature covers the cluster, the kind of record and its bytes, so none can be replayed as something else.
Dates play no part: what an author signed stays valid whatever a node's clock says.

A record that needs a protocol version is signed under another prefix than the one that release 0.1.0 checks.
So no node of that release takes it, by whatever way it gets there.
"""

import hashlib
import struct
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.codec import wire
from fogorch.codec.tags import FLEET_WIDE, TAGS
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
class Header:
    """`author` is a key's fingerprint, and `protocol` is the lowest version that may act on the record."""

    kind: str
    key: str
    version: tuple[int, ...]
    author: str
    protocol: int = 0
    is_fleet_wide: bool = False

    @classmethod
    def of(cls, record: Any, author: str) -> "Header | None":
        """Only a record that nodes store has one. Its `protocol`, if it has any, says what it needs."""
        if not (hasattr(record, "key") and hasattr(record, "version")):
            return None
        kind = TAGS[type(record)]
        protocol = 0 if kind == "Card" else getattr(record, "protocol", 0)  # A node's says what it can do.
        return cls(kind, record.key, record.version, author, protocol, type(record) in FLEET_WIDE)


@dataclass(frozen=True, slots=True)
class Headed:
    header: Header | None = None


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
    def header(self) -> Header | None:
        return wire.decode(Headed, self.payload).header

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
    def header(self) -> Header | None:
        return self.signed.header

    @property
    def protocol(self) -> int:
        return self.header.protocol if self.header else 0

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
        header = Header.of(record, fingerprint(credentials.key.public_key()))
        return self.sign_payload(TAGS[type(record)], wire.encode(record), header, credentials)

    def sign_payload(self, kind: str, payload: bytes, header: Header | None, by: Credentials) -> Signed:
        payload += wire.encode(Headed(header))
        signature = by.key.sign(self._message(kind, payload, header), _ECDSA)
        return Signed(kind, payload, signature, to_der(by.certificate))

    def issue(self, record: R, credentials: Credentials) -> Verified[R]:
        """Signs a record that its author goes on to use."""
        signed = self.sign(record, credentials)
        return Verified(record, self.holder_of(signed.certificate), signed, signed.digest)

    def verify(self, kind: type[R], signed: Signed) -> Verified[R]:
        author = self._author_of(TAGS[kind], signed, kind.__name__)
        return Verified(wire.decode(kind, signed.payload), author, signed, signed.digest)

    def verify_header(self, signed: Signed) -> Verified[Header]:
        """For a record of a later release, whose content this one may not be able to read."""
        if not (header := signed.header):
            raise ProtocolError(f"there is no kind of record called {signed.kind[:40]!r}")
        return Verified(header, self._author_of(signed.kind, signed, "record"), signed, signed.digest)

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

    def _author_of(self, kind: str, signed: Signed, what: str) -> Identity:
        (author, key), header = self._holder(signed.certificate), signed.header
        try:
            key.verify(signed.signature, self._message(kind, signed.payload, header), _ECDSA)
        except InvalidSignature:
            raise DeniedError(f"the signature on a {what} by {author.name} is wrong") from None
        if header and (header.kind, header.author) != (kind, author.key):
            raise DeniedError(f"the header of a {what} by {author.name} names another kind or author")
        return author

    def _message(self, kind: str, payload: bytes, header: Header | None) -> bytes:
        return f"fogorch/{2 if header and header.protocol else 1} {self.cluster} {kind} ".encode() + payload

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
