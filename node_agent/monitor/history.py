"""Turns samples into rows, one a minute, and keeps them. The disk is written four times an hour."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Floats, mean_of_known
from fogorch.spec.usage import METRICS, Usage
from node_agent.clock import sleep
from node_agent.monitor.archive import HOUR, ROW, Archive, roll_up
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import OUTSIDE, Sample, Subject
from node_agent.routines import Routines
from node_agent.signals import Signal
from node_agent.worker import Worker

_ROWS_PER_BLOCK = HOUR // 4
_WARM_UP_ROWS = 2
_UNKNOWN, _NOT_KNOWN = np.full(ROW, np.nan), [np.nan] * len(METRICS)

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class History:
    """A container's first rows after each start are left unknown: starting is not how it usually behaves."""

    _routines: Routines
    _monitor: Monitor
    _archive: Archive
    _worker: Worker
    _samples_per_row: int

    def __post_init__(self) -> None:
        self.tick = self._archive.tick
        self.row_added: Signal[[Mapping[Subject, Floats]]] = Signal()
        """Told the mean and the peak of each metric, for each subject that runs."""
        self._samples: list[dict[Subject, Usage]] = []
        self._unwritten: list[dict[Subject, Floats]] = []
        self._starts: dict[Subject, tuple[int, int]] = {}
        self._outside_bytes = 0.0
        self._is_failing = False

    def age_of(self, subject: Subject) -> int:
        """In rows, since it or this agent last started."""
        return self.tick - self._starts[subject][1] if subject in self._starts else 0

    async def rows(self, subject: Subject, rows: int) -> Floats:
        """The latest, oldest first. They end at the tick at which this returns. Raises `StoreError`."""
        return await self._read(subject, rows, span=1)

    async def summary(self, subject: Subject, rows: int) -> tuple[Usage, Usage]:
        """The mean and the peak. Beyond a day, the roll-ups of whole hours stand in for the rows."""
        found = await self._read(subject, rows, span=HOUR) if rows > 24 * HOUR else np.zeros((0, *ROW))
        if len(found):
            latest = await self._read(subject, self.tick % HOUR, span=1)
            found = np.vstack([found.repeat(HOUR, axis=0), latest])
        mean, peak = roll_up(found if len(found) else await self._read(subject, rows, span=1))
        return to_mapping(mean), to_mapping(peak)

    async def flush(self) -> None:
        await self._write(*self._take_unwritten())

    def on_sample(self, sample: Sample) -> None:
        running, subjects = self._monitor.running, sample.subjects
        # The host and its containers are not read at one instant, so one reading alone may be a phantom.
        earlier_bytes, self._outside_bytes = self._outside_bytes, sample.outside_bytes
        if self._outside_bytes >= 1 or OUTSIDE in self._starts:
            subjects[OUTSIDE] = {"memory": min(earlier_bytes, self._outside_bytes)}
        before, self._starts = self._starts, {}
        for subject in subjects:
            pid, start = running[subject].pid if subject in running else 0, before.get(subject)
            self._starts[subject] = start if start and start[0] == pid else (pid, self.tick)
        self._samples.append(subjects)
        if len(self._samples) < self._samples_per_row:
            return
        samples, self._samples = self._samples, []
        row = dict(zip(subjects, self._rows_from(samples), strict=True))
        self._unwritten.append(row)
        self.tick += 1
        if self.tick % _ROWS_PER_BLOCK == 0:
            self._routines.spawn(self._write(*self._take_unwritten()))
        self.row_added.emit(row)

    def _rows_from(self, samples: list[dict[Subject, Usage]]) -> Floats:
        """A row for each subject of the last sample."""
        settled = [subject if self.age_of(subject) >= _WARM_UP_ROWS else None for subject in samples[-1]]
        usages = (sample.get(subject, {}) if subject else {} for sample in samples for subject in settled)
        values = np.array([list(map(usage.get, METRICS, _NOT_KNOWN)) for usage in usages], float)
        values = values.reshape(len(samples), len(settled), len(METRICS))
        return np.stack([mean_of_known(values), np.fmax.reduce(values)], axis=1)

    def _take_unwritten(self) -> tuple[int, dict[str, Floats]]:
        rows, self._unwritten = self._unwritten, []
        subjects = dict.fromkeys(subject for row in rows for subject in row)
        return self.tick, {subject.key: _rows_of(subject, rows) for subject in subjects}

    async def _write(self, tick: int, blocks: dict[str, Floats]) -> None:
        try:
            if blocks:
                await self._worker.wait_for(partial(self._archive.append, tick, blocks))
        except StoreError as error:
            if not self._is_failing:
                log.warning("%s; samples are dropped until that is mended", error)
            self._is_failing = True
        else:
            self._is_failing = False

    async def _read(self, subject: Subject, rows: int, span: int) -> Floats:
        # A write that is due has its turn first.
        await sleep(0)
        unwritten, tick = _rows_of(subject, self._unwritten if span == 1 else []), self.tick
        start, end = self.tick - rows, self.tick - len(self._unwritten)
        stored = await self._worker.wait_for(partial(self._archive.rows, subject.key, start, end, span))
        found = np.vstack([stored, unwritten, np.full(((self.tick - tick) // span, *ROW), np.nan)])
        return found[max(0, len(found) - rows) :]


def to_mapping(values: Floats) -> dict[str, float]:
    return {metric: float(value) for metric, value in zip(METRICS, values, strict=True) if np.isfinite(value)}


def _rows_of(subject: Subject, rows: list[dict[Subject, Floats]]) -> Floats:
    return np.array([row.get(subject, _UNKNOWN) for row in rows]).reshape(-1, *ROW)
