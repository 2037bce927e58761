"""What a node answers when it is asked to take work."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from fogorch.errors import InputError
from fogorch.spec.addresses import Address
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from fogorch.text import counted

MAX_TERM = 1e6
MAX_ANCHORS = 16


@dataclass(frozen=True, slots=True)
class Refusal:
    """`reason` completes "3 nodes ...", and is the same on all nodes that refuse alike. `detail` is not."""

    reason: str
    detail: str = ""
    is_unsupported: bool = False
    """By the node's runtime, so waiting will not help."""

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class Caveat(StrEnum):
    """A node takes the work although its estimate does not fit. It counts as one more taint in the score."""

    OVERSIZED = "oversized"
    LAST_COPY = "last-copy"
    REFUGE = "refuge"
    TRIAL = "trial"

    @property
    def meaning(self) -> str:
        return {
            Caveat.OVERSIZED: "its limits are more than any node has; say what it needs with a radar chart",
            Caveat.LAST_COPY: "it has run out of memory before, and no node has the room that it may need",
            Caveat.REFUGE: "this node may be short at its peaks, and takes it only because another is now",
            Caveat.TRIAL: "a few other services of its image and chart use more than there is room for",
        }[self]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Score:
    terms: Mapping[str, float]
    taints: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.terms or not all(abs(term) <= MAX_TERM for term in self.terms.values()):
            raise InputError(f"a score needs terms, each within {MAX_TERM:g} of zero")

    @property
    def total(self) -> float:
        return round(sum(self.terms.values()), 6)

    @property
    def rank(self) -> tuple[int, float]:
        """Higher is better. Fewer taints beat any total."""
        return -len(self.taints), self.total


@dataclass(frozen=True, slots=True)
class Bid:
    """One score for each further slot that the node would take, and why it would take no more.

    If it was asked about one replica, it says which volumes and paths of that are `present` and `missing`.
    """

    node: str
    scores: tuple[Score, ...] = ()
    refusal: Refusal | None = None
    present: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.scores and not self.refusal:
            raise InputError("a bid needs a score or a refusal")


@dataclass(frozen=True, slots=True)
class SlotAward:
    """The bids from which one slot's winner follows, each with one score at most."""

    group: str
    replica: int
    attempt: int
    bids: tuple[Bid, ...]
    shed: Resources | None = None
    moves: int = 0
    anchors: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_anchors(self.anchors)


def check_anchors(anchors: tuple[str, ...]) -> None:
    if len(anchors) > MAX_ANCHORS:
        raise InputError(f"work can be near {MAX_ANCHORS} addresses at most")
    for anchor in anchors:
        Address.parse(anchor)


def summarize_refusals(bids: Iterable[Bid]) -> str:
    """Such as "9 nodes short of memory, 3 without node.labels.gpu == true"."""
    counts = Counter(bid.refusal.reason for bid in bids if bid.refusal and not bid.scores)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    if not ranked:
        return "no node to ask"
    (reason, count), *others = ranked
    first = f"{counted(count, 'node')} {reason}"
    return ", ".join([first, *(f"{count} {reason}" for reason, count in others)])


@dataclass(frozen=True, slots=True)
class BidRequest:
    stack: str
    group: Group
    slots: int = 1
    volumes: tuple[str, ...] = ()
    known_tasks: int = 0
    in_place: bool = False
    shed: Resources | None = None
    anchors: tuple[str, ...] = ()
    replica: int | None = None

    def __post_init__(self) -> None:
        check_anchors(self.anchors)

    @property
    def is_fleeing(self) -> bool:
        """A node that is running out of memory asks for memory alone. Any other offer names some CPU too."""
        return self.shed is not None and not self.shed.cpu_millis
