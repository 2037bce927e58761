"""How much of a node its work takes together. That is less than the sum of its peaks, which seldom coincide.

Chernoff's bound gives a level that a sum of independent loads exceeds no more often than the risk. It pools
means and variances as a normal law would, but also knows that a machine which is idle or flat out, as many
are, can use no more than its peak. It is exact for declared reservations, which do not vary.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.forecasts import CHANCES, Forecast

_SLOPES = np.array([2, 4, 8, 16, 32, 64, 256, 1024])[:, None]
"""The bound holds for any slope, and the best of these is taken. They are per whole node."""
_REMEMBERED = 256


class Pool:
    """`work` has one forecast for each kind of work: its copies `together`."""

    def __init__(self, capacity: Floats, risk: float, work: Mapping[object, Forecast]) -> None:
        self._capacity = tuple(capacity.tolist())
        self._work = work
        terms = (_terms(forecast, self._capacity) for forecast in work.values())
        self._totals = sum(terms, _empty(risk, self._capacity))
        self.reserved = _level(self._totals)

    def margins(self, kind: object, forecast: Forecast) -> Iterator[Floats]:
        """What each further copy adds to `reserved`, without end."""
        copies, before = self._work.get(kind), self.reserved
        others = self._totals - _terms(copies, self._capacity) if copies else self._totals
        while True:
            copies = together(copies, forecast) if copies else forecast
            after = _level(others + _terms(copies, self._capacity))
            yield np.maximum(0, after - before)
            before = after


# A node's pool is made anew for each task that comes or goes, and nearly all of it stays the same.
together = lru_cache(_REMEMBERED)(Forecast.__add__)


@lru_cache(_REMEMBERED)
def _terms(forecast: Forecast, capacity: tuple[float, ...]) -> Floats:
    """Rows that add up: what is firm, the peak, and for each slope a figure between mean and peak."""
    peak, slopes = forecast.quantiles[:, -1], _SLOPES / capacity
    below = np.exp(slopes[..., None] * (forecast.quantiles - peak[:, None])) @ CHANCES
    return np.vstack([forecast.firm, peak, peak + np.log(below) / slopes])


@lru_cache(_REMEMBERED)
def _empty(risk: float, capacity: tuple[float, ...]) -> Floats:
    headroom = (np.log(1 / risk) if risk else np.inf) / _SLOPES * capacity
    return np.vstack([np.zeros((2, len(capacity))), headroom])


def _level(totals: Floats) -> Floats:
    return np.asarray(np.maximum(totals[0], totals[1:].min(axis=0)))
