"""From the network's quantiles to what is set aside for one service."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0, Chart
from fogorch.learning.estimator.files import starting_weights
from fogorch.learning.estimator.network import LATER, QUANTILES, SOON, predict
from fogorch.learning.estimator.summaries import WEEK, Stat, nothing_known

_EDGES = np.concatenate([[0], (QUANTILES[1:] + QUANTILES[:-1]) / 2, [1]])
CHANCES = np.diff(_EDGES)
"""How much of the time each quantile stands for."""

_BEYOND_PEAK = 1.15
_FADING = 5
_MOST_DISAGREEMENT = 16
_TRUSTED = int(np.searchsorted(QUANTILES, 0.85))
_MISSES = np.where(IS_AMOUNT, 1, 7.5)
"""The most that a reservation may be exceeded, in multiples of the risk."""
_PRICE = np.where(IS_AMOUNT, 0.03, 0.0006)
"""Divided by the risk, the share of a node worth paying for a reservation that is never exceeded."""


@dataclass(frozen=True, slots=True, eq=False)
class Forecast:
    """For one service. A sum is for services that are taken to peak together, such as replicas."""

    reserved: Floats
    """What to set aside for the next hour, by axis."""
    firm: Floats
    """What counts in full against its node: its reservation once it is measured, and its mean before."""
    quantiles: Floats
    """The quantiles of its use in the long run, by axis."""

    def __add__(self, other: Forecast) -> Forecast:
        return Forecast(
            self.reserved + other.reserved, self.firm + other.firm, self.quantiles + other.quantiles
        )


def exactly(amounts: Floats) -> Forecast:
    return Forecast(amounts, amounts, amounts[..., None].repeat(len(QUANTILES), axis=-1))


def estimate(
    weights: Arrays,
    summary: Floats,
    chart: Chart,
    capacity: Floats,
    risk: float,
    floor: Floats | float = 0,
    trust: float = 1,
) -> Forecast:
    """`trust` is how much `weights` count, against the starting model, in reading the chart."""
    predicted, by_chart = predict(weights, np.stack([summary, nothing_known()]), chart)
    if trust < 1:
        prior = predict(starting_weights(), nothing_known(), chart) + 1e-9
        by_chart = prior * np.clip(by_chart / prior, 1 / _MOST_DISAGREEMENT, _MOST_DISAGREEMENT) ** trust
    count = np.nan_to_num(summary[:, [Stat.COUNT]])
    predicted = np.where(count[..., None] > 0, predicted, by_chart)
    # A quiet day says little about the week. So the chart fades: to a half in a day, and out in a week.
    share = (1 - np.minimum(1, count / WEEK)) ** _FADING
    least_later = share * np.minimum(by_chart[:, LATER], chart.asked[:, None])
    return forecast(predicted, summary, chart, capacity, risk, floor, least_later)


def forecast(
    predicted: Floats,
    summaries: Floats,
    chart: Chart,
    capacity: Floats,
    risk: float,
    floor: Floats | float = 0,
    least_later: Floats | float = 0,
) -> Forecast:
    """Whatever the network says, nothing is below `floor` or a declared reservation, nor above a limit."""
    asked, is_measured = chart.asked, np.isfinite(summaries[..., Stat.HOUR_MEAN])
    # The highest quantiles rest on few examples. Far above all that was asked for or seen, they are noise.
    seen = np.fmax(summaries[..., Stat.PEAK], summaries[..., Stat.DAY_PEAK])
    ceiling = np.fmax(np.fmax(asked, _BEYOND_PEAK * seen), predicted[..., LATER, _TRUSTED])
    ceiling = np.where(np.isnan(seen) & (chart.declared > 0), asked, ceiling)
    # Work that takes all the CPU it gets on a large node must still find room on a small one.
    ceiling = np.where(is_measured | IS_AMOUNT, ceiling, np.minimum(ceiling, np.maximum(asked, capacity / 2)))
    least = np.fmax(floor, np.where(IS_AMOUNT, summaries[..., Stat.LAST], 0))
    least = np.maximum(least, np.minimum(asked, LEVEL_0 / 4))
    least = np.maximum(asked if risk == 0 else chart.declared, np.minimum(least, chart.limits))
    capped = np.minimum(predicted, np.minimum(ceiling, chart.limits)[..., None, None])
    soon, later = (np.maximum(capped[..., horizon, :], least[..., None]) for horizon in (SOON, LATER))
    later = np.maximum(later, least_later)
    if risk == 0:
        return exactly(np.where(np.isnan(seen), least, np.maximum(soon[..., -1], later[..., -1])))
    # Each quantile costs its amount, and a price for how often it would be exceeded. So a small service gets
    # a high one, since that is cheap, and none gets one that is exceeded more often than the risk allows.
    costs = soon + (_PRICE / risk * capacity)[:, None] * (1 - QUANTILES)
    is_allowed = np.minimum(1 - risk * _MISSES[:, None] - 1e-9, QUANTILES[-1]) <= QUANTILES
    chosen = np.where(is_allowed, costs, np.inf).argmin(axis=-1, keepdims=True)
    reserved = np.take_along_axis(soon, chosen, axis=-1)[..., 0]
    return Forecast(reserved, np.where(is_measured, reserved, later @ CHANCES), later)
