"""Signed records: they can be passed on by any node, and changed by none.

A signature covers the cluster, the kind of record and its bytes, so none can be replayed as something else.
Dates play no part: what an author signed stays valid whatever a node's clock says.

A record that needs a protocol version is signed under another prefix than the one that release 0.1.0 checks.
So no node of that release takes it, by whatever way it gets there.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Generic, TypeVar, cast, get_type_hints

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.codec import wire
from fogorch.codec.tags import FLEET_WIDE, TAGS
from fogorch.errors import DeniedError, ProtocolError
from fogorch.security.identity import (
    ECDSA,
    Authority,
    Credentials,
    Identity,
    Key,
    Role,
    fingerprint,
    is_issued_by,
    public_key_of,
    read_certificate,
    to_der,
)
from fogorch.security.rotation import Rotation, holder_in

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

HASH_WORDS = 4
_DEEPEST = 8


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
    """Checks certificates and signatures against one cluster's authority, and follows that to its newest key.

    `tolerated` are holders that it trusts though the rotation does not list them.
    """

    def __init__(self, authority: x509.Certificate) -> None:
        self._authority = authority
        self.cluster = fingerprint(public_key_of(authority))
        self.rotation: Verified[Rotation] | None = None
        self.tolerated: frozenset[bytes] = frozenset()
        self._roots: tuple[bytes, ...] = (to_der(authority),)

    @classmethod
    def of(cls, credentials: Credentials) -> "Trust":
        trust = cls(credentials.authority)
        trust.adopt(credentials)
        return trust

    def tolerating(self, records: Iterable[Signed]) -> "Trust":
        """Returns a copy that also trusts the authors of these, such as those in the user's own backup."""
        other = copy(self)
        other.tolerated = holders_in(records)
        return other

    def adopt(self, credentials: Credentials) -> None:
        """Learns of the rotation that their holder has seen."""
        if credentials.rotation:
            self.learn_from([wire.decode(Signed, credentials.rotation)])

    def learn_from(self, records: Iterable[Signed]) -> None:
        """Follows any rotation among the records that is valid, and newer than the one that it knows."""
        for signed in (signed for signed in records if signed.is_a(Rotation)):
            with suppress(DeniedError, ProtocolError):
                entry = self._verify_rotation(signed)
                if not self.rotation or entry.order > self.rotation.order:
                    self.rotation = entry
                    self._roots = (self._roots[0], *(key.root for key in entry.record.keys))

    def sign(self, record: object, credentials: Credentials) -> Signed:
        header = Header.of(record, fingerprint(credentials.key.public_key()))
        return self.sign_payload(TAGS[type(record)], wire.encode(record), header, credentials)

    def sign_payload(self, kind: str, payload: bytes, header: Header | None, by: Credentials) -> Signed:
        payload += wire.encode(Headed(header))
        signature = by.key.sign(self._message(kind, payload, header), ECDSA)
        return Signed(kind, payload, signature, to_der(by.certificate))

    def issue(self, record: R, credentials: Credentials) -> Verified[R]:
        """Signs a record that its author goes on to use."""
        signed = self.sign(record, credentials)
        return Verified(record, read_certificate(signed.certificate)[0], signed, signed.digest)

    def sign_rotation(self, rotation: Rotation, authority: Authority, name: str) -> Signed:
        """The authority's key signs in the name of an administrator, under a certificate from itself."""
        return self.sign(rotation, authority.issue(Identity(Role.ADMIN, name), authority.key, 0, 1))

    def verify(self, kind: type[R], signed: Signed) -> Verified[R]:
        if kind is Rotation:
            return cast(Verified[R], self._verify_rotation(signed))
        if not self.is_current(signed.certificate):
            self.holder_of(signed.certificate)
        return self._read(kind, signed)

    def verify_header(self, signed: Signed) -> Verified[Header]:
        """For a record of a later release, whose content this one may not be able to read."""
        if not (header := signed.header):
            raise ProtocolError(f"there is no kind of record called {signed.kind[:40]!r}")
        self.holder_of(signed.certificate)
        return Verified(header, self._author_of(signed.kind, signed, "record"), signed, signed.digest)

    def holder_of(self, certificate: bytes) -> Identity:
        holder = read_certificate(certificate)[0]
        if self.admits(certificate):
            return holder
        if self.generation_of(certificate):
            raise DeniedError(
                f"the certificate of the {holder.role} {holder.name} is from a key that has been replaced"
            )
        raise DeniedError("the certificate was not issued by this cluster's authority")

    def check_caller(self, caller: Identity) -> None:
        """TLS takes any certificate that leads back to the first key, so this has to refuse a thief's."""
        if self.rotation:
            self.holder_of(caller.certificate)

    def admits(self, certificate: bytes) -> bool:
        if self.is_current(certificate) or self.lists(certificate):
            return True
        return bool(self.tolerated) and holder_in(certificate) in self.tolerated

    def lists(self, certificate: bytes) -> bool:
        return self.rotation is not None and holder_in(certificate) in self.rotation.record.holder_set

    def is_current(self, certificate: bytes) -> bool:
        return is_issued_by(certificate, self._roots[-1])

    def is_newest(self, authority: Authority) -> bool:
        return authority.key.public_key() == self.newest_root.public_key()

    def generation_of(self, certificate: bytes) -> int:
        """The number of the key that has issued it, from 1 for the first. It is 0 if none has."""
        roots = enumerate(self._roots, 1)
        return next((number for number, root in roots if is_issued_by(certificate, root)), 0)

    @property
    def newest_root(self) -> x509.Certificate:
        return x509.load_der_x509_certificate(self._roots[-1])

    def key_of(self, signed: Signed) -> ec.EllipticCurvePublicKey:
        """The public key of the record's author."""
        self.holder_of(signed.certificate)
        return read_certificate(signed.certificate)[1]

    def credentials_for(self, key: Key, certificate: bytes) -> Credentials:
        """Pairs a key with the certificate that a signer has sent for it."""
        if read_certificate(certificate)[0].key != fingerprint(key.public_key()):
            raise ProtocolError("the signer's answer has another's certificate")
        if not self.is_current(certificate):
            raise DeniedError("the signer's answer is not from the newest key of this cluster's authority")
        links = (key.link for key in reversed(self.rotation.record.keys)) if self.rotation else ()
        own, *chain = map(x509.load_der_x509_certificate, (certificate, *links))
        return self.updated(Credentials(self._authority, own, key, tuple(chain)))

    def renewed(self, credentials: Credentials, certificate: bytes) -> Credentials:
        """The same key with another certificate, which may have passed through anyone's hands."""
        old, new = credentials.identity, self.holder_of(certificate)
        is_older = new.issued_at < old.issued_at and self.is_current(old.certificate)
        if (new.key, new.name) != (old.key, old.name) or is_older:
            raise DeniedError("the renewed certificate is another's, or an older one")
        return replace(self.credentials_for(credentials.key, certificate), root=credentials.root)

    def updated(self, credentials: Credentials, needed: Iterable[bytes] = ()) -> Credentials:
        """With the newest rotation, and without the keys that it drops.

        A key stays for as long as the holder's own certificate, or one of the `needed`, is from it.
        """
        if not self.rotation:
            return credentials
        in_use = (max(0, self.generation_of(c) - 1) for c in (to_der(credentials.certificate), *needed))
        before = self._roots.index(to_der(credentials.root)) if credentials.root else 0
        dropped = max(before, min(self.rotation.record.dropped, *in_use))
        root = x509.load_der_x509_certificate(self._roots[dropped]) if dropped else None
        return replace(credentials, rotation=wire.encode(self.rotation.signed), root=root)

    def _read(self, kind: type[R], signed: Signed) -> Verified[R]:
        """Checks the signature, but not who has issued the certificate."""
        author = self._author_of(TAGS[kind], signed, kind.__name__)
        return Verified(wire.decode(kind, signed.payload), author, signed, signed.digest)

    def _verify_rotation(self, signed: Signed) -> Verified[Rotation]:
        entry, root = self._read(Rotation, signed), self._roots[0]
        for key in entry.record.keys:
            key.check(root)
            root = key.root
        if read_certificate(signed.certificate)[1] != x509.load_der_x509_certificate(root).public_key():
            raise DeniedError("a rotation must be signed with the authority's new key")
        if self.rotation and not entry.record.may_follow(self.rotation.record):
            raise DeniedError("the authority's key has already been replaced by another")
        return entry

    def _author_of(self, kind: str, signed: Signed, what: str) -> Identity:
        (author, key), header = read_certificate(signed.certificate), signed.header
        try:
            key.verify(signed.signature, self._message(kind, signed.payload, header), ECDSA)
        except InvalidSignature:
            raise DeniedError(f"the signature on a {what} by {author.name} is wrong") from None
        if header and (header.kind, header.author) != (kind, author.key):
            raise DeniedError(f"the header of a {what} by {author.name} names another kind or author")
        return author

    def _message(self, kind: str, payload: bytes, header: Header | None) -> bytes:
        return f"fogorch/{2 if header and header.protocol else 1} {self.cluster} {kind} ".encode() + payload


def require_author(author: Identity, allowed: bool, what: str) -> None:
    if not allowed:
        raise DeniedError(f"the {author.role} {author.name} may not sign {what}")


def certificates_in(signed: Signed, depth: int = _DEEPEST) -> Iterator[bytes]:
    """Yields the author's, and those on the signed records that this one rests on."""
    yield signed.certificate
    kind = next((kind for kind, tag in TAGS.items() if tag == signed.kind), None)
    if kind and depth and (names := _signed_fields(kind)):
        with suppress(ProtocolError):
            record: object = wire.decode(kind, signed.payload)
            for inner in filter(None, (getattr(record, name) for name in names)):
                yield from certificates_in(inner, depth - 1)


def holders_in(records: Iterable[Signed]) -> frozenset[bytes]:
    holders: set[bytes] = set()
    for signed in records:
        with suppress(DeniedError):
            holders.update(map(holder_in, certificates_in(signed)))
    return frozenset(holders)


@cache
def _signed_fields(kind: type) -> list[str]:
    return [name for name, hint in get_type_hints(kind).items() if hint == Signed | None]
