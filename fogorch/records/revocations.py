"""Ends a key. Its calls are refused at once, and of its records only those stay valid that are named here.

An administrator revokes in two steps. The first names no zones, so it only stops the key from submitting
more. The second names what is held by then, and the zones that could vouch for having counted it all. A
signer takes the first step alone, for a key that its user has replaced.

A revocation is never refused or dropped, whoever has been revoked meanwhile: that is what lets all nodes
agree in whatever order they hear. Several of one key all apply, so its holder cannot widen what stays valid.
"""

from dataclasses import dataclass
from functools import cached_property

from fogorch.codec.tags import tagged
from fogorch.security.identity import USERS, Identity, Role
from fogorch.security.signing import Signed, Trust, require_author

EVERY_ZONE = "*"


@tagged("Revocation", is_fleet_wide=True)
@dataclass(frozen=True)
class Revocation:
    """`holder` and `by` are fingerprints. Outside the `zones`, all records stay valid.

    `kept` are digests, and `hashes` are the same in full, unless release 0.1.0 has counted them.
    """

    holder: str
    by: str
    name: str
    role: Role
    counter: int = 1
    kept: tuple[int, ...] = ()
    zones: tuple[str, ...] = ()
    hashes: tuple[bytes, ...] = ()

    @property
    def key(self) -> str:
        return revocation_key(self.holder, self.by)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_change_of_key = author.signer and self.role in USERS and not self.zones
        is_allowed = author.key == self.by and (author.role is Role.ADMIN or is_change_of_key)
        require_author(author, is_allowed, "a revocation")

    def allows(self, record_hash: bytes, zone: str) -> bool:
        is_kept = record_hash in self._kept or record_hash[:8] in self._kept
        return is_kept or not {zone, EVERY_ZONE} & {*self.zones}

    @cached_property
    def _kept(self) -> frozenset[bytes]:
        short = {digest.to_bytes(8) for digest in self.kept} - {full[:8] for full in self.hashes}
        return frozenset({*short, *self.hashes})


@dataclass(frozen=True, slots=True)
class Inventory:
    """The digests of one key's records, in the `zones` that have counted them."""

    digests: tuple[int, ...] = ()
    zones: tuple[str, ...] = ()
    unreachable: tuple[str, ...] = ()
    hashes: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class Certificates:
    """Those that are in force, and the revocations of such as have yet to apply in every zone."""

    found: tuple[bytes, ...] = ()
    unfinished: tuple[Signed, ...] = ()
    unreachable: tuple[str, ...] = ()
    zones: tuple[str, ...] = ()
    """If no name was asked for, those that have listed all their certificates."""
    revocations: tuple[Signed, ...] = ()
    """If no name was asked for, all that the signers have."""


def revocation_key(holder: str, by: str) -> str:
    return f"revocation/{holder}/{by}"
