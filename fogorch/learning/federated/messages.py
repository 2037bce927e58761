"""The messages of a federation. `protos/` says what each field means."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Self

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
class FederationRef:
    federation: str = ""
    seat: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class StartRequest:
    federation: str
    which: str = ""


@dataclass(frozen=True, slots=True)
class Annotation:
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
class Mail:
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
class MailList:
    messages: tuple[Mail, ...] = ()


class WorkKind(StrEnum):
    WAIT = auto()
    END = auto()
    INITIALIZE = auto()
    TRAIN = auto()
    VALIDATE = auto()
    MERGE = auto()
    SERVE = auto()
    GET_WEIGHTS = auto()


@dataclass(frozen=True, slots=True)
class UpdateRef:
    member: str
    samples: int
    blob: BlobRef


@dataclass(frozen=True, slots=True)
class WorkItem:
    kind: WorkKind
    id: int = 0
    round: int = 0
    base: BlobRef | None = None
    candidate: BlobRef | None = None
    incumbent: BlobRef | None = None
    updates: tuple[UpdateRef, ...] = ()
    method: Method = Method.FEDAVG
    mu: float = 0
    settings: Json = field(default_factory=dict)
    remaining_s: float = 0
    attempt: int = 0
    ticket: Signed | None = None
    refusal: str = ""
    is_continued: bool = False

    def without_data(self) -> Self:
        base, candidate = (blob and blob.without_data() for blob in (self.base, self.candidate))
        return replace(self, base=base, candidate=candidate)


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The loss of the model in use, and that of the candidate."""

    before: float
    after: float
    metrics: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if max(abs(self.before), abs(self.after)) > WORST_LOSS:
            raise InputError(f"a loss is at most {WORST_LOSS:g}")


@dataclass(frozen=True, slots=True)
class WorkResult:
    item: int
    update: BlobRef | None = None
    samples: int = 0
    metadata: Json = field(default_factory=dict)
    evaluation: Evaluation | None = None
    skip_reason: str = ""
    traces: tuple[Trace, ...] = ()

    def __post_init__(self) -> None:
        check_text("an excuse", self.skip_reason)

    def without_data(self) -> Self:
        return replace(self, update=self.update and self.update.without_data())


@dataclass(frozen=True, slots=True)
class WorkRequest:
    federation: str
    seat: str = ""
    result: WorkResult | None = None
    wait_s: float = 0
    ticket: Signed | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    """A zone's results, each with its ticket. `merged` is the one update that the gateway made of them."""

    requests: tuple[WorkRequest, ...]
    merged: WorkResult | None = None


@dataclass(frozen=True, slots=True)
class BatchStatus:
    awaited: int
