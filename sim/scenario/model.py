"""What a scenario says. A `Node` is kept where an error may later have to name its line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from controller.estimator.rounds import Policy
from fogorch.compose.node import Node
from fogorch.compose.source import Place
from fogorch.records.topology import Link, Topology
from fogorch.spec.resources import Resources
from fogorch.spec.usage import Usage
from node_agent.settings import Settings
from sim.replay.traces import Trace

FORMAT = 1


class Scheduler(StrEnum):
    FOGORCH = auto()
    RANDOM = auto()
    ROUND_ROBIN = "round-robin"
    CENTRAL = auto()
    VPA = auto()
    ALL_KNOWING = "all-knowing"


BASELINES = tuple(Scheduler)[1:]


class Arm(StrEnum):
    """Who learns from whose samples."""

    NONE = auto()
    NODE = auto()
    ZONE = auto()
    FEDERATED = auto()
    POOLED = auto()


class FaultKind(StrEnum):
    CRASH = auto()
    ISOLATE = auto()
    CUT = auto()
    LOSS = auto()


@dataclass(frozen=True, slots=True)
class NetworkSpec:
    """Each vertex has a position, and a name that can name a zone. Only a tree's sites have `tiers`."""

    name: str
    topology: Topology
    losses: Mapping[Link, float]
    tiers: Mapping[str, str]

    @property
    def sites(self) -> list[str]:
        return [vertex.name for vertex in self.topology.vertices]


@dataclass(frozen=True, slots=True)
class NodeClass:
    name: str
    count: int
    capacity: Resources
    labels: Mapping[str, str]
    sites: tuple[str, ...]
    place: Place = field(compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class UsageModel:
    """An axis that `means` leaves out gets `share` of what was asked for. With `traces`, only they count."""

    means: Usage
    share: float
    daily: float
    noise: float
    spread: float
    traces: tuple[Trace, ...]


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    compose: Node
    count: int
    start_s: float
    end_s: float
    lifetime_s: float
    """The mean. With 0 they stay."""
    sites: tuple[str, ...]
    use: UsageModel
    written: Node
    per_site: int = 0
    """If it is not 0, each site gets this many."""


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a run that its figures of work, use and overload cover. With no `sites` it covers all."""

    start_s: float
    end_s: float
    sites: tuple[str, ...] = ()

    def overlap_s(self, start_s: float, end_s: float) -> float:
        return max(0, min(end_s, self.end_s) - max(start_s, self.start_s))


@dataclass(frozen=True, slots=True)
class Fault:
    kind: FaultKind
    target: Node
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class Scenario:
    """`notes` say where a run departs from a real fleet's defaults, and what was assumed."""

    name: str
    about: str
    seed: int
    duration_s: float
    network: NetworkSpec
    sdn: bool
    classes: tuple[NodeClass, ...]
    zone_size: int
    settings: Settings
    controller: Policy | None
    learning: Arm
    window: Window
    workloads: tuple[Workload, ...]
    faults: tuple[Fault, ...]
    baselines: tuple[Scheduler, ...]
    notes: tuple[str, ...]

    @property
    def nodes(self) -> int:
        return sum(each.count for each in self.classes)

    @property
    def deployments(self) -> int:
        return sum(each.count for each in self.workloads)
