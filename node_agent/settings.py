"""What an operator can choose about an agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from fogorch.learning.estimator import RISK
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.plugins import Plugin
from fogorch.records.taints import LOAD_TAINTS, Taint
from fogorch.security.identity import LIFE_S
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.usage import Reaction


@dataclass(frozen=True, slots=True)
class Timing:
    probe_interval_s: float
    probe_timeout_s: float
    suspicion_s: float
    """How long a suspect has to answer before its work is replaced."""
    absence_s: float
    """The same for a node that stopped cleanly."""
    settle_s: float
    """How long a starting node waits for the others, if none of them has been up for longer."""
    call_timeout_s: float
    gossip_interval_s: float
    sync_interval_s: float
    retry_s: float
    """The first pause before work that found no node is offered again."""
    refill_interval_s: float
    """The pause between replacements on a node that has lost most of its zone."""
    engine_grace_s: float
    """How long the container engine may be away before its work is handed to other nodes."""
    zone_grace_s: float
    """How long a whole zone may be silent before work that asks for it is started elsewhere."""
    lease_s: float
    """How long a fenced container may run without hearing from its voters."""


LAN = Timing(
    probe_interval_s=0.7,
    probe_timeout_s=0.5,
    suspicion_s=1.8,
    absence_s=120,
    settle_s=20,
    call_timeout_s=1.5,
    gossip_interval_s=0.05,
    sync_interval_s=1,
    retry_s=1,
    refill_interval_s=10,
    engine_grace_s=30,
    zone_grace_s=30,
    lease_s=10,
)
WAN = Timing(
    probe_interval_s=6,
    probe_timeout_s=4,
    suspicion_s=45,
    absence_s=600,
    settle_s=120,
    call_timeout_s=8,
    gossip_interval_s=0.5,
    sync_interval_s=10,
    retry_s=5,
    refill_interval_s=60,
    engine_grace_s=120,
    zone_grace_s=300,
    lease_s=60,
)
TIMINGS = {"lan": LAN, "wan": WAN}


@dataclass(frozen=True, slots=True)
class TaintRules:
    """Thresholds are shares of the node's capacity. At 1 there is none."""

    tainted_at: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(LOAD_TAINTS, 0.6))
    full_at: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(LOAD_TAINTS, 0.9))
    strict: bool = False
    own: tuple[Taint, ...] = ()


@dataclass(frozen=True, slots=True)
class Monitoring:
    sample_s: float = 5
    step_s: float = 60
    """What one row covers: a whole number of samples."""
    learn_rows: int = 0
    """0 leaves it to the detector."""
    detector: str = "default"
    samples_bytes: int = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Responses:
    on_anomaly: tuple[Reaction, ...] = ()
    webhook: str = ""
    cool_down_s: float = 900
    shed_after_s: float = 300
    moves_per_day: int = 6


class Scope(StrEnum):
    """How far what a node learns is shared. Anything less than the fleet is for comparison."""

    NONE = auto()
    NODE = auto()
    ZONE = auto()
    FLEET = auto()


@dataclass(frozen=True, slots=True)
class Learning:
    risk: float = RISK
    train_below: float = 0.5
    """A share of the node's CPU."""
    round_every_s: float = 3600
    scope: Scope = Scope.FLEET
    starting: StartingModel | None = None
    """None stands for the one that ships."""


@dataclass(frozen=True, slots=True)
class Settings:
    address: str
    """Where the other nodes reach this one."""
    timing: Timing = LAN
    taints: TaintRules = field(default_factory=TaintRules)
    monitoring: Monitoring = field(default_factory=Monitoring)
    responses: Responses = field(default_factory=Responses)
    learning: Learning = field(default_factory=Learning)
    plugin: Plugin = field(default_factory=Plugin)
    accelerators: tuple[Accelerator, ...] = ()
    certificate_life_s: float = LIFE_S
    """Of those that it issues, as a signer."""
