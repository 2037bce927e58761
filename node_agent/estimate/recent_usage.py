"""Each container's last week, in the estimator's samples of five rows."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Floats, mean_of_known
from fogorch.learning.estimator.charts import IS_AMOUNT
from fogorch.learning.estimator.summaries import DAY, WEEK, nothing_known, summarize
from fogorch.spec.resources import AXES
from fogorch.spec.usage import METRICS
from node_agent.monitor.archive import ROW
from node_agent.monitor.history import History
from node_agent.monitor.samples import Subject
from node_agent.routines import Routines
from node_agent.signals import Signal

ROWS_PER_SAMPLE = 5
_MAX_DEPARTED = 32
_COLUMNS = [METRICS.index(axis) for axis in AXES]


@dataclass(eq=False, repr=False)
class RecentUsage:
    """Every series ends with sample number `count`. That of a container that has left is kept for a day."""

    _routines: Routines
    _history: History

    def __post_init__(self) -> None:
        self.series: dict[Subject, Floats] = {}
        self.changed: Signal[[]] = Signal()
        self._held: Collection[Subject] = ()
        self._rows: list[Mapping[Subject, Floats]] = []

    @property
    def count(self) -> int:
        return self._history.tick // ROWS_PER_SAMPLE

    def track(self, held: Collection[Subject]) -> None:
        self._held = held
        for subject in held:
            if subject not in self.series:
                self.series[subject] = np.zeros((0, len(AXES)))
                self._routines.spawn(self._recall(subject))

    def summary(self, subject: Subject) -> Floats:
        series = self.series[subject]
        return summarize(series, np.array([len(series)]))[0] if np.isfinite(series).any() else nothing_known()

    async def _recall(self, subject: Subject) -> None:
        with suppress(StoreError):  # It starts afresh.
            rows = await self._history.rows(subject, WEEK * ROWS_PER_SAMPLE)
            rows = rows[: max(0, len(rows) - self._history.tick % ROWS_PER_SAMPLE)]
            if subject in self.series and np.isfinite(rows).any():
                self.series[subject] = _samples_of(rows)
                self.changed.emit()

    def on_row(self, row: Mapping[Subject, Floats]) -> None:
        self._rows.append(row)
        if self._history.tick % ROWS_PER_SAMPLE:
            return
        rows, self._rows, unknown = self._rows, [], np.full(ROW, np.nan)
        departed = [
            s for s, series in self.series.items() if s not in self._held and np.isfinite(series[-DAY:]).any()
        ]
        self.series = {
            subject: np.vstack(
                [series[1 - WEEK :], _samples_of(np.array([row.get(subject, unknown) for row in rows]))]
            )
            for subject, series in self.series.items()
            if subject in self._held or subject in departed[-_MAX_DEPARTED:]
        }
        self.changed.emit()


def _samples_of(rows: Floats) -> Floats:
    """The mean of a rate, and the peak of an amount."""
    padding = ((-len(rows) % ROWS_PER_SAMPLE, 0), (0, 0), (0, 0))
    padded = np.pad(rows[..., _COLUMNS], padding, constant_values=np.nan)
    means, peaks = padded.reshape(-1, ROWS_PER_SAMPLE, 2, len(AXES)).transpose(2, 1, 0, 3)
    return np.where(IS_AMOUNT, np.fmax.reduce(peaks), mean_of_known(means))
