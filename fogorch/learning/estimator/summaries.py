"""What the estimator is told about a service's past: a few statistics of each axis.

A series has one sample for every five minutes, and one column for each axis of the radar chart. Its amounts
are in cores, bytes and bytes a second, and NaN where they are unknown.
"""

from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Floats
from fogorch.spec.resources import AXES

SAMPLE_S = 300
HOUR = 12
DAY = 24 * HOUR
WEEK = 7 * DAY

Indices = NDArray[np.int64]


class Stat(IntEnum):
    """The last dimension of a summary. Those from `MEAN` on cover a week, and are all that a profile has."""

    LAST = 0
    BEFORE_LAST = auto()
    YESTERDAY = auto()
    """The peak of the coming hour, one day ago."""
    HOUR_LEAST = auto()
    HOUR_MEAN = auto()
    HOUR_SPREAD = auto()
    HOUR_PEAK = auto()
    DAY_MEAN = auto()
    DAY_SPREAD = auto()
    DAY_PEAK = auto()
    MEAN = auto()
    SPREAD = auto()
    PEAK = auto()
    COUNT = auto()


def summarize(series: Floats, at: Indices, reach: Indices | int = WEEK) -> Floats:
    """For each position in `at`, from up to `reach` samples before it. The shape is (at, axis, stat)."""
    first = np.maximum(0, at - reach)
    known = np.isfinite(series)
    powers = np.nan_to_num(np.stack([known, series, series**2], axis=-1))
    totals = np.concatenate([np.zeros((1, *powers.shape[1:])), powers.cumsum(axis=0)])
    highs, lows = _Peaks(series, WEEK), _Peaks(-series, HOUR)

    def span(oldest: int, newest: int = 0) -> tuple[Indices, Indices]:
        return np.maximum(first, at - oldest), np.maximum(first, at - newest)

    stats = [highs.of(*span(1)), highs.of(*span(2, 1)), highs.of(*span(DAY + 1, DAY - HOUR))]
    stats.append(-lows.of(*span(HOUR)))
    for length in (HOUR, DAY, WEEK):
        start, end = span(length)
        count, total, squares = np.moveaxis(totals[end] - totals[start], -1, 0)
        count = np.where(count > 0, count, np.nan)
        mean = total / count
        stats += [mean, np.sqrt(np.maximum(0, squares / count - mean**2)), highs.of(start, end)]
    return np.stack([*stats, count], axis=-1)


def nothing_known() -> Floats:
    return np.full((len(AXES), len(Stat)), np.nan)


def with_profile(summaries: Floats, profiles: Floats) -> Floats:
    """Where other runs of the service have seen more than this one, theirs stands for the week."""
    own = summaries[..., Stat.MEAN :]
    knows_more = profiles[..., -1:] > np.nan_to_num(own[..., -1:])
    return np.concatenate([summaries[..., : Stat.MEAN], np.where(knows_more, profiles, own)], axis=-1)


class _Peaks:
    """The highest value of any span, from a table of those of spans whose length is a power of two."""

    def __init__(self, series: Floats, longest: int) -> None:
        table = [np.vstack([series, np.full((1, series.shape[1]), np.nan)])]
        for power in range(longest.bit_length() - 1):
            table.append(np.fmax(table[-1], np.roll(table[-1], -(2**power), axis=0)))
        self._table = np.array(table)

    def of(self, start: Indices, end: Indices) -> Floats:
        power = np.log2(np.maximum(1, end - start)).astype(int)
        peaks = np.fmax(self._table[power, start], self._table[power, end - 2**power])
        return np.where((end > start)[:, None], peaks, np.nan)
