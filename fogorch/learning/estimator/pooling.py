"""How much of a node its work takes together. That is less than the sum of its peaks, which seldom coincide.

It is the highest of three levels. What is firm simply adds up. Loads that vary independently are convolved,
which gives the level that their sum exceeds as often as the risk. And loads that rise together are caught by
adding them up for each hour of the week. Amounts must fit in every hour, and rates in nearly every one.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.calibration import FIRST_SCALE
from fogorch.learning.estimator.charts import IS_AMOUNT
from fogorch.learning.estimator.forecasts import Forecast
from fogorch.learning.estimator.quantiles import CHANCES
from fogorch.spec.resources import AXES

_STEPS = 64
"""A node's capacity is this many steps of the grid."""
_POINTS, _EXACT_POINTS = 128, 100
_DAMPING = np.exp(-8 * np.arange(_POINTS) / _POINTS)
"""A Fourier transform wraps around. This makes what lies beyond the grid too faint to matter."""
_EACH_AXIS = np.arange(len(AXES))
_REMEMBERED = 256


class _Totals(NamedTuple):
    """`sums` has a row each for what is firm, what is certain, and the lowest, mean and highest use."""

    sums: Floats
    hours: Floats
    spectrum: NDArray[np.complex128]
    """The transform of the distribution of use above the lowest."""

    def plus(self, other: "_Totals") -> "_Totals":
        return _Totals(self.sums + other.sums, self.hours + other.hours, self.spectrum * other.spectrum)


_NOTHING = _Totals(
    np.zeros((5, len(AXES))), np.zeros((len(AXES), 1, 1)), np.ones((1, _POINTS // 2 + 1), complex)
)


class Pool:
    """`work` has one forecast for each kind of work: its copies `together`. `scale` is the calibration's."""

    def __init__(
        self, capacity: Floats, risk: float, work: Mapping[object, Forecast], scale: Floats = FIRST_SCALE
    ) -> None:
        self._capacity, self._risk, self._work, self._scale = capacity, risk, work, scale
        self._size = tuple(capacity.tolist())
        self._totals = self._sum(work)
        self._levels: dict[tuple[object, Forecast, int], Floats] = {}
        """Work that waits is offered again and again."""
        self.reserved = self._level(self._totals)

    @property
    def independent(self) -> Floats:
        """The level that the sum of independent loads exceeds as often as the risk, before calibration."""
        return self._independent(self._totals)

    def margins(self, kind: object, forecast: Forecast) -> Iterator[Floats]:
        """What each further copy adds to `reserved`, without end."""
        copies, level = self._work.get(kind), self.reserved
        others = (
            self._sum({k: each for k, each in self._work.items() if k != kind}) if copies else self._totals
        )
        for number in count():
            copies = together(copies, forecast) if copies else forecast
            key = (kind if kind in self._work else None, forecast, number)
            if key not in self._levels:
                self._levels[key] = np.maximum(
                    level, self._level(others.plus(_totals_of(copies, self._size)))
                )
            yield self._levels[key] - level
            level = self._levels[key]

    def margin_of_all(self, added: Iterable[tuple[object, Forecast]]) -> Floats:
        """What several pieces of work, each with its kind, add to `reserved` together."""
        level = self._level(self._sum(by_kind([*self._work.items(), *added])))
        return np.maximum(0, level - self.reserved)

    def _sum(self, work: Mapping[object, Forecast]) -> _Totals:
        totals = _NOTHING
        for forecast in work.values():
            totals = totals.plus(_totals_of(forecast, self._size))
        return totals

    def _level(self, totals: _Totals) -> Floats:
        if totals is _NOTHING:
            return np.zeros(len(AXES))
        firm, certain, _, _, highest = totals.sums
        most = certain + (highest - certain) * np.maximum(1, self._scale / FIRST_SCALE)
        varying = np.minimum(certain + self._scale * (self._independent(totals) - certain), most)
        hours = np.sort(totals.hours.reshape(len(AXES), -1))
        spared = np.where(IS_AMOUNT, 0, int(self._risk * hours.shape[1]))
        return np.asarray(np.maximum(np.maximum(firm, varying), hours[_EACH_AXIS, -1 - spared]))

    def _independent(self, totals: _Totals) -> Floats:
        _, _, lowest, mean, highest = totals.sums
        chances = (np.fft.irfft(totals.spectrum) / _DAMPING)[:, :_EXACT_POINTS]
        # Each point of the grid counts for as much of its step as lies below the level.
        wanting = 1 - self._risk - (chances.cumsum(axis=1) - chances)
        steps = np.clip(wanting / np.maximum(chances, 1e-9), 0, 1).sum(axis=1) - 0.5
        return np.asarray(np.minimum(np.maximum(lowest + steps * self._capacity / _STEPS, mean), highest))


# A node's pool is made anew for each task that comes or goes, and nearly all of it stays the same.
together = lru_cache(_REMEMBERED)(Forecast.__add__)


def by_kind(forecasts: Iterable[tuple[object, Forecast]]) -> dict[object, Forecast]:
    work: dict[object, Forecast] = {}
    for kind, forecast in forecasts:
        work[kind] = together(work[kind], forecast) if kind in work else forecast
    return work


@lru_cache(_REMEMBERED)
def _totals_of(forecast: Forecast, capacity: tuple[float, ...]) -> _Totals:
    lowest, highest = forecast.quantiles[:, 0], forecast.quantiles[:, -1]
    places = np.clip(
        (forecast.quantiles - lowest[:, None]) * _STEPS / np.array(capacity)[:, None], 0, _POINTS - 1
    )
    # A quantile between two points is shared between them, which keeps the mean.
    chances = CHANCES @ np.maximum(0, 1 - np.abs(places[..., None] - np.arange(_POINTS)))
    certain = np.where(lowest == highest, lowest, 0)
    sums = np.array([forecast.firm, certain, lowest, forecast.quantiles @ CHANCES, highest])
    return _Totals(sums, forecast.hours, np.fft.rfft(chances * _DAMPING))
