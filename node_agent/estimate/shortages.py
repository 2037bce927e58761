"""A container that was killed or throttled was kept from using more, so its samples say too little."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fogorch.learning.estimator.charts import CPU, MEMORY
from fogorch.learning.estimator.summaries import HOUR
from fogorch.spec.resources import AXES
from fogorch.spec.usage import format_usage
from node_agent.detect.memory_demand import MemoryDemand, use_of
from node_agent.estimate.estimator import RAISE, Estimator
from node_agent.estimate.profile_publisher import ProfilePublisher
from node_agent.estimate.profiles import Profiles
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample, Subject
from node_agent.runtime.interface import OomCause
from node_agent.settings import Monitoring
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.task_table.table import TaskTable

_BEYOND_THE_KILL = 1.1
_SUDDEN = 1 / 6
"""A container can reach its limit between two samples. It is taken to use at least this share of that."""
_THROTTLED = 0.25


@dataclass(eq=False, repr=False)
class Shortages:
    """Sets a floor under the estimates of that version of the service, on every node, for a day."""

    _events: EventLog
    _settings: Monitoring
    _table: TaskTable
    _monitor: Monitor
    _demand: MemoryDemand
    _estimator: Estimator
    _profiles: Profiles
    _publisher: ProfilePublisher

    def __post_init__(self) -> None:
        self.raised: Signal[[]] = Signal()
        self._throttled: Counter[Subject] = Counter()
        self._sustained = max(3, round(self._settings.step_s / self._settings.sample_s))

    def on_out_of_memory(self, subject: Subject, cause: OomCause) -> None:
        """The floor is in proportion to its use. Only kills at its own limit raise it again and again."""
        if not (spec := self._estimator.held.get(subject)):
            return
        self._estimator.killed.add(subject)
        recent = self._estimator.recent.series(subject)[-HOUR:, MEMORY]
        seen = np.fmax.reduce(recent, initial=self._monitor.load.containers.get(subject, {}).get("memory", 0))
        floor = self._profiles.floor_of(spec.names)[MEMORY]
        if cause is OomCause.LIMIT:
            seen = max(
                seen, floor, _SUDDEN * spec.chart.limits[MEMORY] if spec.service.limits.memory_bytes else 0
            )
        if not (seen or floor):  # It died before it was measured.
            seen = self._estimator.forecast(spec, subject).reserved[MEMORY]
        self._raise(subject, MEMORY, RAISE * seen, "it ran out of memory")

    def on_sample(self, sample: Sample) -> None:
        for subject in filter(self._estimator.held.__contains__, sample.oom_killed):
            self._note_fatal_size(subject, sample)
        if not self._throttled and not any(sample.throttled.values()):
            return
        held = self._estimator.held
        throttled = (s for s, share in sample.throttled.items() if share >= _THROTTLED and s in held)
        self._throttled = Counter({subject: self._throttled[subject] + 1 for subject in throttled})
        for subject, samples in self._throttled.items():
            if samples % self._sustained == 0:
                limit, seen = held[subject].chart.limits[CPU], sample.containers[subject].get("cpu", 0)
                amount = limit if limit < self._estimator.capacity[CPU] else RAISE * seen
                self._raise(subject, CPU, amount, "it is being throttled")

    def _note_fatal_size(self, subject: Subject, sample: Sample) -> None:
        """It belongs to this hour, with what the others used in it."""
        if found := self._table.find(*subject[:3]):
            others = {other: usage for other, usage in sample.containers.items() if other != subject}
            size = _BEYOND_THE_KILL * (self._demand.size_of(found[0]) - use_of(found[0], others, "memory"))
            self._estimator.recent.add_peak(subject, size)
            self._publisher.report_memory(self._estimator.held[subject].names, size)
            self._publisher.publish()

    def _raise(self, subject: Subject, axis: int, amount: float, why: str) -> None:
        spec, name = self._estimator.held[subject], AXES[axis]
        amount = float(min(amount, spec.chart.limits[axis], self._estimator.capacity[axis]))
        if self._publisher.raise_floor(spec.names, name, amount):
            message = f"{subject} gets at least {format_usage(name, amount)} of {name} for a day: {why}"
            self._events.record("estimate-raised", message, subject.stack)
            self.raised.emit()
