"""Which changes of a graph are worth sending. Every node gossips and stores each one."""

import math
from collections import deque

from fogorch.records.topology import Topology

DEBOUNCE_S = 0.5
FLAPPING_S = 10.0
MEASURES_EVERY_S = 30.0

_BURST = 10
_BURST_S = 60.0
_DELAY_MS = 0.5
_DELAY_SHARE = 0.25
_LOAD = 0.15


def delay_has_moved(old_ms: float, new_ms: float) -> bool:
    return abs(new_ms - old_ms) > max(_DELAY_MS, _DELAY_SHARE * old_ms)


class ChangeFilter:
    """A graph that `is_measured` must list its vertices and links in a steady order."""

    def __init__(self, *, is_measured: bool) -> None:
        self._is_measured = is_measured
        self._passed: Topology | None = None
        self._differs_since = math.inf
        self._reshaped_at = deque([-math.inf] * _BURST, maxlen=_BURST)
        self._measured_at = -math.inf

    def passes(self, graph: Topology, now: float) -> bool:
        old = self._passed
        if old is None or self._shape(old) != self._shape(graph):
            self._differs_since = min(self._differs_since, now)
            is_flapping = now - self._reshaped_at[0] < _BURST_S and now - self._reshaped_at[-1] < FLAPPING_S
            if now - self._differs_since < DEBOUNCE_S or is_flapping:
                return False
            self._reshaped_at.append(now)
        else:
            self._differs_since = math.inf
            if now - self._measured_at < MEASURES_EVERY_S or not any(
                delay_has_moved(was.delay_ms, link.delay_ms) or abs(link.load - was.load) > _LOAD
                for was, link in zip(old.links, graph.links, strict=True)
            ):
                return False
            self._measured_at = now
        self._passed, self._differs_since = graph, math.inf
        return True

    def _shape(self, graph: Topology) -> object:
        if not self._is_measured:
            return graph
        return graph.vertices, [(link.one, link.other, link.bytes_per_s) for link in graph.links]
