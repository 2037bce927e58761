"""Each container's last week, in the estimator's samples of five rows."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Floats, mean_of_known
from fogorch.learning.estimator.charts import IS_AMOUNT, MEMORY
from fogorch.learning.estimator.evidence import NO_SAMPLES, Samples
from fogorch.learning.estimator.summaries import DAY, WEEK
from fogorch.spec.resources import AXES
from fogorch.spec.usage import METRICS
from node_agent.estimate.downtime import Downtime
from node_agent.monitor.archive import ROW
from node_agent.monitor.history import History
from node_agent.monitor.samples import OUTSIDE, Subject
from node_agent.routines import Routines
from node_agent.signals import Signal
from node_agent.store.write_buffer import WriteBuffer

ROWS_PER_SAMPLE = 5
_MAX_DEPARTED = 32
_COLUMNS = [METRICS.index(axis) for axis in AXES]
_UNKNOWN = np.full(ROW, np.nan)


@dataclass(eq=False, repr=False)
class RecentUsage:
    """Every series ends with sample number `count`. That of a container that has left is kept for a day."""

    _routines: Routines
    _buffer: WriteBuffer
    _history: History
    _wall: Callable[[], float]
    _step_s: float

    def __post_init__(self) -> None:
        self.sample_s = ROWS_PER_SAMPLE * self._step_s
        self._downtime = Downtime(self._buffer, self.count)
        self.sampled: Signal[[Mapping[Subject, Floats]]] = Signal()
        self.recalled: Signal[[Subject]] = Signal()
        self._parts: dict[Subject, list[Floats]] = {}
        """They are joined when the series is wanted."""
        self._left_at: dict[Subject, int] = {}
        self._rows: list[Mapping[Subject, Floats]] = []
        self._unseen_peaks: dict[Subject, float] = {}

    @property
    def count(self) -> int:
        return self._history.tick // ROWS_PER_SAMPLE

    @property
    def end(self) -> int:
        """By the calendar. That only lines hours up with other nodes', so a wrong one does little harm."""
        return int(self._wall() // self.sample_s)

    @property
    def subjects(self) -> Collection[Subject]:
        return self._parts.keys()

    def track(self, held: Collection[Subject]) -> None:
        left = (subject for subject in self._parts if subject not in held and subject != OUTSIDE)
        self._left_at = {subject: self._left_at.get(subject, self.count) for subject in left}
        for subject in held:
            self._follow(subject)

    def series(self, subject: Subject) -> Floats:
        parts = self._parts.get(subject, [NO_SAMPLES.series])
        parts[:] = [np.concatenate(parts)[-WEEK:]] if len(parts) > 1 else parts
        return parts[0]

    def samples(self, subject: Subject) -> Samples:
        return Samples(self.series(subject), self.end)

    def add_peak(self, subject: Subject, memory_bytes: float) -> None:
        """No meter sees the size at which a container was killed."""
        self._unseen_peaks[subject] = max(memory_bytes, self._unseen_peaks.get(subject, 0))

    def _follow(self, subject: Subject) -> None:
        if subject not in self._parts:
            self._parts[subject] = [NO_SAMPLES.series]
            self._routines.spawn(self._recall(subject))

    async def _recall(self, subject: Subject) -> None:
        with suppress(StoreError):  # It starts afresh.
            rows = await self._history.rows(subject, WEEK * ROWS_PER_SAMPLE)
            rows = rows[: max(0, len(rows) - self._history.tick % ROWS_PER_SAMPLE)]
            if subject in self._parts and np.isfinite(rows).any():
                padding = np.full((-len(rows) % ROWS_PER_SAMPLE, *ROW), np.nan)
                by_sample = np.vstack([padding, rows]).reshape(-1, ROWS_PER_SAMPLE, *ROW)
                self._downtime.note(self.count, self.end)
                self._parts[subject] = [
                    self._downtime.inserted(_samples_of(by_sample.swapaxes(0, 1)), self.count)
                ]
                self.recalled.emit(subject)

    def on_row(self, row: Mapping[Subject, Floats]) -> None:
        self._rows.append(row)
        if OUTSIDE in row:
            self._follow(OUTSIDE)
        if self._history.tick % ROWS_PER_SAMPLE:
            return
        rows, self._rows = self._rows, []
        if not self._parts:
            self.sampled.emit({})
            return
        self._downtime.note(self.count, self.end)
        for number, subject in enumerate(sorted(self._left_at, key=self._left_at.__getitem__, reverse=True)):
            if number >= _MAX_DEPARTED or self.count - self._left_at[subject] >= DAY:
                del self._parts[subject], self._left_at[subject]
        table = np.array([[row.get(subject, _UNKNOWN) for subject in self._parts] for row in rows])
        latest = dict(
            zip(self._parts, _samples_of(table.reshape(len(rows), len(self._parts), *ROW)), strict=True)
        )
        for subject, sample in latest.items():
            if subject in self._unseen_peaks:
                sample[MEMORY] = np.fmax(sample[MEMORY], self._unseen_peaks[subject])
            self._parts[subject].append(sample[None])
            if len(self._parts[subject]) > DAY:
                self.series(subject)
        self._unseen_peaks = {}
        self.sampled.emit(latest)


def _samples_of(rows: Floats) -> Floats:
    """Down the first axis: the mean of a rate, and the peak of an amount."""
    means, peaks = np.moveaxis(rows[..., _COLUMNS], -2, 0)
    return np.where(IS_AMOUNT, np.fmax.reduce(peaks), mean_of_known(means))
