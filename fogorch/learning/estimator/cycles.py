"""A service's use by the hour of the day and of the week, so that peaks at the same hour can be added up.

Samples are numbered from the start of the calendar, and `end` is the number after a series' last. An hour
has the peak of an amount and the mean of a rate, and NaN if it has not been seen.
"""

import numpy as np

from fogorch.learning.arrays import Floats, mean_of_known
from fogorch.learning.estimator.charts import IS_AMOUNT
from fogorch.learning.estimator.summaries import DAY, HOUR, WEEK
from fogorch.learning.profiles import HOURS_A_DAY
from fogorch.spec.resources import AXES

DAYS_A_WEEK = WEEK // DAY
_RECURS_WITHIN = DAY + 2 * HOUR


def hours_of_week(series: Floats, end: int) -> Floats:
    """The shape is (axis, day, hour)."""
    week, series = np.full((len(AXES), WEEK), np.nan), series[-WEEK:]
    week[:, : len(series)] = series.T
    # A spike of one sample that has not come again the next day is too rare to keep room for.
    if (old := len(series) - _RECURS_WITHIN) > 1:
        beside = np.fmax(week[IS_AMOUNT, : old - 1], week[IS_AMOUNT, 2 : old + 1])
        week[IS_AMOUNT, 1:old] = np.minimum(week[IS_AMOUNT, 1:old], beside)
    return _summed_up(np.roll(week, end - len(series), axis=1).reshape(-1, DAYS_A_WEEK, HOURS_A_DAY, HOUR), 3)


def hours_of_day(week: Floats) -> Floats:
    """All days laid over each other. The shape is (axis, hour)."""
    return _summed_up(week, 1)


def expected_week(week: Floats, end: int, elsewhere: Floats, otherwise: Floats) -> Floats:
    """Fills in the hours of `week` that have not been seen.

    Such an hour is like the latest one at its time of day, and no lower than in the day that `elsewhere` has.
    Where neither knows that time of day, `otherwise` counts.
    """
    today, hour = divmod((end - 1) // HOUR, HOURS_A_DAY)
    hours = np.arange(HOURS_A_DAY)
    latest = week[:, (today - (hours > hour)) % DAYS_A_WEEK, hours]
    # The present hour may have only begun.
    latest[:, hour] = np.fmax(latest[:, hour], week[:, (today - 1) % DAYS_A_WEEK, hour])
    usual = np.fmax(latest, elsewhere)
    return np.where(np.isnan(week), np.where(np.isnan(usual), otherwise, usual)[:, None], week)


def _summed_up(values: Floats, over: int) -> Floats:
    values = np.moveaxis(values, over, 0).copy()  # NumPy is far quicker down the first axis.
    means = mean_of_known(values)
    return np.where(IS_AMOUNT.reshape(-1, *[1] * (means.ndim - 1)), np.fmax.reduce(values), means)
