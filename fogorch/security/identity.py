"""Who is who: the cluster's authority, the certificates that it issues, and what they say."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum, auto
from urllib.parse import parse_qsl, urlencode

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fogorch.errors import InputError, ProtocolError
from fogorch.spec.names import check_name, owner_of

Key = ec.EllipticCurvePrivateKey
CURVE = ec.SECP256R1()  # gRPC cannot complete a handshake with Ed25519.

ANY_NODE = "node.fogorch"
ANY_SIGNER = "signer.fogorch"
ANY_CONTROLLER = "controller.fogorch"
DEFAULT_ZONE = "default"
TIERS = ("edge", "fog", "cloud")
MAX_LABELS = 32
MAX_LABEL_LENGTH = 128
LIFE_S = 365 * 86400.0

_URI = "fogorch:identity?"
_LABEL = "label."
_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC)  # Boxes without a clock boot then.
_NEVER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # As in RFC 5280.
_CLOCK_SLACK_S = 3600


class Role(StrEnum):
    ADMIN = auto()
    NODE = auto()
    CONTROLLER = auto()
    SDN = auto()
    """A topology source."""
    PROVIDER = auto()
    VIEWER = auto()
    PARTICIPANT = auto()
    """In federations. It sees nothing of the fleet."""


USERS = frozenset({Role.ADMIN, Role.PROVIDER, Role.VIEWER, Role.PARTICIPANT})


@dataclass(frozen=True, slots=True)
class Identity:
    """What a certificate grants. A node cannot change any of it by itself.

    `key` is the fingerprint of its key, which a renewal keeps. The dates are by its signer's clock.
    """

    role: Role
    name: str
    zone: str = DEFAULT_ZONE
    labels: Mapping[str, str] = field(default_factory=dict)
    signer: bool = False
    key: str = field(default="", compare=False)
    issued_at: float = field(default=0.0, compare=False)
    expires_at: float = field(default=math.inf, compare=False)

    def __post_init__(self) -> None:
        check_name("node", self.name)
        check_name("zone", self.zone)
        check_labels(self.labels)

    @property
    def tier(self) -> str:
        return self.labels.get("tier", TIERS[0])

    @property
    def life_s(self) -> float:
        return self.expires_at - self.issued_at

    def is_due(self, wall: float) -> bool:
        """Renewal is due after a third of its life, or if the clock is too far behind to tell."""
        return not self.issued_at - _CLOCK_SLACK_S <= wall < self.issued_at + self.life_s / 3

    def may_change(self, stack: str) -> bool:
        return self.role is Role.ADMIN or (self.role is Role.PROVIDER and owner_of(stack) == self.name)

    @classmethod
    def of(cls, certificate: x509.Certificate) -> Identity:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        claims = dict(parse_qsl(uri.removeprefix(_URI), keep_blank_values=True))
        labels = {key.removeprefix(_LABEL): claims[key] for key in claims if key.startswith(_LABEL)}
        return cls(
            Role(claims["role"]),
            claims["name"],
            claims["zone"],
            labels,
            "signer" in claims,
            fingerprint(public_key_of(certificate)),
            int(claims["issued"]),
            certificate.not_valid_after_utc.timestamp(),
        )

    def alternative_names(self, issued_at: int) -> list[x509.GeneralName]:
        claims = {"role": self.role.value, "name": self.name, "zone": self.zone, "issued": str(issued_at)}
        claims |= {_LABEL + key: value for key, value in sorted(self.labels.items())}
        hosts = [ANY_NODE] if self.role is Role.NODE else []
        if self.role not in USERS:
            hosts.append(server_name(self.name))
        if self.role is Role.CONTROLLER:
            hosts.append(ANY_CONTROLLER)
        if self.signer:
            claims["signer"] = "yes"
            hosts.append(ANY_SIGNER)
        return [x509.UniformResourceIdentifier(_URI + urlencode(claims)), *map(x509.DNSName, hosts)]


@dataclass(frozen=True, slots=True)
class Credentials:
    """A key, its certificate, and the certificate of the authority that issued it."""

    authority: x509.Certificate
    certificate: x509.Certificate
    key: Key

    @property
    def identity(self) -> Identity:
        return Identity.of(self.certificate)

    def to_pem(self) -> dict[str, str]:
        return {
            "authority": self.authority.public_bytes(serialization.Encoding.PEM).decode(),
            "certificate": self.certificate.public_bytes(serialization.Encoding.PEM).decode(),
            "key": key_to_pem(self.key),
        }

    @classmethod
    def from_pem(cls, pem: Mapping[str, str]) -> Credentials:
        certificate = x509.load_pem_x509_certificate(pem["certificate"].encode())
        key = key_from_pem(pem["key"])
        if certificate.public_key() != key.public_key():
            raise ValueError("the key does not belong to the certificate")
        return cls(x509.load_pem_x509_certificate(pem["authority"].encode()), certificate, key)


@dataclass(frozen=True, slots=True)
class Authority:
    certificate: x509.Certificate
    key: Key

    @classmethod
    def create(cls, key: Key) -> Authority:
        name = _common_name(f"fogorch cluster {fingerprint(key.public_key())}")
        builder = _builder(name, name, key.public_key(), _NEVER)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        return cls(builder.sign(key, hashes.SHA256(), ecdsa_deterministic=True), key)

    def certify(
        self, identity: Identity, public_key: ec.EllipticCurvePublicKey, wall: float, life_s: float
    ) -> x509.Certificate:
        uses, end = [ExtendedKeyUsageOID.CLIENT_AUTH], datetime.fromtimestamp(int(wall + life_s), UTC)
        if identity.role not in USERS:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        return (
            _builder(_common_name(identity.name), self.certificate.subject, public_key, end)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(identity.alternative_names(int(wall))), critical=False)
            .sign(self.key, hashes.SHA256(), ecdsa_deterministic=True)
        )

    def issue(self, identity: Identity, key: Key, wall: float, life_s: float = LIFE_S) -> Credentials:
        return Credentials(self.certificate, self.certify(identity, key.public_key(), wall, life_s), key)


def server_name(node: str) -> str:
    """The name by which TLS verifies a node or a controller, whatever its address is today."""
    return f"{node}.{ANY_NODE}"


def check_labels(labels: Mapping[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InputError(f"a node can have {MAX_LABELS} labels, not {len(labels)}")
    if labels.get("tier", TIERS[0]) not in TIERS:
        raise InputError(f"the label tier must be one of {', '.join(TIERS)}, not {labels['tier'][:40]!r}")
    for key, value in labels.items():
        if not key or len(key + value) > MAX_LABEL_LENGTH or not (key + value).isprintable():
            raise InputError(
                f"the label {key[:40]!r} needs a key, and at most {MAX_LABEL_LENGTH} printable characters"
            )


def parse_labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f"the label {pair!r} has no value; write it like {pair}=true")
    labels = dict(pair.split("=", 1) for pair in pairs)
    check_labels(labels)
    return labels


def new_key() -> Key:
    return ec.generate_private_key(CURVE)


def key_to_pem(key: Key) -> str:
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key.private_bytes(*form).decode()


def key_from_pem(pem: str) -> Key:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    if not isinstance(key, Key):
        raise ValueError("the key is not an elliptic-curve key")
    return key


def to_der(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.DER)


def to_point(public_key: ec.EllipticCurvePublicKey) -> bytes:
    return public_key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)


def from_point(point: bytes) -> ec.EllipticCurvePublicKey:
    try:
        return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, point)
    except ValueError:
        raise ProtocolError("that is no public key on P-256") from None


def fingerprint(public_key: ec.EllipticCurvePublicKey) -> str:
    return hashlib.sha256(to_point(public_key)).hexdigest()[:16]


def public_key_of(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the certificate's key is not an elliptic-curve key")
    return key


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, end: datetime
) -> x509.CertificateBuilder:
    serial = int(fingerprint(key), 16) << 40 | int(end.timestamp())
    return x509.CertificateBuilder(issuer, subject, key, serial, _ALWAYS, end)
