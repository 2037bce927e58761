"""All that a node knows about one service, from which it makes a forecast."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator import cycles
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.summaries import Stat, summary_of
from fogorch.learning.profiles import HOURS_A_DAY
from fogorch.spec.resources import AXES


class Hearsay(NamedTuple):
    """A profile, as arrays. `stats` are the last columns of a summary, and `hours` those of a day.

    `services` is how many it rests on. One that has been measured for less than a day counts in part.
    """

    stats: Floats
    hours: Floats
    services: float = 0

    @property
    def samples(self) -> int:
        return int(np.fmax.reduce(self.stats[:, -1], initial=0))

    @property
    def peak(self) -> Floats:
        return self.stats[:, Stat.PEAK - Stat.MEAN]


NO_HEARSAY = Hearsay(
    np.full((len(AXES), len(Stat) - Stat.MEAN), np.nan), np.full((len(AXES), HOURS_A_DAY), np.nan)
)


@dataclass(frozen=True, eq=False)
class Samples:
    """One container's last week. `end` is the number of the sample that comes next, by the calendar."""

    series: Floats
    end: int = 0

    @cached_property
    def summary(self) -> Floats:
        return summary_of(self.series)

    @cached_property
    def week(self) -> Floats:
        return cycles.hours_of_week(self.series, self.end)

    @cached_property
    def seen_week(self) -> Floats:
        """With each day that is missing like the latest, and 0 for a time of day that has never been seen."""
        return cycles.expected_week(self.week, self.end, NO_HEARSAY.hours, np.zeros((len(AXES), 1)))


NO_SAMPLES = Samples(np.zeros((0, len(AXES))))


@dataclass(frozen=True, eq=False)
class Evidence:
    """`past` is of the service's other replicas and earlier runs, and `peers` of others of its identity."""

    chart: Chart
    own: Samples = NO_SAMPLES
    past: Hearsay = NO_HEARSAY
    peers: Hearsay = NO_HEARSAY
    floor: Floats = field(default_factory=lambda: np.zeros(len(AXES)))
    is_past_first_hand: bool = False
