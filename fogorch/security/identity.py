"""Who is who: the cluster's authority, the certificates that it issues, and what they say."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum, auto
from functools import lru_cache
from urllib.parse import parse_qsl, urlencode

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fogorch.errors import DeniedError, InputError, ProtocolError
from fogorch.spec.names import check_name, owner_of

Key = ec.EllipticCurvePrivateKey
CURVE = ec.SECP256R1()  # gRPC cannot complete a handshake with Ed25519.
ECDSA = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
NOT_A_CERTIFICATE = (
    *(ValueError, TypeError, KeyError, InputError, UnsupportedAlgorithm),
    *(x509.ExtensionNotFound, x509.DuplicateExtension, x509.UnsupportedGeneralNameType, x509.InvalidVersion),
)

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
_MAX_CERTIFICATE_BYTES = 64 * 1024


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
    certificate: bytes = field(default=b"", compare=False, repr=False)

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

    @property
    def claims(self) -> str:
        """All that it grants, as text."""
        labels = ((_LABEL + key, value) for key, value in sorted(self.labels.items()))
        return urlencode([(self.role.value, self.name), (self.zone, self.signer), *labels])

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
            to_der(certificate),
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
    """A key, its certificate, and the certificate of the authority's first key, which names the cluster.

    Once that key has been replaced, `links` lead from the certificate back to it, and `rotation` is the
    newest signed `Rotation` that the holder has seen. A server must then have a certificate under `root`.
    """

    authority: x509.Certificate
    certificate: x509.Certificate
    key: Key
    links: tuple[x509.Certificate, ...] = ()
    rotation: bytes = field(default=b"", repr=False)
    root: x509.Certificate | None = None

    @property
    def identity(self) -> Identity:
        return Identity.of(self.certificate)

    def to_pem(self) -> dict[str, str]:
        return {
            "authority": to_pem(self.authority),
            "certificate": to_pem(self.certificate, *self.links),
            "key": key_to_pem(self.key),
            **({"rotation": base64.encodebytes(self.rotation).decode()} if self.rotation else {}),
            **({"root": to_pem(self.root)} if self.root else {}),
        }

    @classmethod
    def from_pem(cls, pem: Mapping[str, str]) -> Credentials:
        certificate, *links = x509.load_pem_x509_certificates(pem["certificate"].encode())
        key = key_from_pem(pem["key"])
        if certificate.public_key() != key.public_key():
            raise ValueError("the key does not belong to the certificate")
        authority = x509.load_pem_x509_certificate(pem["authority"].encode())
        root = x509.load_pem_x509_certificate(pem["root"].encode()) if "root" in pem else None
        return cls(authority, certificate, key, tuple(links), base64.b64decode(pem.get("rotation", "")), root)


@dataclass(frozen=True, slots=True)
class Authority:
    """`certificate` is that of the first key, whose name all later keys share."""

    certificate: x509.Certificate
    key: Key

    @classmethod
    def create(cls, key: Key) -> Authority:
        name = _common_name(f"fogorch cluster {fingerprint(key.public_key())}")
        return cls(_sign(_authority_builder(name, key), key), key)

    def endorse(self, successor: Key) -> tuple[x509.Certificate, x509.Certificate]:
        """Returns the next key's certificate as signed by itself, and as signed by this one."""
        builder = _authority_builder(self.certificate.subject, successor)
        return _sign(builder, successor), _sign(self._with_issuer(builder), self.key)

    def certify(
        self, identity: Identity, public_key: ec.EllipticCurvePublicKey, wall: float, life_s: float
    ) -> x509.Certificate:
        uses, end = [ExtendedKeyUsageOID.CLIENT_AUTH], datetime.fromtimestamp(int(wall + life_s), UTC)
        if identity.role not in USERS:
            uses.append(ExtendedKeyUsageOID.SERVER_AUTH)
        builder = (
            _builder(_common_name(identity.name), self.certificate.subject, public_key, end)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(identity.alternative_names(int(wall))), critical=False)
        )
        is_first = self.key.public_key() == self.certificate.public_key()
        return _sign(builder if is_first else self._with_issuer(builder), self.key)

    def issue(self, identity: Identity, key: Key, wall: float, life_s: float = LIFE_S) -> Credentials:
        return Credentials(self.certificate, self.certify(identity, key.public_key(), wall, life_s), key)

    def _with_issuer(self, builder: x509.CertificateBuilder) -> x509.CertificateBuilder:
        """The keys share a name, and the first has no identifier, so TLS goes by serial numbers."""
        name, serial = x509.DirectoryName(self.certificate.subject), _serial(self.key.public_key(), _NEVER)
        return builder.add_extension(x509.AuthorityKeyIdentifier(None, [name], serial), critical=False)


@lru_cache(maxsize=1024)
def read_certificate(der: bytes) -> tuple[Identity, ec.EllipticCurvePublicKey]:
    """Returns what it says, whoever has issued it."""
    try:
        certificate = x509.load_der_x509_certificate(der[:_MAX_CERTIFICATE_BYTES])
        return Identity.of(certificate), public_key_of(certificate)
    except NOT_A_CERTIFICATE:
        raise DeniedError("the certificate was not issued by this cluster's authority") from None


@lru_cache(maxsize=2048)
def is_issued_by(der: bytes, issuer: bytes) -> bool:
    try:
        x509.load_der_x509_certificate(der).verify_directly_issued_by(x509.load_der_x509_certificate(issuer))
    except (InvalidSignature, *NOT_A_CERTIFICATE):
        return False
    return True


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


def to_pem(*certificates: x509.Certificate) -> str:
    return "".join(each.public_bytes(serialization.Encoding.PEM).decode() for each in certificates)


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
    return x509.CertificateBuilder(issuer, subject, key, _serial(key, end), _ALWAYS, end)


def _authority_builder(name: x509.Name, key: Key) -> x509.CertificateBuilder:
    builder = _builder(name, name, key.public_key(), _NEVER)
    return builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)


def _serial(key: ec.EllipticCurvePublicKey, end: datetime) -> int:
    return int(fingerprint(key), 16) << 40 | int(end.timestamp())


def _sign(builder: x509.CertificateBuilder, key: Key) -> x509.Certificate:
    return builder.sign(key, hashes.SHA256(), ecdsa_deterministic=True)
