"""What zones tell each other about themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed, Trust, require_author
from fogorch.spec.addresses import Address
from fogorch.spec.resources import Resources

CONTACTS = 3
MAX_FACTS = 128
MANY = "*"


@dataclass(frozen=True, slots=True)
class Contact:
    name: str
    address: str

    def __post_init__(self) -> None:
        Address.parse(self.address)


@tagged("ZoneCard", is_fleet_wide=True)
@dataclass(frozen=True, slots=True)
class ZoneRecord:
    """The part of a zone's summary that seldom changes. The first contact is its gateway.

    `facts` are the `key=value` that some node there has, in lower case. A key with many values has `MANY`.
    """

    zone: str
    number: int
    contacts: tuple[Contact, ...]
    facts: tuple[str, ...] = ()
    has_signer: bool = False

    def __post_init__(self) -> None:
        if not 0 < len(self.contacts) <= CONTACTS or len(self.facts) > MAX_FACTS:
            raise InputError(f"a zone record has 1 to {CONTACTS} contacts, and up to {MAX_FACTS} facts")

    @property
    def key(self) -> str:
        return zone_key(self.zone)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_own = (author.role, author.zone) == (Role.NODE, self.zone)
        require_author(author, is_own, f"the record of zone {self.zone}")


@dataclass(frozen=True, slots=True)
class FreeCapacity:
    """The part that changes: on each axis, the most that any one node has free. It is never stored."""

    zone: str
    largest: Resources
    age_s: float = 0.0


@tagged("Charter")
@dataclass(frozen=True, slots=True)
class HomeRecord:
    """Names a stack's home for life. Every request carries it, and two zones keep it for those who ask."""

    stack: str
    zone: str

    @property
    def key(self) -> str:
        return home_record_key(self.stack)

    @property
    def version(self) -> tuple[int, ...]:
        return ()

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.may_change(self.stack), f"the home record of {self.stack[:63]}")


@dataclass(frozen=True, slots=True)
class DirectorySync:
    """Between gateways. A question says how far the caller has read the other's log. An answer goes on."""

    log: int = 0
    position: int = 0
    records: Mapping[str, Signed] = field(default_factory=dict)
    capacities: tuple[FreeCapacity, ...] = ()
    has_more: bool = False
    digest: int = 0
    held: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ZoneRecords:
    zone_records: tuple[ZoneRecord, ...]


@dataclass(frozen=True, slots=True)
class HomeLocation:
    """With no `home_record` and some `unreachable` zones, the stack may exist all the same."""

    home_record: Signed | None = None
    unreachable: tuple[str, ...] = ()


def zone_key(zone: str) -> str:
    return f"zone/{zone}"


def home_record_key(stack: str) -> str:
    return f"charter/{stack}"
