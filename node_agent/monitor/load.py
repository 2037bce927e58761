"""Keeps a recent, smoothed reading of this node's load."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from fogorch.core.resources import Resources
from node_agent.clock import Clock
from node_agent.monitor.meter import Meter

_INTERVAL_S = 5.0
_SMOOTHING = 0.3


class LoadMonitor:
    """Rates are smoothed, so that the burst of starting containers does not swing the next auction."""

    def __init__(self, clock: Clock, meter: Meter, pids: Callable[[], Iterable[int]]) -> None:
        self._clock = clock
        self._meter = meter
        self._pids = pids
        self.used = replace(meter.read(pids()), cpu_millis=0)  # No time has passed to measure it over.

    async def run(self) -> None:
        while True:
            await self._clock.sleep(_INTERVAL_S)
            latest = self._meter.read(self._pids())
            pairs = zip(self.used, latest, strict=True)
            smooth = Resources(*(round(old + _SMOOTHING * (new - old)) for old, new in pairs))
            self.used = replace(smooth, memory_bytes=latest.memory_bytes, disk_bytes=latest.disk_bytes)
