"""An agent's data folder, and the ways in which it comes to belong to a cluster."""

import base64
import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fogorch.codec import files, wire
from fogorch.errors import FogorchError, InputError
from fogorch.records.backups import Backup
from fogorch.records.members import NodeRecord
from fogorch.records.revocations import Revocation
from fogorch.records.users import Account, founding_account
from fogorch.records.zones import ZoneRecord
from fogorch.rpc.joining import JoinOptions, joining
from fogorch.security.config import Config
from fogorch.security.identity import (
    DEFAULT_ZONE,
    Authority,
    Credentials,
    Identity,
    Role,
    key_from_pem,
    key_to_pem,
    new_key,
    to_der,
)
from fogorch.security.signing import Signed, Trust
from fogorch.security.tokens import Token
from fogorch.spec.addresses import Address
from node_agent.membership.enrolment import Enrolment
from node_agent.store import tables

FORMAT = 1

_FLEET_WIDE = (Revocation, Account, ZoneRecord)

log = logging.getLogger(__name__)


class DataFolder:
    """Peers can give a node back everything but its key, so that is written twice."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.state = self.path / "state.sqlite"
        self.samples = self.path / "samples.sqlite"
        self.processes = self.path / "processes"
        self.files = self.path / "files"
        self.models = self.path / "models"
        self.admin_config = self.path / "admin.toml"
        self._identities = (self.path / "node.toml", self.path / "node.spare.toml")

    @property
    def is_enrolled(self) -> bool:
        return any(path.exists() for path in self._identities)

    def read(self, *, repair: bool = False) -> Enrolment:
        found, errors = [], []
        for path in self._identities:
            try:
                found.append(_read(path))
            except InputError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        if errors and repair:
            log.warning("%s; it is written anew from its twin", errors[0])
            with suppress(FogorchError):
                self.write(found[0])
        return found[0]

    def write(self, enrolment: Enrolment) -> None:
        content = {
            "credentials": enrolment.credentials.to_pem(),
            files.JOIN_ENDPOINTS_KEY: enrolment.join_endpoints,
            "first_contacts": [base64.b64encode(wire.encode(s)).decode() for s in enrolment.first_contacts],
            **({"authority_key": key_to_pem(enrolment.authority.key)} if enrolment.authority else {}),
        }
        for path in self._identities:
            files.write_private(path, FORMAT, content)

    def found_cluster(
        self, options: JoinOptions, address: str, life_s: float, backup: Backup | None = None
    ) -> None:
        """With a backup, the node becomes a new signer of the old cluster, and finds its other nodes."""
        authority, now = backup.authority if backup else Authority.create(new_key()), time.time()
        identity = Identity(
            Role.NODE, options.name, options.zone or DEFAULT_ZONE, options.labels, signer=True
        )
        pages = backup.pages if backup else ()
        contacts = [
            signed
            for page in pages
            for signed in page.records
            if signed.is_a(*_FLEET_WIDE) or (signed.is_a(NodeRecord) and page.zone == identity.zone)
        ]
        trust = Trust(authority.certificate)
        trust.learn_from(signed for page in pages for signed in page.records)
        if not trust.is_newest(authority):
            raise InputError("the authority's key was replaced while that backup was made; use another")

        def issue(identity: Identity) -> Credentials:
            key = new_key()
            return trust.credentials_for(
                key, to_der(authority.certify(identity, key.public_key(), now, life_s))
            )

        admin = issue(Identity(Role.ADMIN, _free_user(trust, contacts)))
        Config((address,), admin, (str(Address.parse(address).join_endpoint),)).write(self.admin_config)
        credentials = issue(identity)
        tables.create(self.state)
        self.write(Enrolment(credentials, (*dict.fromkeys(contacts), founding_account(admin)), authority))

    def point_admin_at(self, address: str) -> None:
        """Adds the address to `admin.toml` if that is still here. The first start's may have been wrong."""
        with suppress(FogorchError):
            config = Config.read(self.admin_config)
            if address not in config.nodes:
                replace(config, nodes=(address, *config.nodes)).write(self.admin_config)

    def join_cluster(self, options: JoinOptions, token: Token) -> None:
        with joining(self.path, options, token) as (credentials, reply):
            tables.create(self.state)
            self.write(Enrolment(credentials, reply.first_contacts, join_endpoints=token.join_endpoints))


def _read(path: Path) -> Enrolment:
    with files.reading(path, FORMAT) as content:
        credentials, key = Credentials.from_pem(content["credentials"]), content.get("authority_key")
        try:
            trust = Trust.of(credentials)
            if not trust.rotation:  # With one, a zone may tolerate a certificate that it does not list.
                trust.holder_of(to_der(credentials.certificate))
            contacts = [wire.decode(Signed, base64.b64decode(text)) for text in content["first_contacts"]]
        except FogorchError as error:
            raise ValueError(error) from None
        authority = Authority(credentials.authority, key_from_pem(key)) if key else None
        return Enrolment(credentials, contacts, authority, tuple(map(str, content[files.JOIN_ENDPOINTS_KEY])))


def _free_user(trust: Trust, records: list[Signed]) -> str:
    """Returns a name that no account has, since the old administrator's may still be in use."""
    accounts = (signed for signed in records if signed.is_a(Account) and trust.admits(signed.certificate))
    taken = {trust.verify(Account, signed).record.name for signed in accounts}
    return next(
        name for name in ("admin", *(f"admin-{n + 2}" for n in range(len(taken)))) if name not in taken
    )
