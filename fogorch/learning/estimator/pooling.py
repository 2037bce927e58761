"""How much of a node its work takes together. That is less than the sum of its peaks, which seldom coincide.

Chernoff's bound gives a level that a sum of independent loads exceeds no more often than the risk. It pools
means and variances as a normal law would, but also knows that a machine which is idle or flat out, as many
are, can use no more than its peak. It is exact for declared reservations, which do not vary.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.forecasts import CHANCES, Forecast

_SLOPES = np.array([2, 4, 8, 16, 32, 64, 256, 1024])[:, None]
"""The bound holds for any slope, and the best of these is taken. They are per whole node."""


class Pool:
    """`work` has one forecast for each kind of work, summed over its copies."""

    def __init__(self, capacity: Floats, risk: float, work: Mapping[object, Forecast]) -> None:
        self._capacity = capacity
        self._work = work
        headroom = np.log(1 / risk) / _SLOPES * capacity if risk else np.full((len(_SLOPES), 1), np.inf)
        empty = np.vstack(
            [np.zeros((2, len(capacity))), np.broadcast_to(headroom, (len(_SLOPES), len(capacity)))]
        )
        self._totals = sum(map(self._terms, work.values()), empty)
        self.reserved = _level(self._totals)

    def margins(self, kind: object, forecast: Forecast) -> Iterator[Floats]:
        """What each further copy adds to `reserved`, without end."""
        copies, before = self._work.get(kind), self.reserved
        others = self._totals - self._terms(copies) if copies else self._totals
        while True:
            copies = copies + forecast if copies else forecast
            after = _level(others + self._terms(copies))
            yield np.maximum(0, after - before)
            before = after

    def _terms(self, forecast: Forecast) -> Floats:
        """Rows that add up: what is firm, the peak, and for each slope a figure between mean and peak."""
        peak, slopes = forecast.quantiles[:, -1], _SLOPES / self._capacity
        below = np.exp(slopes[..., None] * (forecast.quantiles - peak[:, None])) @ CHANCES
        return np.vstack([forecast.firm, peak, peak + np.log(below) / slopes])


def _level(totals: Floats) -> Floats:
    return np.asarray(np.maximum(totals[0], totals[1:].min(axis=0)))
