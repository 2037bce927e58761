"""Which zone fills which of a stack's slots, and what zones say to each other about that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from fogorch.codec.tags import tagged
from fogorch.records.bids import Bid, BidRequest
from fogorch.records.tasks import State, Task
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed, Trust, require_author
from fogorch.spec.resources import Resources


@dataclass(frozen=True, slots=True)
class SlotAssignment:
    """`zone` fills the slot. A copy in `former` may run on, but is not replaced there.

    `shed` and `moves` are as for a task, and carry its offer to the new zone. `origins` are the zones that
    the slot has had to leave, the first one first.
    """

    group: str
    replica: int
    zone: str
    attempt: int = 1
    former: str = ""
    shed: Resources | None = None
    moves: int = 0
    origins: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Anchors:
    addresses: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a service that others depend on has come, in that revision of its group."""

    service: str
    revision: str
    is_done: bool
    is_healthy: bool = False
    is_pending: bool = False
    """It has not even started."""
    has_failed: bool = False

    @property
    def state(self) -> State:
        if self.is_done or self.is_healthy:
            return State.DONE if self.is_done else State.RUNNING
        if self.has_failed:
            return State.UNHEALTHY
        return State.STARTING if self.is_pending else State.CHECKING


@tagged("Allotment")
@dataclass(frozen=True)
class ZoneAssignment:
    """A slot that is not listed belongs to the stack's home, or to the zone of its data.

    The home's assignment names the `followers`, which get the stack's records, and the `standby` zone. That
    zone signs an assignment of its own while it stands in. `former_followers` may still have volumes, so each
    is listed with the last purge number that it has heard. Once the stack is removed, `progress` lists only
    the services that have to run on, since what depends on them has yet to stop. `superseded` names the old
    copies of services that are in other slots now, once those have started in some zone. `down` names the
    groups that wait with no copy in any zone.
    """

    stack: str
    zone: str
    epoch: int = 0
    slots: tuple[SlotAssignment, ...] = ()
    followers: tuple[str, ...] = ()
    standby: str = ""
    anchors: Mapping[str, Anchors] = field(default_factory=dict)
    progress: tuple[Progress, ...] = ()
    former_followers: Mapping[str, int] = field(default_factory=dict)
    superseded: tuple[str, ...] = ()
    down: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return assignment_key(self.stack, self.zone)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.epoch,)

    @cached_property
    def by_slot(self) -> Mapping[tuple[str, int], SlotAssignment]:
        return {(assigned.group, assigned.replica): assigned for assigned in self.slots}

    def unaware_of(self, purge: int) -> list[str]:
        return sorted(zone for zone, heard in self.former_followers.items() if heard != purge)

    def check_author(self, author: Identity, trust: Trust) -> None:
        allowed = (author.role, author.zone) == (Role.NODE, self.zone)
        require_author(author, allowed, f"zone {self.zone}'s assignment of {self.stack}")


@dataclass(frozen=True, slots=True)
class PlacedTask:
    """A copy on a node that is not lost."""

    address: str
    task: Task
    node: str = ""


@dataclass(frozen=True, slots=True)
class ZoneStatus:
    """One zone's side of a stack. `digest` covers its request, assignment and bindings.

    `stuck` names the groups whose auctions there find no node. `held` has the digest of each of its records.
    """

    stack: str
    digest: int = 0
    records: tuple[Signed, ...] = ()
    copies: tuple[PlacedTask, ...] = ()
    stuck: tuple[str, ...] = ()
    held: tuple[int, ...] = ()


@tagged("ZoneSighting")
@dataclass(frozen=True, slots=True)
class Sighting:
    """What a zone ran when the stack's home last heard from it. `seen_at` is for display."""

    stack: str
    zone: str
    number: int
    seen_at: float
    copies: tuple[PlacedTask, ...] = ()
    is_silent: bool = False

    @property
    def key(self) -> str:
        return sighting_key(self.stack, self.zone)

    @property
    def protocol(self) -> int:
        return 1

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.NODE, f"a sighting of {self.stack}")


@dataclass(frozen=True, slots=True)
class ZoneBidRequest:
    """The zones in `also` are asked whatever their summaries say. With `only`, no others are.

    The zone `besides` is not asked.
    """

    bid_request: BidRequest
    also: tuple[str, ...] = ()
    only: bool = False
    besides: str = ""


@dataclass(frozen=True, slots=True)
class ZoneBid:
    """A zone's answer: the bids of its best nodes, or the `reason` why it has none.

    For work that runs already, `layout` is a digest of the zone's nodes and its distance from the anchors. A
    node with room for it last returned, was opened or had work leave it `opened_ago_s`.
    """

    zone: str
    bids: tuple[Bid, ...] = ()
    reason: str = ""
    tier: int = 0
    round_trip_ms: float = 0.0
    is_silent: bool = False
    layout: int = 0
    opened_ago_s: float | None = None


@dataclass(frozen=True, slots=True)
class ZoneBids:
    """`ruled_out` counts the zones that were not asked, because of their summaries."""

    bids: tuple[ZoneBid, ...] = ()
    ruled_out: int = 0


def assignment_key(stack: str, zone: str) -> str:
    return f"allotment/{zone}/{stack}"


def sighting_key(stack: str, zone: str) -> str:
    return f"sighting/{stack}/{zone}"
