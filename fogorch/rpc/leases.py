"""What the host of a fenced service says to its voters."""

from dataclasses import dataclass
from enum import StrEnum, auto


class LeaseAction(StrEnum):
    ACQUIRE = auto()
    RENEW = auto()
    RELEASE = auto()
    RECALL = auto()
    """A voter that has lost its lease grants asks another for its highest token."""


@dataclass(frozen=True, slots=True)
class LeaseRequest:
    stack: str
    service: str
    replica: int
    voters: tuple[str, ...]
    action: LeaseAction
    token: int
    duration_s: float


@dataclass(frozen=True, slots=True)
class Vote:
    """`token` is the highest that the voter has granted. `holder` is the node that keeps it from granting."""

    is_granted: bool
    token: int = 0
    holder: str = ""
    is_unsure: bool = False
