"""Records of a later release, which this node stores and passes on by their headers alone.

It cannot tell who may sign such a record. So each author's are filed apart, under keys that no readable
record has, and can displace only that author's own. After an upgrade they are checked like any others.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from fogorch.records.requests import MAX_REQUEST_BYTES
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Header, Trust, Verified, require_author

AUTHOR_BYTES = 2**20
"""For each author but an administrator."""
POOL_BYTES = 32 * 2**20
"""For all administrators together, and as much again for all other authors."""

_MARK = "?"
_MAX_NAME_LENGTH, _MAX_VERSION_LENGTH = 1024, 16


@dataclass(frozen=True, slots=True)
class Opaque:
    header: Header

    @classmethod
    def of(cls, header: Header) -> "Opaque":
        return (FleetWideOpaque if header.is_fleet_wide else cls)(header)

    @property
    def key(self) -> str:
        return f"{_MARK}{self.header.author}/{self.header.kind}/{self.header.key}"

    @property
    def version(self) -> tuple[int, ...]:
        return self.header.version

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_small = len(self.key) <= _MAX_NAME_LENGTH and len(self.version) <= _MAX_VERSION_LENGTH
        require_author(author, is_small and "/" not in self.header.kind, "a record with that header")


class FleetWideOpaque(Opaque):
    """Gateways pass these on to every zone."""

    __slots__ = ()


class OpaqueBudget:
    def __init__(self) -> None:
        self._by_author: Counter[str] = Counter()
        self._by_pool: Counter[bool] = Counter()

    def fits(self, entry: Verified[Any], old: Verified[Any] | None) -> bool:
        growth, is_admin = _size(entry) - (_size(old) if old else 0), entry.author.role is Role.ADMIN
        return (
            len(entry.signed.payload) <= MAX_REQUEST_BYTES
            and self._by_pool[is_admin] + growth <= POOL_BYTES
            and (is_admin or self._by_author[entry.author.key] + growth <= AUTHOR_BYTES)
        )

    def count(self, entry: Verified[Any], times: int) -> None:
        if isinstance(entry.record, Opaque):
            self._by_author[entry.author.key] += times * _size(entry)
            self._by_pool[entry.author.role is Role.ADMIN] += times * _size(entry)


def is_opaque(key: str) -> bool:
    return key.startswith(_MARK)


def stated_key(key: str) -> str:
    """The key under which a node that can read the record files it."""
    return key.split("/", 2)[-1] if is_opaque(key) else key


def _size(entry: Verified[Any]) -> int:
    return len(entry.signed.payload) + len(entry.signed.certificate)
