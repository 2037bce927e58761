"""What the containers of each node wanted over a run, and for how much of it the node was overloaded."""

import math
from collections import defaultdict

import numpy as np

from fogorch.learning.arrays import Floats, Mask
from fogorch.learning.estimator.summaries import SAMPLE_S
from sim.scenario.model import Window

_FEWEST_MOMENTS = 120


class NodeLoads:
    """It looks at least once at each value that use takes. Time lost to kills is counted to the second."""

    def __init__(self, capacity: Floats, window: Window) -> None:
        self._capacity = capacity
        count = max(_FEWEST_MOMENTS, math.ceil((window.end_s - window.start_s) / SAMPLE_S))
        self._edges_s = np.linspace(window.start_s, window.end_s, count + 1)
        self._times_s = (self._edges_s[1:] + self._edges_s[:-1]) / 2
        self._samples = (self._times_s // SAMPLE_S).astype(int)
        self._stays: dict[int, list[tuple[Floats, float, float]]] = defaultdict(list)
        self._outages: dict[int, list[tuple[float, float]]] = defaultdict(list)

    def add(self, node: int, use: Floats, start_s: float, end_s: float) -> None:
        self._stays[node].append((use, start_s, end_s))

    def add_outage(self, node: int, start_s: float, end_s: float) -> None:
        self._outages[node].append((start_s, end_s))

    def means(self, is_measured: Mask) -> tuple[float, float, float]:
        """The shares of CPU and of memory in use, and that of the nodes with work that are overloaded."""
        served, overloaded, occupied = np.zeros(2), np.zeros(len(self._times_s)), np.zeros(len(self._times_s))
        for node in (node for node in self._stays if is_measured[node]):
            wanted, has_work = np.zeros((len(self._times_s), 2)), np.zeros(len(self._times_s), bool)
            for use, start_s, end_s in self._stays[node]:
                span = slice(*np.searchsorted(self._times_s, (start_s, end_s)))
                wanted[span] += use[self._samples[span], :2]
                has_work[span] = True
            lost = self._lost_shares(node)
            served += np.minimum(wanted, self._capacity[node]).mean(axis=0)
            overloaded += np.maximum(lost, (wanted > self._capacity[node]).any(axis=1))
            occupied += has_work | (lost > 0)
        cpu, memory = (served / np.maximum(1e-9, self._capacity[is_measured].sum(axis=0))).tolist()
        return cpu, memory, float((overloaded / np.maximum(1, occupied)).mean())

    def _lost_shares(self, node: int) -> Floats:
        """Of the time around each moment, in which some container was down after a kill."""
        lost_s, reached_s = np.zeros(len(self._times_s)), 0.0
        for start_s, end_s in sorted(self._outages.get(node, ())):
            if end_s > reached_s:
                lost_s += np.diff(np.clip(self._edges_s, max(start_s, reached_s), end_s))
                reached_s = end_s
        return lost_s / np.diff(self._edges_s)
