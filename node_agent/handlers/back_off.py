"""Judges whether a restart, a move or a taint helped, and how long to wait before the next."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

_LONGEST, _LONGEST_FOR_A_LEAK = 64, 4
"""In cool-downs. A leak must not wait for long, but a cache needs time to show that it is full."""


class Outcome(Enum):
    GONE = auto()
    BACK = auto()
    """Another try may help: it is a leak, or the first relapse."""
    LASTING = auto()
    """It comes from the load, and so is the new normal."""


@dataclass(slots=True)
class BackOff:
    """What one metric has done since a handler last acted on it."""

    kind: str
    normal: float
    anomalous: float
    cool_downs: int = 1
    """How long the handler waits."""
    values: list[float] = field(default_factory=list)

    def next_wait(self) -> int:
        return min(2 * self.cool_downs, _LONGEST_FOR_A_LEAK if self._is_leaking() else _LONGEST)

    def outcome(self) -> Outcome:
        halfway = (self.normal + self.anomalous) / 2
        if len(self.values) < 3:
            return Outcome.GONE
        _, middle, last = self._thirds()
        if min(last, self.values[-1]) <= halfway:
            return Outcome.GONE
        if self._is_leaking() or middle <= halfway:
            return Outcome.BACK
        gave_relief = min(self.values) <= halfway
        return Outcome.BACK if gave_relief and self.cool_downs == 1 else Outcome.LASTING

    def _is_leaking(self) -> bool:
        """Even growth from the normal level adds a third of the excess in each third of the time."""
        if self.kind != "memory" or len(self.values) < 3:
            return False
        return bool(np.diff(self._thirds()).min() > abs(self.values[-1] - self.normal) / 6)

    def _thirds(self) -> list[float]:
        return [float(np.median(part)) for part in np.array_split(self.values, 3)]
