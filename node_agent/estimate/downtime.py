"""Puts the time for which the agent was down back into a series, so that a peak keeps its hour of the day.

The history counts only the time for which an agent has run. So each run notes how far the calendar is ahead
of that count. A step between two runs that no downtime explains, as from a clock in 1970, is ignored.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.summaries import WEEK
from node_agent.store.tables import StoredNumber, Table
from node_agent.store.write_buffer import WriteBuffer

CALENDAR_LEADS = Table("calendar-leads", StoredNumber)
"""In samples, by the number of the sample at which that run began."""


@dataclass(eq=False, repr=False)
class Downtime:
    _buffer: WriteBuffer
    _began: int

    def __post_init__(self) -> None:
        self._leads = {int(key): kept.number for key, kept in self._buffer.load(CALENDAR_LEADS).items()}

    def note(self, count: int, end: int) -> None:
        """Sample number `count` is number `end` by the calendar."""
        if abs((lead := max(0, end - count)) - self._leads.get(self._began, -WEEK)) <= 1:
            return
        # Runs that are out of the week, or of a history that has since been deleted.
        ended = [began for began, after in pairwise(sorted(self._leads)) if after < count - WEEK]
        for began in [*ended, *(began for began in self._leads if began > self._began)]:
            del self._leads[began]
            self._buffer.put(CALENDAR_LEADS, str(began), None, lazy=True)
        self._leads[self._began] = lead
        self._buffer.put(CALENDAR_LEADS, str(self._began), StoredNumber(lead), lazy=True)

    def inserted(self, series: Floats, count: int) -> Floats:
        """The series ends with sample number `count`."""
        first = count - len(series)
        for (_, before), (began, lead) in reversed(list(pairwise(sorted(self._leads.items())))):
            if first < began <= count and 1 < lead - before < WEEK:
                series = np.insert(series, [began - first] * (lead - before), np.nan, axis=0)
        return series[-WEEK:]
