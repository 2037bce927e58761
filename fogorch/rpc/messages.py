"""The arguments and replies of calls. `protos/` says what each field means."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.records.bids import Bid, BidRequest, SlotAward
from fogorch.records.members import Load, Rumor
from fogorch.records.tasks import Destination
from fogorch.rpc.reports import AuditEntry
from fogorch.security.identity import Role
from fogorch.security.signing import Signed


@dataclass(frozen=True, slots=True)
class Nothing:
    pass


@dataclass(frozen=True, slots=True)
class Query:
    stack: str = ""
    zone: str = ""
    is_fresh: bool = False


@dataclass(frozen=True, slots=True)
class EventQuery:
    stack: str = ""
    after: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class UsageQuery:
    stack: str = ""
    over_s: float = 0.0
    node: str = ""
    points: int = 0


@dataclass(frozen=True, slots=True)
class Ping:
    digest: int
    rumors: tuple[Rumor, ...] = ()
    loads: tuple[Load, ...] = ()


@dataclass(frozen=True, slots=True)
class Relay:
    target: str


@dataclass(frozen=True, slots=True)
class Relayed:
    answered: bool


@dataclass(frozen=True, slots=True)
class Presence:
    run_id: int
    uptime_s: float = 0.0
    address: str = ""


@dataclass(frozen=True, slots=True)
class News:
    records: tuple[Signed, ...] = ()
    rumors: tuple[Rumor, ...] = ()
    audit_entries: tuple[AuditEntry, ...] = ()


@dataclass(frozen=True, slots=True)
class Summary:
    buckets: tuple[int, ...]
    rumors: tuple[Rumor, ...]


@dataclass(frozen=True, slots=True)
class RecordVersion:
    key: str
    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Differences:
    buckets: tuple[int, ...]
    versions: tuple[RecordVersion, ...]
    rumors: tuple[Rumor, ...]
    settled: bool


@dataclass(frozen=True, slots=True)
class Wanted:
    keys: tuple[str, ...]
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Award:
    request: Signed
    slot_awards: tuple[SlotAward, ...]
    records: tuple[Signed, ...] = ()
    open_slots: int = 1


@dataclass(frozen=True, slots=True)
class Answer:
    bid: Bid
    records: tuple[Signed, ...] = ()


@dataclass(frozen=True, slots=True)
class SlotAwards:
    slot_awards: tuple[SlotAward, ...]


@dataclass(frozen=True, slots=True)
class BidQuery:
    bid_request: BidRequest
    node: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Bids:
    bids: tuple[Bid, ...]


@dataclass(frozen=True, slots=True)
class Stored:
    copies: int
    superseded: bool


@dataclass(frozen=True, slots=True)
class Contacts:
    addresses: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class MoveOrder:
    """One that `is_by_user` takes nothing from the host's budget of moves."""

    stack: str
    group: str
    replica: int
    attempt: int
    to: Destination
    why: str
    is_by_user: bool = False


@dataclass(frozen=True, slots=True)
class MoveAnswer:
    obstacle: str = ""


@dataclass(frozen=True, slots=True)
class StackRecords:
    node: str
    request: Signed | None
    bindings: tuple[Signed, ...]
    zone: str = ""
    unreachable: tuple[str, ...] = ()
    rollout: Signed | None = None
    broken: tuple[str, ...] = ()
    protocol: int = 0
    version_floor: Signed | None = None


@dataclass(frozen=True, slots=True)
class JoinRequest:
    secret: bytes
    public_key: bytes
    name: str
    may_rename: bool
    zone: str
    labels: Mapping[str, str]
    role: Role = Role.NODE


@dataclass(frozen=True, slots=True)
class LearningEndpoints:
    controllers: tuple[Signed, ...] = ()
    zone_aggregator: str = ""


@tagged("Renewal")
@dataclass(frozen=True, slots=True)
class Renewal:
    node_labels: Signed | None = None
    new_key: bytes = b""
    rotation: bytes = b""


@dataclass(frozen=True, slots=True)
class SignerReply:
    certificate: bytes
    first_contacts: tuple[Signed, ...] = ()
    join_endpoints: tuple[str, ...] = ()
    authority_key: bytes = b""
