"""What users are told about an estimate: where it comes from, and how sure it is."""

from dataclasses import dataclass
from enum import StrEnum, auto

from fogorch.spec.usage import Usage


class Source(StrEnum):
    """Where an estimate mainly comes from."""

    CHART = auto()
    NODE = auto()
    ZONE = auto()
    FLEET = auto()


class Confidence(StrEnum):
    """By how long a stretch of use has been seen: under a day, under a week, or a week."""

    LOW = auto()
    MEDIUM = auto()
    HIGH = auto()


@dataclass(frozen=True, slots=True)
class Estimate:
    """What `node` expects of one replica over the next week.

    It exceeds `usual` half of the time, and `high` for the share `risk` of it.
    That rests on `services` that have been measured for up to `measured_s`.
    """

    service: str
    node: str
    source: Source
    confidence: Confidence
    services: int
    measured_s: float
    risk: float
    usual: Usage
    high: Usage
