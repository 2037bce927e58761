"""What a node tells a user about the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto

from fogorch.records.bids import Bid
from fogorch.records.estimates import Estimate
from fogorch.records.members import Liveness
from fogorch.records.rollouts import FailedCopy, GroupUpdate
from fogorch.records.taints import Taint
from fogorch.records.tasks import MoveReason, State
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Port
from fogorch.spec.usage import Anomaly, Usage


@dataclass(frozen=True, slots=True)
class NodeInfo:
    """`used` is the latest load that gossip brought, if any. `expires_at` is when its certificate ends."""

    name: str
    address: str
    state: Liveness
    zone: str
    labels: Mapping[str, str]
    signer: bool
    arch: str
    runtime: str
    tasks: int
    capacity: Resources
    reserved: Resources
    used: Resources | None
    taints: tuple[Taint, ...] = ()
    accelerators: tuple[Accelerator, ...] = ()
    expires_at: float = 0.0
    release: str = ""


@dataclass(frozen=True, slots=True)
class NodeReport:
    nodes: tuple[NodeInfo, ...]
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """One service of one slot. `current` is false for a copy that is on its way out, or not yet updated.

    `found_volumes` are the paths of its image's volumes that no deploy has known of. With
    `is_image_outdated`, its image's name stands for another on that node. One that `awaits_deploy` has failed
    or been stopped by hand. One that `is_too_far` is over its `max_latency_ms`.

    `version` is the last one of its stack in which its group had that `revision`, or 0 if that is not known.
    One that `is_on_trial` has been updated, and has yet to pass. The zone of one that `is_offline` is silent.
    """

    stack: str
    service: str
    group: str
    replica: int
    state: State
    node: str = ""
    attempt: int = 0
    current: bool = True
    restarts: int = 0
    detail: str = ""
    ports: tuple[Port, ...] = ()
    zone: str = ""
    is_job: bool = False
    found_volumes: tuple[str, ...] = ()
    is_image_outdated: bool = False
    awaits_deploy: bool = False
    is_too_far: bool = False
    revision: str = ""
    version: int = 0
    is_on_trial: bool = False
    is_offline: bool = False


@dataclass(frozen=True, slots=True)
class SilentZone:
    """When it was last heard, and the oldest version that it ran then. Either is 0 if it is not known."""

    zone: str
    seen_at: float = 0.0
    version: int = 0


@dataclass(frozen=True, slots=True)
class TaskReport:
    """For one stack, `version` and `digest` name the request that the tasks are compared with."""

    tasks: tuple[TaskInfo, ...]
    version: int = 0
    digest: int = 0
    unreachable: tuple[str, ...] = ()
    updates: tuple[GroupUpdate, ...] = ()
    failures: tuple[FailedCopy, ...] = ()
    silent: tuple[SilentZone, ...] = ()


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a slot is, or would go, and the bids behind that. `node` is empty while nothing fits."""

    group: str
    services: tuple[str, ...]
    replicas: tuple[int, ...]
    node: str
    summary: str
    bids: tuple[Bid, ...] = ()
    zone: str = ""
    estimates: tuple[Estimate, ...] = ()


@dataclass(frozen=True, slots=True)
class PlacementReport:
    placements: tuple[Placement, ...]


class MoveState(StrEnum):
    PLANNED = auto()
    STARTED = auto()
    DONE = auto()
    FAILED = auto()
    STAYING = auto()
    """It is out of place, but may not move or has nowhere to go."""


@dataclass(frozen=True, slots=True)
class MoveInfo:
    """A task that would be better off elsewhere. `why` is its reason in words.

    `detail` says why it stays, or has failed to move.
    """

    stack: str
    group: str
    replica: int
    services: tuple[str, ...]
    attempt: int
    node: str
    zone: str
    state: MoveState
    reason: MoveReason
    why: str
    to_node: str = ""
    to_zone: str = ""
    detail: str = ""


@dataclass(frozen=True, slots=True)
class MoveReport:
    moves: tuple[MoveInfo, ...]
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Event:
    """`time` is in Unix seconds by the node's own clock, and is for display only."""

    time: float
    node: str
    number: int
    kind: str
    stack: str
    message: str
    anomaly: Anomaly | None = None


@dataclass(frozen=True, slots=True)
class EventReport:
    """Each node keeps its own events, so those of the `unreachable` ones are missing."""

    events: tuple[Event, ...]
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """One line of the audit trail. `time` is by the clock of the `node` that took the change in."""

    time: float
    node: str
    user: str
    kind: str
    stack: str
    message: str


@dataclass(frozen=True, slots=True)
class AuditReport:
    """Three nodes hold each change, so it is complete unless as many are `unreachable`."""

    deeds: tuple[AuditEntry, ...]
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Point:
    """One stretch of a series. It ends at `time`, by the clock that also dates the node's events."""

    time: float
    mean: Usage
    peak: Usage


@dataclass(frozen=True, slots=True)
class UsageInfo:
    """One container or, with no `stack`, a host, whose `limits` are its capacity.

    Over a length of time, `used` is the mean and there is a `peak`. `detector` is its detector's state.
    """

    node: str
    stack: str
    service: str
    replica: int
    used: Usage
    peak: Usage
    reserved: Resources
    limits: Resources
    detector: str
    score: float
    series: tuple[Point, ...] = ()


@dataclass(frozen=True, slots=True)
class UsageReport:
    rows: tuple[UsageInfo, ...]
    unreachable: tuple[str, ...] = ()
