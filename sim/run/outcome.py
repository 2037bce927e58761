"""What a run reports. `docs/guides/simulator.md` defines each figure, and None means nothing to measure."""

from collections.abc import Mapping
from dataclasses import dataclass

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Figures:
    scheduler: str
    placed: int
    placed_work: float | None
    delay_median_s: float | None
    delay_p99_s: float | None
    round_trip_ms: float | None
    cpu_used: float
    memory_used: float
    overload: float
    outages: int
    unrecovered: int
    recovery_median_s: float | None
    recovery_longest_s: float | None
    oom_kills: int | None = None
    moves: int = 0
    messages_per_placement: float | None = None
    nodes_scored_per_placement: float | None = None
    idle_messages_per_node_s: float | None = None
    idle_bytes_per_node_s: float | None = None
    busiest_calls_per_s: float | None = None


@dataclass(frozen=True, slots=True)
class TimelinePoint:
    time_s: float
    running: int
    waiting: int
    cpu_used: float
    memory_used: float
    cpu_reserved: float
    memory_reserved: float
    overload: float
    messages_per_node_s: float
    loss_starting: float | None = None
    loss_zone: float | None = None
    loss_global: float | None = None


@dataclass(frozen=True, slots=True)
class DeploymentResult:
    """What became of one deployment. `nodes` are where its containers first ran."""

    stack: str
    workload: str
    entry: str
    arrived_s: float
    delay_s: float | None
    round_trip_ms: float | None
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class SiteFigures:
    """Means over the run."""

    nodes: int
    containers: float
    cpu_used: float
    memory_used: float


@dataclass(frozen=True, slots=True)
class Outcome:
    figures: Figures
    timeline: tuple[TimelinePoint, ...]
    deployment_results: tuple[DeploymentResult, ...]
    recoveries_s: tuple[float, ...]
    sites: Mapping[str, SiteFigures]


@dataclass(frozen=True, slots=True)
class Result:
    """fogorch's outcome comes first. `wall_s` is for all of them, and for the warm-up."""

    outcomes: tuple[Outcome, ...]
    history_digest: str
    calls: Mapping[str, int]
    warm_up_s: float
    wall_s: float
    peak_memory_bytes: int
    notes: tuple[str, ...]
