"""Replaces the authority's key.

Each key certifies the next under the same name, as RFC 5280 provides for. So a certificate from the newest
key leads back to the first, and a machine that has heard of no rotation still completes a handshake with it.

A thief with an old key can make any certificate, but can use only those for the thief's own keys. So a
rotation lists the *holders*: which key had a certificate, and what that granted. Any other certificate must
be from the newest key. What the holders have signed stays valid, and none of it has to be signed again.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.codec.tags import tagged
from fogorch.errors import DeniedError, InputError
from fogorch.security.identity import (
    ECDSA,
    NOT_A_CERTIFICATE,
    Authority,
    Credentials,
    Identity,
    Key,
    fingerprint,
    is_issued_by,
    read_certificate,
    to_der,
    to_point,
)

ROTATION_KEY = "rotation"
MAX_ROTATIONS = 20
MAX_HOLDERS = 20_000

_HOLDER_BYTES = 20
_CONSENT = b"fogorch/1 consent to "


@dataclass(frozen=True, slots=True)
class AuthorityKey:
    """Its certificate as a `root`, and as a `link` that the key before it has signed.

    `consent` is the signature on the link by the administrator whose certificate is `sponsor`.
    """

    root: bytes
    link: bytes
    sponsor: bytes
    consent: bytes

    @classmethod
    def succeeding(cls, old: Authority, key: Key, sponsor: Credentials) -> "AuthorityKey":
        root, link = map(to_der, old.endorse(key))
        return cls(root, link, to_der(sponsor.certificate), sponsor.key.sign(_CONSENT + link, ECDSA))

    @property
    def fingerprint(self) -> str:
        return fingerprint(_key_in(self.root))

    def check(self, root_before: bytes) -> None:
        if not is_issued_by(self.link, root_before) or _key_in(self.link) != _key_in(self.root):
            raise DeniedError("the authority's new key was not signed by the one before it")
        try:
            _key_in(self.sponsor).verify(self.consent, _CONSENT + self.link, ECDSA)
        except (InvalidSignature, ValueError):
            raise DeniedError("no administrator has consented to the authority's new key") from None


@tagged("Rotation", is_fleet_wide=True)
@dataclass(frozen=True)
class Rotation:
    """Signed with the newest of its `keys`, which are all that have followed the first.

    `admins` are those of the `holders` who were administrators. The `uncounted` zones did not answer, so they
    also go on trusting the authors of the records that they have. `sealed_keys` has the newest key for each
    signer, by the fingerprint of the signer's own.
    """

    keys: tuple[AuthorityKey, ...]
    counter: int = 1
    is_finished: bool = False
    holders: tuple[bytes, ...] = ()
    admins: tuple[bytes, ...] = ()
    uncounted: tuple[str, ...] = ()
    sealed_keys: Mapping[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < len(self.keys) <= MAX_ROTATIONS or len(self.holders) > MAX_HOLDERS:
            raise InputError(
                f"the authority's key can be replaced {MAX_ROTATIONS} times, "
                f"in a cluster that has had up to {MAX_HOLDERS:,} nodes and users"
            )

    @property
    def key(self) -> str:
        return ROTATION_KEY

    @property
    def version(self) -> tuple[int, ...]:
        return (len(self.keys), int(self.is_finished), self.counter)

    @property
    def protocol(self) -> int:
        return 1

    @property
    def dropped(self) -> int:
        """How many keys, from the first on, no longer vouch for a node that is called."""
        return len(self.keys) if self.is_finished else len(self.keys) - 1

    @cached_property
    def holder_set(self) -> frozenset[bytes]:
        return frozenset(self.holders)

    def check_author(self, author: Identity, trust: object) -> None:
        """`Trust.verify` has seen to that, since no certificate tells who may sign this."""

    def may_follow(self, held: "Rotation") -> bool:
        """Another key can take an unfinished one's place only if a known administrator made it too."""
        for number, (own, other) in enumerate(zip(self.keys, held.keys, strict=False)):
            if own != other:
                return number >= held.dropped and holder_in(own.sponsor) in held.admins
        return True


@tagged("RotationOrder")
@dataclass(frozen=True, slots=True)
class RotationOrder:
    """An administrator's signed order, for which a signer seals the authority's key to that administrator."""

    made_at: float


def holder_id(identity: Identity, key: ec.EllipticCurvePublicKey) -> bytes:
    """Covers all that a certificate says but its dates and its issuer, so a renewal keeps it."""
    return hashlib.sha256(to_point(key) + identity.claims.encode()).digest()[:_HOLDER_BYTES]


def holder_in(certificate: bytes) -> bytes:
    return holder_id(*read_certificate(certificate))


def _key_in(certificate: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = x509.load_der_x509_certificate(certificate).public_key()
    except NOT_A_CERTIFICATE:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise DeniedError("that is no certificate of fogorch")
    return key
