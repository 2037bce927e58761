"""A user's settings: credentials, and nodes to reach the cluster through."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fogorch.codec import files
from fogorch.security.identity import Credentials
from fogorch.spec.addresses import Address

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Config:
    nodes: tuple[str, ...]
    credentials: Credentials
    join_endpoints: tuple[str, ...] = ()
    """Where the signers renew a certificate that has expired."""

    @classmethod
    def read(cls, path: Path) -> Config:
        with files.reading(path, FORMAT) as content:
            nodes = content["nodes"]
            if not isinstance(nodes, list) or not nodes:
                raise ValueError('nodes must list at least one address, like ["10.0.0.5:7400"]')
            addresses = tuple(str(Address.parse(node)) for node in nodes)
            join_endpoints = tuple(map(str, content.get(files.JOIN_ENDPOINTS_KEY, ())))
            return cls(addresses, Credentials.from_pem(content["credentials"]), join_endpoints)

    def write(self, path: Path) -> None:
        content: dict[str, object] = {"nodes": self.nodes, files.JOIN_ENDPOINTS_KEY: self.join_endpoints}
        files.write_private(path, FORMAT, content | {"credentials": self.credentials.to_pem()})
