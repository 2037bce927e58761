"""What a check returns."""

from dataclasses import dataclass
from enum import StrEnum, auto


class Level(StrEnum):
    OK = auto()
    WARNING = auto()
    FAULT = auto()


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    level: Level
    text: str
    remedy: str = ""
