"""What the three sources have in common."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Protocol

from fogorch.records.topology import Topology

_READINGS = 6


class Source(Protocol):
    def look(self, wanted: Sequence[str], now: float) -> Topology | None:
        """The network as it is now, or None if it cannot be seen. Called a few times a second."""


def names_of(labels: Mapping[str, str]) -> dict[str, str]:
    """For each id its label, where that is short and stands for nothing else; or else the id."""
    uses = Counter([*labels.values(), *labels])
    return {
        key: label if uses[label] == 1 and 0 < len(label) <= 100 else key for key, label in labels.items()
    }


class Counters:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int, int]] = deque(maxlen=_READINGS)

    def note(self, now: float, sent: int, received: int) -> None:
        if self._readings and (sent < self._readings[-1][1] or received < self._readings[-1][2]):
            self._readings.clear()  # The switch has restarted.
        self._readings.append((now, sent, received))

    def load(self, bytes_per_s: int) -> float:
        """The load of the busier direction, over the last few readings."""
        if not bytes_per_s or len(self._readings) < 2:
            return 0.0
        (start, *before), (end, *after) = self._readings[0], self._readings[-1]
        carried = max(new - old for old, new in zip(before, after, strict=True))
        return round(min(carried / (end - start) / bytes_per_s, 1.0), 3)
