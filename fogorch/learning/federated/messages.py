"""What is said in a federation. `protos/` says what each field means."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.codec.wire import Json
from fogorch.errors import InputError
from fogorch.learning.federated.federations import Federation, Method, RoundReport, Trace
from fogorch.learning.federated.registry import check_text
from fogorch.learning.federated.transfers import PIECE_BYTES, BlobRef
from fogorch.security.signing import Signed

AGGREGATOR = "*"
"""The seat of the owner's own program."""
NEXT = "next"
WORST_LOSS = 1e30
LONGEST_WAIT_S = 20.0
SILENCE_S = 30.0
"""After this long without a call, a round no longer waits for a member."""


@dataclass(frozen=True, slots=True)
class Seat:
    federation: str = ""
    seat: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Launch:
    federation: str
    which: str = ""


@dataclass(frozen=True, slots=True)
class Remark:
    federation: str
    text: str = ""
    member: str = ""
    score: float | None = None
    reward: float | None = None

    def __post_init__(self) -> None:
        check_text("a notice", self.text)
        if not (-1 <= (self.score or 0) <= 1 and 0 <= (self.reward or 0) <= WORST_LOSS):
            raise InputError("a score is from -1 to 1, and a reward is 0 or more")


@dataclass(frozen=True, slots=True)
class FederationList:
    federations: tuple[Federation, ...] = ()


@dataclass(frozen=True, slots=True)
class Cursor:
    federation: str
    after: int = 0
    wait_s: float = 0
    seat: str = ""


@dataclass(frozen=True, slots=True)
class Lineage:
    federation: Federation
    rounds: tuple[RoundReport, ...] = ()


@tagged("Letter")
@dataclass(frozen=True, slots=True)
class Letter:
    federation: str
    nonce: int
    to: str = ""
    body: Json = field(default_factory=dict)
    arrays: bytes = b""
    sender: str = ""
    round: int = 0
    number: int = 0

    def __post_init__(self) -> None:
        if len(self.arrays) > 4 * PIECE_BYTES:
            raise InputError("a message can hold 4 MiB of arrays; put larger ones into the registry")


@dataclass(frozen=True, slots=True)
class Letters:
    letters: tuple[Letter, ...] = ()


class Chore(StrEnum):
    WAIT = auto()
    END = auto()
    BEGIN = auto()
    TRAIN = auto()
    VALIDATE = auto()
    MERGE = auto()
    SERVE = auto()
    YIELD = auto()


@dataclass(frozen=True, slots=True)
class Offer:
    member: str
    samples: int
    blob: BlobRef


@dataclass(frozen=True, slots=True)
class WorkItem:
    chore: Chore
    id: int = 0
    round: int = 0
    base: BlobRef | None = None
    candidate: BlobRef | None = None
    incumbent: BlobRef | None = None
    offers: tuple[Offer, ...] = ()
    method: Method = Method.FEDAVG
    mu: float = 0
    settings: Json = field(default_factory=dict)
    remaining_s: float = 0
    attempt: int = 0
    ticket: Signed | None = None
    refusal: str = ""
    is_continued: bool = False


@dataclass(frozen=True, slots=True)
class Appraisal:
    """The loss of the model in use, and that of the candidate."""

    before: float
    after: float
    metrics: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if max(abs(self.before), abs(self.after)) > WORST_LOSS:
            raise InputError(f"a loss is at most {WORST_LOSS:g}")


@dataclass(frozen=True, slots=True)
class Outcome:
    item: int
    update: BlobRef | None = None
    samples: int = 0
    metadata: Json = field(default_factory=dict)
    appraisal: Appraisal | None = None
    excuse: str = ""
    traces: tuple[Trace, ...] = ()

    def __post_init__(self) -> None:
        check_text("an excuse", self.excuse)

    def without_data(self) -> "Outcome":
        return replace(self, update=self.update and replace(self.update, data=b""))


@dataclass(frozen=True, slots=True)
class Shift:
    federation: str
    seat: str = ""
    outcome: Outcome | None = None
    wait_s: float = 0
    ticket: Signed | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """A zone's answers, each with its ticket. Once they are `merged`, they are its one update."""

    shifts: tuple[Shift, ...]
    merged: Outcome | None = None


@dataclass(frozen=True, slots=True)
class Tally:
    awaited: int
