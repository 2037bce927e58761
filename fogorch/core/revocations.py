"""Ends a key. Its calls are refused at once, and of its records only those stay valid that are named here.

An administrator revokes in two steps. The first names no records and spares every zone, so it only stops the
key from submitting more. The second names what the zones hold by then, and spares those that did not answer.

A revocation is never refused or dropped, whoever has been revoked meanwhile: that is what lets all nodes
agree in whatever order they hear. Several of one key all apply, so its holder cannot widen what stays valid.
"""

from dataclasses import dataclass
from functools import cached_property

from fogorch.core.identity import Identity, Role
from fogorch.core.signing import Trust, require_author

EVERY_ZONE = "*"


@dataclass(frozen=True)
class Revocation:
    """`holder` and `by` are fingerprints.

    `kept` are digests. In the `spared` zones, all records stay valid.
    """

    holder: str
    by: str
    name: str
    role: Role
    counter: int = 1
    kept: tuple[int, ...] = ()
    spared: tuple[str, ...] = (EVERY_ZONE,)

    @property
    def key(self) -> str:
        return revocation_key(self.holder, self.by)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, (author.role, author.key) == (Role.ADMIN, self.by), "a revocation")

    def allows(self, digest: int, zone: str) -> bool:
        return digest in self._kept or self.spares(zone)

    def spares(self, zone: str) -> bool:
        return zone in self.spared or EVERY_ZONE in self.spared

    @cached_property
    def _kept(self) -> frozenset[int]:
        return frozenset(self.kept)


@dataclass(frozen=True, slots=True)
class Inventory:
    """The digests of one key's records."""

    digests: tuple[int, ...] = ()
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Certificates:
    found: tuple[bytes, ...] = ()
    unreachable: tuple[str, ...] = ()


def revocation_key(holder: str, by: str) -> str:
    return f"revocation/{holder}/{by}"
