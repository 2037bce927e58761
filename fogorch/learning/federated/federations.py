"""A federation as its users see it. `protos/` says what each field means."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import TypeVar

from fogorch.codec.tags import tagged
from fogorch.codec.wire import Json
from fogorch.errors import InputError
from fogorch.learning.aggregation import Merged, Rule
from fogorch.learning.federated.registry import MAX_USERS, check_text, check_users
from fogorch.spec.names import check_name, several, suggestion
from fogorch.spec.ranking import rank

MAX_ROUNDS = 10_000
ON_DEVICE = "device."
"""In split learning, participants get the arrays whose names start with this."""

E = TypeVar("E", bound=StrEnum)


class Shape(StrEnum):
    STAR = auto()
    RING = auto()
    HIERARCHY = auto()


class Method(StrEnum):
    FEDAVG = auto()
    FEDPROX = auto()
    FEDSGD = auto()
    SPLIT = auto()


class Status(StrEnum):
    CREATED = auto()
    RUNNING = auto()
    FINISHED = auto()
    CANCELLED = auto()


@dataclass(frozen=True, slots=True)
class Definition:
    """What a federation's owner decides.

    `docs/guides/federations.md` explains each field. Words do for the enums.
    """

    name: str
    description: str = ""
    model: str = ""
    is_open: bool = False
    invited: tuple[str, ...] = ()
    fleets: tuple[str, ...] = ()
    rounds: int = 10
    quorum: int = 1
    per_round: int = 0
    deadline_s: float = 600
    shapes: tuple[Shape, ...] = (Shape.STAR,)
    method: Method = Method.FEDAVG
    mu: float = 0.01
    rule: Rule = Rule.GUARDED
    faulty: float = 0.2
    validate_every: int = 1
    reward: float = 100
    settings: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        tidied = {
            "model": check_name("model", self.model or check_name("federation", self.name)),
            "invited": several(self.invited),
            "fleets": several(self.fleets),
            "shapes": tuple(_choice("shape", Shape, shape) for shape in several(self.shapes)),
            "method": _choice("method", Method, self.method),
            "rule": _choice("rule", Rule, self.rule),
        }
        for name, tidy in tidied.items():
            object.__setattr__(self, name, tidy)
        check_name("federation", self.name)
        check_text("a description", self.description)
        check_users([*self.invited, *self.fleets])
        for what, value, least, most in (
            ("the number of rounds", self.rounds, 1, MAX_ROUNDS),
            ("the quorum", self.quorum, 1, MAX_USERS),
            ("the participants of a round", self.per_round or self.quorum, self.quorum, MAX_USERS),
            ("the deadline in seconds", self.deadline_s, 1, 7 * 86400),
            ("the number of shapes", len(self.shapes), 1, 100),
            ("mu", self.mu, 0, 1000),
            ("the faulty share", self.faulty, 0, 0.5),
            ("the rounds between validations", self.validate_every, 0, MAX_ROUNDS),
            ("the reward", self.reward, 0, 10**12),
        ):
            if not least <= value <= most:
                raise InputError(f"{what} must be from {least:,} to {most:,}, not {value}")
        if self.method in (Method.FEDSGD, Method.SPLIT):
            if Shape.HIERARCHY in self.shapes:
                raise InputError(f"in {self.method} participants take turns, so it has no hierarchy")
            if self.rule not in (Rule.GUARDED, Rule.VALIDATION):
                raise InputError(f"in {self.method} nothing is merged, so {self.rule} would have no effect")

    @property
    def needs_aggregator(self) -> bool:
        """A program of the owner's, with code or data that the controller lacks."""
        return self.method is Method.SPLIT or not self.rule.is_built_in

    def shape_of(self, round_number: int) -> Shape:
        if self.method in (Method.FEDSGD, Method.SPLIT):
            return Shape.RING
        return self.shapes[(round_number - 1) % len(self.shapes)]


@dataclass(frozen=True, slots=True)
class Participation:
    """`name` is a user's, or `USER/SEAT`. `score` is the mean over its `updates`, and `reward` the sum."""

    name: str
    zone: str = ""
    has_left: bool = False
    is_expelled: bool = False
    updates: int = 0
    left_out: int = 0
    score: float = 0
    reward: float = 0

    @property
    def user(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_active(self) -> bool:
        return not (self.has_left or self.is_expelled)


@dataclass(frozen=True, slots=True)
class Notice:
    time: float
    text: str


@tagged("Federation")
@dataclass(frozen=True, slots=True)
class Federation:
    """`round` rounds are done, and their result is `version`. Only the owner sees all `members`."""

    definition: Definition
    owner: str
    status: Status = Status.CREATED
    round: int = 0
    version: int = 0
    participants: int = 0
    members: tuple[Participation, ...] = ()
    notices: tuple[Notice, ...] = ()

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def is_over(self) -> bool:
        return self.status in (Status.FINISHED, Status.CANCELLED)

    @property
    def active(self) -> dict[str, Participation]:
        return {member.name: member for member in self.members if member.is_active}

    @property
    def ring(self) -> list[str]:
        """The order of the round that is under way. It is another in each."""
        return rank(f"{self.name}/{self.round + 1}", self.active)


@dataclass(frozen=True, slots=True)
class Trace:
    """One update: its SHA-512, that of the model that it began from, and, if it was left out, why."""

    member: str
    sha512: str = ""
    base: str = ""
    samples: int = 0
    metadata: Json = field(default_factory=dict)
    left_out: str = ""
    score: float = 0
    reward: float = 0
    node: str = ""


@tagged("RoundReport")
@dataclass(frozen=True, slots=True)
class RoundReport:
    """Its result is `version`. That is validated during the next round, and then `verdict` is set."""

    number: int
    shape: Shape
    opened_at: float
    duration_s: float
    version: int
    sha512: str
    updates: int
    traces: tuple[Trace, ...] = ()
    loss: float | None = None
    metrics: Json = field(default_factory=dict)
    verdict: str = ""


def findings_of(result: Merged) -> tuple[Trace, ...]:
    """What a merge has made of each update, in the form that the lineage and the wire hold."""
    return tuple(
        Trace(name, left_out=str(result.dropped.get(name, "")), score=score)
        for name, score in result.scores.items()
    )


def _choice(what: str, kind: type[E], word: str) -> E:
    if found := kind.__members__.get(word.upper().replace("-", "_")):
        return found
    known = [member.replace("_", "-") for member in kind]
    raise InputError(
        f"there is no {what} {word[:40]!r}{suggestion(word, known) or '; there are ' + ', '.join(known)}"
    )
