"""Keeps a detector for the host and for each container, has them refitted, and reports what they find."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fogorch.errors import StoreError
from fogorch.learning.arrays import Floats
from fogorch.spec.resources import AXES
from fogorch.spec.usage import METRICS, Anomaly
from node_agent.clock import Wakeup
from node_agent.detect.anomalies.default import HOLD_S, RECENT_S, DefaultDetector
from node_agent.detect.anomalies.detector import Detector, Verdicts, rows_in
from node_agent.detect.anomalies.leaks import grows_steadily
from node_agent.detect.anomalies.paper import PaperDetector
from node_agent.detect.excuses import HostExcuse
from node_agent.monitor.archive import HOUR, Archive
from node_agent.monitor.history import History, to_mapping
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import HOST, OUTSIDE, Subject
from node_agent.settings import Monitoring
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.worker import Worker, WorkerError

NOISE = {
    "cpu": 0.02,
    "memory": 2 * 2**20,
    "disk": 32 * 2**20,
    "disk_read": 500_000,
    "disk_write": 500_000,
    "net_in": 10_000,
    "net_out": 10_000,
}
"""No standard deviation counts as less, so that an idle container may stir."""
_FIT_ROWS = 2


@dataclass(slots=True)
class Tracker:
    detector: Detector
    due_at: int = 0
    """The tick of its next fit."""
    seen_at: int = 0
    raised_at: int = 0
    score: float = 0.0
    deviations: Mapping[str, float] = field(default_factory=dict)
    kinds: dict[str, bool] = field(default_factory=dict)
    """Of the anomaly that is going on, if one is, and whether each is a rise."""
    is_leaking: bool = False
    """Its last fit found so, and that has yet to be reported."""


@dataclass(eq=False, repr=False)
class AnomalyDetector:
    _me: str
    _address: str
    _events: EventLog
    _monitor: Monitor
    _history: History
    _archive: Archive
    _worker: Worker
    _settings: Monitoring

    def __post_init__(self) -> None:
        self.detected: Signal[[Subject, Anomaly]] = Signal()
        self.trackers: dict[Subject, Tracker] = {}
        self._wakeup = Wakeup()
        self._is_fitting = False
        self._excuse = HostExcuse(self._rows(RECENT_S))
        self._running: set[Subject] = set()

    def describe(self, subject: Subject) -> str:
        tracker = self.trackers.get(subject)
        if self._settings.detector == "off":
            return "off"
        if tracker and tracker.detector.model:
            return f"anomalous: {[*tracker.kinds][-1]}" if tracker.kinds else "normal"
        left = 1.0
        if tracker and tracker.due_at:
            left = (tracker.due_at - self._history.tick) / tracker.detector.learn_rows
        return f"still learning ({max(0, min(0.99, 1 - left)):.0%})"

    def still_sees(self, subject: Subject, anomaly: Anomaly) -> bool:
        """The alarm may have ended, since a lasting change is reported only when it begins."""
        tracker = self.trackers.get(subject) if subject in self._running else None
        before = anomaly.deviations[anomaly.kind]
        return tracker is not None and tracker.deviations.get(anomaly.kind, 0) * before > before**2 / 2

    def mean_of(self, subject: Subject, metric: str) -> float:
        """It is 0 while there is no model."""
        model = self.trackers[subject].detector.model if subject in self.trackers else {}
        return float(model["mean"][METRICS.index(metric)]) if model else 0.0

    def refit(self, subject: Subject) -> None:
        """Has its detector learn from the latest rows now, and not at the end of the day."""
        if tracker := self.trackers.get(subject):
            tracker.due_at = self._history.tick
            self._wakeup.set()

    def excuse_host(self) -> None:
        """Suppresses the host's anomalies for the rows in which the worker is busy."""
        self._excuse.grant(self._history.tick, _FIT_ROWS)

    async def run(self) -> None:
        while True:
            await self._wakeup.wait()
            try:
                while due := next(filter(self._is_due, self.trackers), None):
                    await self._fit(due, self.trackers[due])
            finally:
                self._is_fitting = False
                await self._worker.rest()

    def on_row(self, row: Mapping[Subject, Floats]) -> None:
        if self._settings.detector != "off":
            self._observe({subject: mean for subject, (mean, _) in row.items() if subject != OUTSIDE})

    def _is_due(self, subject: Subject) -> bool:
        return subject in self._running and self.trackers[subject].due_at <= self._history.tick

    async def _fit(self, subject: Subject, tracker: Tracker) -> None:
        """Loads the model from before a restart, or fits a new one if there is enough history."""
        detector, tick = tracker.detector, self._history.tick
        name = f"{detector.model_name} {subject.key}"
        tracker.due_at = tick + HOUR  # If this fails, that is when to try again.
        if not detector.model:
            with suppress(StoreError):  # It is fitted anew.
                if kept := await self._worker.wait_for(partial(self._archive.model, name)):
                    detector.adopt(kept[1])
                    tracker.due_at = kept[0] + detector.rows_to_refit()
                    return
        try:
            history = self._masked((await self._history.rows(subject, detector.history_rows))[:, 0])
            if missing := detector.rows_to_learn(history):
                tracker.due_at = tick + missing
                if self._history.age_of(subject) > detector.learn_rows + HOUR:
                    raise StoreError("too little of its history is kept; raise --samples-size")
                return
            self._is_fitting = True
            self.excuse_host()
            noise = np.array([NOISE[metric] for metric in METRICS], float)
            detector.adopt(await self._worker.compute(detector.fit, detector.training_input(history, noise)))
            tracker.due_at = tick + detector.rows_to_refit()
            if subject != HOST and isinstance(detector, DefaultDetector):
                tracker.is_leaking = grows_steadily(history[:, METRICS.index("memory")], NOISE["memory"])
            await self._worker.wait_for(partial(self._archive.keep_model, name, tick, detector.model))
        except (StoreError, WorkerError) as error:
            self._events.record("fit-failed", f"{subject}: {error}", subject.stack)

    def _observe(self, rows: Mapping[Subject, Floats]) -> None:
        tick = self._history.tick
        if self._running != rows.keys():
            self._running = set(rows)
            self._excuse.grant(tick, self._rows(RECENT_S))
        if self._is_fitting:
            self.excuse_host()
        for subject, row in rows.items():
            if subject not in self.trackers:
                self.trackers[subject] = Tracker(self._new_detector())
            tracker = self.trackers[subject]
            tracker.seen_at = tick
            self._judge(subject, tracker, rows, tracker.detector.observe(self._masked(row[None])))
            if self._is_due(subject):
                self._wakeup.set()
        self.trackers = {key: each for key, each in self.trackers.items() if tick - each.seen_at < HOUR}

    def _judge(
        self, subject: Subject, tracker: Tracker, rows: Mapping[Subject, Floats], verdicts: Verdicts
    ) -> None:
        """An anomaly is reported once, and again if it turns round or another metric takes a clear lead."""
        tick, age = self._history.tick, self._history.age_of(subject)
        tracker.score, deviations = float(verdicts.scores[0]), to_mapping(verdicts.deviations[0])
        tracker.deviations = deviations
        if tick - tracker.raised_at >= min(age, self._rows(HOLD_S) + 1):
            tracker.kinds = {}
        if verdicts.raised[0]:
            kind = max(deviations, key=to_mapping(verdicts.blame[0]).__getitem__)
        elif tracker.is_leaking and deviations.get("memory", 0) > 0:
            kind, tracker.is_leaking = "memory", False
        else:
            return
        if deviations[kind] < 0 and age < HOUR:
            return  # It has only just started, and has yet to fill its caches and find its clients.
        tracker.raised_at = tick
        known = (deviations.get(metric, 0) * (1 if rose else -1) for metric, rose in tracker.kinds.items())
        if any(2 * deviation >= abs(deviations[kind]) for deviation in known):
            return
        if subject == HOST and self._excuse.covers(tick, kind, rows, tracker.detector.model["mean"]):
            return
        tracker.kinds[kind] = deviations[kind] > 0
        container = self._monitor.running.get(subject)
        anomaly = Anomaly(
            node=self._me,
            address=self._address,
            container=container.name if container else "",
            service=subject.service,
            replica=subject.replica,
            kind=kind,
            score=round(tracker.score, 3),
            usage=to_mapping(rows[subject]),
            deviations={metric: round(deviation, 1) for metric, deviation in deviations.items()},
        )
        self.detected.emit(subject, anomaly)

    def _new_detector(self) -> Detector:
        settings = self._settings
        if settings.detector == PaperDetector.name:
            return PaperDetector(settings.step_s)
        return DefaultDetector(settings.step_s, settings.learn_rows)

    def _masked(self, rows: Floats) -> Floats:
        """The paper looks at the radar's five axes alone."""
        is_paper = self._settings.detector == PaperDetector.name
        return np.where([metric in AXES or not is_paper for metric in METRICS], rows, np.nan)

    def _rows(self, duration_s: float) -> int:
        return rows_in(duration_s, self._settings.step_s)
