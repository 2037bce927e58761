"""An agent's data folder, and the two ways in which it comes to belong to a cluster."""

import base64
import fcntl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fogorch.core import calls, channels, files, wire
from fogorch.core.config import Config
from fogorch.core.errors import FogorchError, InputError, UnreachableError
from fogorch.core.identity import (
    ANY_SIGNER,
    DEFAULT_ZONE,
    Authority,
    Credentials,
    Identity,
    Key,
    Role,
    key_from_pem,
    key_to_pem,
    new_key,
    to_point,
)
from fogorch.core.messages import Application, Welcome
from fogorch.core.signing import Signed
from fogorch.core.tokens import Token
from node_agent.agent import Admittance

FORMAT = 1
_JOIN_TIMEOUT_S = 10.0


@dataclass(frozen=True, slots=True)
class Wishes:
    """What a new node asks to be. With `may_rename`, a name that is taken gets a number."""

    name: str
    may_rename: bool
    zone: str
    labels: Mapping[str, str]


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.state = self.path / "state.sqlite"
        self.samples = self.path / "samples.sqlite"
        self.processes = self.path / "processes"
        self.admin_config = self.path / "admin.toml"
        self._identity = self.path / "node.toml"
        self._applicant = self.path / "joining.toml"

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self.path / "lock").open("w")
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the data folder: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FogorchError(f"another agent is using {self.path}") from None
            yield

    @property
    def is_enrolled(self) -> bool:
        return self._identity.exists()

    def read(self) -> Admittance:
        with files.reading(self._identity, FORMAT) as content:
            credentials = Credentials.from_pem(content["credentials"])
            contacts = [wire.decode(Signed, base64.b64decode(card)) for card in content["first_contacts"]]
            key = content.get("authority_key")
            return Admittance(
                credentials, contacts, Authority(credentials.authority, key_from_pem(key)) if key else None
            )

    def found_cluster(self, wishes: Wishes, address: str) -> None:
        authority = Authority.create(new_key())
        identity = Identity(Role.NODE, wishes.name, wishes.zone or DEFAULT_ZONE, wishes.labels, signer=True)
        Config((address,), authority.issue(Identity(Role.ADMIN, "admin"), new_key())).write(self.admin_config)
        self._write(Admittance(authority.issue(identity, new_key()), authority=authority))

    def point_admin_at(self, address: str) -> None:
        """For a first start that failed, or that had the wrong address, before the file was taken away."""
        with suppress(FogorchError):
            config = Config.read(self.admin_config)
            if address not in config.nodes:
                replace(config, nodes=(address, *config.nodes)).write(self.admin_config)

    def join_cluster(self, wishes: Wishes, token: Token) -> None:
        key = self._applicant_key()
        application = Application(
            token.secret,
            to_point(key.public_key()),
            wishes.name,
            wishes.may_rename,
            wishes.zone,
            wishes.labels,
        )
        authority = x509.load_der_x509_certificate(token.authority)
        welcome = _knock(token.doors, authority, application)
        certificate = x509.load_der_x509_certificate(welcome.certificate)
        self._write(Admittance(Credentials(authority, certificate, key), welcome.cards))
        self._applicant.unlink()

    def _applicant_key(self) -> Key:
        """Stored before it is used, so that a join whose answer was lost does not use up the name."""
        if not self._applicant.exists():
            files.write_private(self._applicant, FORMAT, {"key": key_to_pem(new_key())})
        with files.reading(self._applicant, FORMAT) as content:
            return key_from_pem(content["key"])

    def _write(self, admittance: Admittance) -> None:
        content = {
            "credentials": admittance.credentials.to_pem(),
            "first_contacts": [
                base64.b64encode(wire.encode(card)).decode() for card in admittance.first_contacts
            ],
            **({"authority_key": key_to_pem(admittance.authority.key)} if admittance.authority else {}),
        }
        files.write_private(self._identity, FORMAT, content)


def _knock(doors: tuple[str, ...], authority: x509.Certificate, application: Application) -> Welcome:
    tls = grpc.ssl_channel_credentials(authority.public_bytes(Encoding.PEM))
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while True:
        for door in doors:
            try:
                with grpc.secure_channel(door, tls, channels.channel_options(ANY_SIGNER)) as channel:
                    return channels.call_on(channel, door, calls.JOIN, application, _JOIN_TIMEOUT_S)
            except UnreachableError as error:
                if door == doors[-1] and time.monotonic() > deadline:
                    raise UnreachableError(f"cannot join: {error}; a signer must be up for that") from None
        time.sleep(0.5)
