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
FIRST_LOOK = 3
"""Fewer samples than this say next to nothing."""
_FEW_SPANS = 24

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
    # The spans: the last sample, the one before, the coming hour a day ago, and the last hour, day and week.
    oldest, newest = np.array([[1, 2, DAY + 1, HOUR, DAY, WEEK], [0, 1, DAY - HOUR, 0, 0, 0]])[..., None]
    first = np.maximum(0, at - reach)
    starts, ends = np.maximum(first, at - oldest), np.maximum(first, at - newest)
    known = np.isfinite(series)
    values = np.where(known, series, 0)
    counts, totals, squares = (
        _over(np.add, part, starts[3:], ends[3:]) for part in (1.0 * known, values, values**2)
    )
    counts[counts == 0] = np.nan
    means, peaks = totals / counts, _over(np.fmax, series, starts, ends)
    spreads = np.sqrt(np.maximum(0, squares / counts - means**2))
    periods = (stat for period in zip(means, spreads, peaks[3:], strict=True) for stat in period)
    return np.stack([*peaks[:3], _over(np.fmin, series, starts[3], ends[3]), *periods, counts[-1]], axis=-1)


def nothing_known() -> Floats:
    return np.full((len(AXES), len(Stat)), np.nan)


def summary_of(series: Floats) -> Floats:
    """As of the end of the series."""
    return summarize(series, np.array([len(series)]))[0] if len(series) else nothing_known()


def with_profile(summaries: Floats, profiles: Floats) -> Floats:
    """Where other runs have seen more than this one, theirs stands for the week, but hides no peak."""
    own = summaries[..., Stat.MEAN :]
    knows_more = profiles[..., -1:] > np.fmax(0, own[..., -1:])
    found = np.concatenate([summaries[..., : Stat.MEAN], np.where(knows_more, profiles, own)], axis=-1)
    found[..., Stat.PEAK] = np.fmax(found[..., Stat.PEAK], summaries[..., Stat.PEAK])
    return found


def _over(operation: np.ufunc, series: Floats, starts: Indices, ends: Indices) -> Floats:
    """Reduces each span of the series. An empty span gives NaN. Many spans are worth a table."""
    padded = np.concatenate([series, np.zeros((1, series.shape[1]))])
    if starts.size <= _FEW_SPANS:
        edges = np.stack([starts, ends], axis=-1).ravel()
        spans = operation.reduceat(padded.T.copy(), edges, axis=1)[:, ::2]
        found = spans.T.reshape(*starts.shape, series.shape[1])
    elif operation is np.add:
        before = padded.cumsum(axis=0) - padded
        found = before[ends] - before[starts]
    else:  # Two spans whose length is a power of two cover any other.
        powers, rows = np.log2(np.maximum(1, ends - starts)).astype(int), [padded]
        for power in range(powers.max()):
            rows.append(operation(rows[-1], np.roll(rows[-1], -(2**power), axis=0)))
        table = np.array(rows)
        found = operation(table[powers, starts], table[powers, ends - 2**powers])
    return np.where((ends > starts)[..., None], found, np.nan)
