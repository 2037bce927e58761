"""An agent's data folder, and the two ways in which it comes to belong to a cluster."""

import base64
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fogorch.core import files, wire
from fogorch.core.config import Config
from fogorch.core.errors import FogorchError
from fogorch.core.identity import (
    DEFAULT_ZONE,
    Authority,
    Credentials,
    Identity,
    Role,
    key_from_pem,
    key_to_pem,
    new_key,
)
from fogorch.core.joining import Wishes, joining
from fogorch.core.signing import Signed
from fogorch.core.tokens import Token
from node_agent.agent import Admittance
from node_agent.cluster import store

FORMAT = 1


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.state = self.path / "state.sqlite"
        self.samples = self.path / "samples.sqlite"
        self.processes = self.path / "processes"
        self.files = self.path / "files"
        self.admin_config = self.path / "admin.toml"
        self._identity = self.path / "node.toml"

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
        store.create(self.state)
        self._write(Admittance(authority.issue(identity, new_key()), authority=authority))

    def point_admin_at(self, address: str) -> None:
        """For a first start that failed, or that had the wrong address, before the file was taken away."""
        with suppress(FogorchError):
            config = Config.read(self.admin_config)
            if address not in config.nodes:
                replace(config, nodes=(address, *config.nodes)).write(self.admin_config)

    def join_cluster(self, wishes: Wishes, token: Token) -> None:
        with joining(self.path, wishes, token) as (credentials, cards):
            store.create(self.state)
            self._write(Admittance(credentials, cards))

    def _write(self, admittance: Admittance) -> None:
        content = {
            "credentials": admittance.credentials.to_pem(),
            "first_contacts": [
                base64.b64encode(wire.encode(card)).decode() for card in admittance.first_contacts
            ],
            **({"authority_key": key_to_pem(admittance.authority.key)} if admittance.authority else {}),
        }
        files.write_private(self._identity, FORMAT, content)
