"""The messages of the estimator's rounds. `protos/` says what each field means."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.learning.profiles import MAX_PROFILES, Profile
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed, Trust, require_author

RELEASE_KEY = "model/estimator"
MAX_LOSS = 1e6
MAX_COUNT = 2**32 - 1
_MAX_REASONS, _MAX_REASON = 16, 64


@tagged("Model")
@dataclass(frozen=True, slots=True)
class Model:
    data: bytes
    checksum: str


@tagged("Release")
@dataclass(frozen=True, slots=True)
class Release:
    """The global model that is in force. `serial` goes up even when `number` is rolled back."""

    serial: int
    number: int
    model: Model
    pinned: bool = False
    profiles: tuple[Profile, ...] = ()

    @property
    def key(self) -> str:
        return RELEASE_KEY

    @property
    def version(self) -> tuple[int, ...]:
        return (self.serial,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.CONTROLLER, "a model")


@dataclass(frozen=True, slots=True)
class Candidacy:
    spare: float
    has_samples: bool
    is_leading: bool = False
    has_led: bool = False


@dataclass(frozen=True, slots=True)
class LeadRequest:
    round: int
    alone: bool
    learners: tuple[str, ...]
    remaining_s: float


@dataclass(frozen=True, slots=True)
class TrainRequest:
    round: int
    base: Model
    remaining_s: float


@tagged("Update")
@dataclass(frozen=True, slots=True)
class Update:
    """From a node to its leader, or from a leader to the controller. With no samples it has no model."""

    round: int
    base: str
    samples: int = 0
    model: Model | None = None
    nodes: int = 1
    dropped: Mapping[str, int] = field(default_factory=dict)
    profiles: tuple[Profile, ...] = ()

    def __post_init__(self) -> None:
        if len(self.profiles) > MAX_PROFILES:
            raise InputError(f"an update can have {MAX_PROFILES} profiles")
        if len(self.dropped) > _MAX_REASONS or any(len(reason) > _MAX_REASON for reason in self.dropped):
            raise InputError("an update gives too many reasons, or too long a one")


@dataclass(frozen=True, slots=True)
class EvaluateRequest:
    round: int
    model: Model
    is_global: bool


@tagged("Verdict")
@dataclass(frozen=True, slots=True)
class Verdict:
    round: int
    checksum: str
    before: float
    after: float

    def __post_init__(self) -> None:
        if not (0 <= self.before <= MAX_LOSS and 0 <= self.after <= MAX_LOSS):
            raise InputError(f"a loss is between 0 and {MAX_LOSS:g}")


@dataclass(frozen=True, slots=True)
class Verdicts:
    round: int
    verdicts: tuple[Signed, ...] = ()


@dataclass(frozen=True, slots=True)
class ZoneRound:
    """How a round went in one zone. `model` is set if it became the zone's."""

    round: int
    alone: bool
    leader: str
    nodes: int
    dropped: Mapping[str, int]
    outcome: str
    model: Model | None = None


class Phase(StrEnum):
    TRAINING = auto()
    JUDGING = auto()
    CLOSED = auto()


@dataclass(frozen=True, slots=True)
class CheckIn:
    serial: int = 0
    release: Signed | None = None
    wants_candidate: bool = False
    checksum: str = ""


@dataclass(frozen=True, slots=True)
class RoundStatus:
    round: int
    phase: Phase
    remaining_s: float
    is_due: bool
    serial: int
    release: Signed | None = None
    candidate: Model | None = None
    revoked: int = 0
