"""Runs an anomaly detector over recorded rows, as an agent would have, and judges it against labels."""

from __future__ import annotations

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Floats
from node_agent.detect.anomalies.detector import DAY_S, Detector

EPISODE_GAP_S = 900


def replay(detector: Detector, rows: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """A score and an alarm for each row, from that row and those before it."""
    scores, alarms = np.zeros(len(rows)), np.zeros(len(rows), bool)
    start = 0
    while start < len(rows):
        history = rows[max(0, start - detector.history_rows) : start]
        wait = detector.rows_to_learn(history)
        if not wait:
            detector.adopt(detector.fit(detector.training_input(history, noise=np.zeros(rows.shape[1]))))
        end = start + (wait or detector.rows_to_refit())
        verdicts = detector.observe(rows[start:end])
        scores[start:end], alarms[start:end] = verdicts.scores, verdicts.alarms
        start = end
    return scores, alarms


def episodes(alarms: NDArray[np.bool_], step_s: float) -> list[slice]:
    """Alarms up to 15 minutes apart belong together."""
    rows = np.flatnonzero(alarms)
    parts = np.split(rows, np.flatnonzero(np.diff(rows) * step_s > EPISODE_GAP_S) + 1)
    return [slice(part[0], part[-1] + 1) for part in parts if len(part)]


@dataclass(frozen=True, slots=True)
class AlarmCounts:
    """An event is caught if an alarm falls inside it. A false alarm is an episode that touches no event."""

    events: int = 0
    caught: int = 0
    false_alarms: int = 0
    total_s: float = 0
    normal_s: float = 0
    normal_in_alarm_s: float = 0

    @classmethod
    def of(cls, alarms: NDArray[np.bool_], is_event: NDArray[np.bool_], step_s: float) -> AlarmCounts:
        events = np.flatnonzero(np.diff(is_event, prepend=False, append=False)).reshape(-1, 2)
        return cls(
            len(events),
            sum(bool(alarms[start:end].any()) for start, end in events),
            sum(not is_event[episode].any() for episode in episodes(alarms, step_s)),
            step_s * len(alarms),
            step_s * int((~is_event).sum()),
            step_s * int((alarms & ~is_event).sum()),
        )

    def __add__(self, other: AlarmCounts) -> AlarmCounts:
        return AlarmCounts(
            *(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True))
        )

    @property
    def recall(self) -> float:
        return self.caught / self.events

    @property
    def false_alarms_per_day(self) -> float:
        return self.false_alarms * DAY_S / self.total_s

    @property
    def share_in_alarm(self) -> float:
        return self.normal_in_alarm_s / self.normal_s
