"""From a port's byte counters to its load."""

from collections import deque

_READINGS = 6


class Counters:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int, int]] = deque(maxlen=_READINGS)

    def note(self, now: float, sent: int, received: int) -> None:
        if self._readings and (sent < self._readings[-1][1] or received < self._readings[-1][2]):
            self._readings.clear()  # The switch has restarted.
        self._readings.append((now, sent, received))

    def load(self, bytes_per_s: int) -> float:
        """That of the busier direction, over the last few readings."""
        if not bytes_per_s or len(self._readings) < 2:
            return 0.0
        (start, *before), (end, *after) = self._readings[0], self._readings[-1]
        carried = max(new - old for old, new in zip(before, after, strict=True))
        return round(min(carried / (end - start) / bytes_per_s, 1.0), 3)
