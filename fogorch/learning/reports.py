"""What users are told about learning."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.learning.messages import Phase, ZoneRound
from fogorch.records.estimates import Estimate
from fogorch.spec.usage import Usage


@dataclass(frozen=True, slots=True)
class RiskInfo:
    """Shares of about the last week: `observed` was short, and `exceeded` lay above the node's estimate."""

    promised: float
    observed: float
    exceeded: float
    measured_s: float
    scale: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class LearnerInfo:
    """`losses` are those of the models that it has, on its held-back samples. `uses` names one of them."""

    node: str
    zone: str
    samples: int
    uses: str
    losses: Mapping[str, float]
    global_version: int
    is_leading: bool
    last_round: ZoneRound | None
    risk: RiskInfo | None = None


@dataclass(frozen=True, slots=True)
class LearnerReport:
    learners: tuple[LearnerInfo, ...]
    unreachable: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ZonePart:
    """It has no `leader` until its update has come."""

    zone: str
    leader: str = ""
    nodes: int = 0
    samples: int = 0
    is_done: bool = False


@tagged("RoundInfo")
@dataclass(frozen=True, slots=True)
class RoundInfo:
    """`base` is the version that it began from. `change` is that of the loss, as a share. Times are Unix."""

    number: int
    phase: Phase
    opened_at: float
    ends_at: float = 0.0
    base: int = 0
    zones: tuple[ZonePart, ...] = ()
    dropped: Mapping[str, int] = field(default_factory=dict)
    outcome: str = ""
    loss: float = 0.0
    change: float = 0.0


@tagged("ReleaseInfo")
@dataclass(frozen=True, slots=True)
class ReleaseInfo:
    number: int
    checksum: str
    round: int = 0
    loss: float = 0.0
    is_damaged: bool = False


@dataclass(frozen=True, slots=True)
class ReleaseReport:
    """`current` is the version in force. Versions and rounds come oldest first."""

    controller: str
    current: int
    pinned: bool
    versions: tuple[ReleaseInfo, ...]
    rounds: tuple[RoundInfo, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """Puts version `number` in force."""

    number: int
    pinned: bool


@dataclass(frozen=True, slots=True)
class Advice:
    """For one replica of a service, over `measured_s`. An axis that is not measured keeps its level."""

    service: str
    measured_s: float
    radar: Mapping[str, float]
    asked: Usage
    mean: Usage
    peak: Usage
    reserved: Usage
    proposed: Mapping[str, float]
    notes: tuple[str, ...]
    estimate: Estimate | None = None


@dataclass(frozen=True, slots=True)
class AdviceReport:
    services: tuple[Advice, ...]
    unreachable: tuple[str, ...]
