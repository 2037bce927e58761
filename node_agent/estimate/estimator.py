"""What each service is expected to use on this node, whether it runs here or is on offer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.charts import Chart, amounts_of
from fogorch.learning.estimator.files import starting_weights
from fogorch.learning.estimator.forecasts import Forecast, estimate
from fogorch.learning.estimator.summaries import nothing_known, with_profile
from fogorch.learning.estimator.training import LEAST_SAMPLES, UsageHistory, count_known
from fogorch.learning.plugins import Plugin
from fogorch.learning.profiles import Profile
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import Service
from fogorch.spec.usage import format_usage
from node_agent.estimate.profiles import About, Profiles, about, merged, profile_of, stats_of
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample, Subject
from node_agent.settings import Settings
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog

_RAISE = 1.5
_THROTTLED = 0.25
_SERVICES_TO_TRUST = 20
_MAX_CACHED = 512
_NO_PAST = np.zeros((0, len(AXES)))


@dataclass(eq=False, repr=False)
class Estimator:
    _plugin: Plugin
    _events: EventLog
    _monitor: Monitor
    _settings: Settings
    recent: RecentUsage
    profiles: Profiles

    def __post_init__(self) -> None:
        self.capacity = amounts_of(self._monitor.capacity)
        self.risk = self._settings.learning.risk
        self.changed: Signal[[]] = Signal()
        """Told when the forecast of something that runs here may have changed."""
        self.raised: Signal[[]] = Signal()
        self._weights = starting_weights()
        self._held: Mapping[Subject, Service] = {}
        self._charts: dict[Subject, Chart] = {}
        self._summaries: dict[Subject, Floats] = {}
        self._forecasts: dict[tuple[About, Subject | None, object], Forecast] = {}
        self._throttled: Counter[Subject] = Counter()
        self._sustained = max(3, round(self._settings.monitoring.step_s / self._settings.monitoring.sample_s))

    def track(self, held: Mapping[Subject, Service]) -> None:
        """Says which containers this node is to run."""
        self._charts |= {
            s: Chart.of(service) for s, service in held.items() if self._held.get(s) is not service
        }
        self._held = held
        self.recent.track(held)

    def use(self, weights: Arrays) -> None:
        if weights is not self._weights:
            self._weights = weights
            self.invalidate()

    def forecast(self, stack: str, service: Service, subject: Subject | None = None) -> Forecast:
        """For the container `subject`, or for one that is yet to come."""
        key = (about(stack, service), subject if subject in self._summaries else None, service.reservations)
        if key not in self._forecasts:
            if len(self._forecasts) >= _MAX_CACHED:
                self._forecasts.clear()
            self._forecasts[key] = self._make(service, key[1], self.profiles.of(key[0]))
        return self._forecasts[key]

    def measured(self) -> list[Profile]:
        """Up to the latest sample, for each service that runs here."""
        found: dict[About, list[Profile]] = {}
        for subject, service in self._held.items():
            if subject in self._summaries:
                key = about(subject.stack, service)
                found.setdefault(key, []).append(profile_of(key, self._summaries[subject]))
        return list(map(merged, found.values()))

    def reserved_for(self, key: About) -> Floats:
        """For the largest of the service's replicas here."""
        replicas = ((s, service) for s, service in self._held.items() if about(s.stack, service) == key)
        return np.asarray(
            np.max([self.forecast(s.stack, service, s).reserved for s, service in replicas], axis=0)
        )

    def histories(self) -> list[UsageHistory]:
        """What there is to learn from."""
        return [
            UsageHistory(series, self._charts[subject], self.recent.count - len(series))
            for subject, series in self.recent.series.items()
            if count_known(series) >= LEAST_SAMPLES
        ]

    def on_out_of_memory(self, subject: Subject) -> None:
        if service := self._held.get(subject):
            seen = self._monitor.load.containers.get(subject, {}).get("memory", 0)
            if "memory" not in self.profiles.of(about(subject.stack, service)).floor:
                seen = max(
                    seen, self.forecast(subject.stack, service, subject).reserved[AXES.index("memory")]
                )
            self._raise(subject, "memory", seen, "it ran out of memory")

    def on_sample(self, sample: Sample) -> None:
        if not self._throttled and not any(sample.throttled.values()):
            return
        throttled = (s for s, share in sample.throttled.items() if share >= _THROTTLED and s in self._held)
        self._throttled = Counter({subject: self._throttled[subject] + 1 for subject in throttled})
        for subject, samples in self._throttled.items():
            if samples % self._sustained == 0:
                self._raise(subject, "cpu", sample.containers[subject].get("cpu", 0), "it is being throttled")

    def _raise(self, subject: Subject, axis: str, seen: float, why: str) -> None:
        """It was kept from using more, so its use says too little. It gets the limit that held it."""
        limit, capacity = self._charts[subject].limits[AXES.index(axis)], self.capacity[AXES.index(axis)]
        amount = float(min(limit if limit < capacity else _RAISE * seen, capacity))
        if self.profiles.raise_floor(about(subject.stack, self._held[subject]), axis, amount):
            message = f"{subject} gets at least {format_usage(axis, amount)} of {axis} for a day: {why}"
            self._events.record("estimate-raised", message, subject.stack)
            self.raised.emit()

    def on_usage(self) -> None:
        self._charts = {subject: self._charts[subject] for subject in self.recent.series}
        summaries = ((subject, self.recent.summary(subject)) for subject in self._held)
        self._summaries = {subject: summary for subject, summary in summaries if np.isfinite(summary).any()}
        self.profiles.review(self.measured())
        self.invalidate()

    def invalidate(self, key: About | None = None) -> None:
        kept = {cached: value for cached, value in self._forecasts.items() if key and cached[0] != key}
        self._forecasts = kept
        if not key or any(key[:2] == subject[:2] for subject in self._held):
            self.changed.emit()

    def _make(self, service: Service, subject: Subject | None, profile: Profile) -> Forecast:
        if not (subject or profile.samples or profile.floor) and self._weights is starting_weights():
            chart = (tuple(service.radar.items()), service.reservations, service.limits)
            return self._plugin.estimate(
                service, _NO_PAST, _by_chart(*chart, self._monitor.capacity, self.risk)
            )
        summary = with_profile(self._summaries[subject] if subject else nothing_known(), stats_of(profile))
        floor = np.array([profile.floor.get(axis, 0) for axis in AXES])
        # From a handful of services a model would learn with certainty what every chart means.
        seen = len(self.profiles)
        trust = 1 if self._weights is starting_weights() else seen / (seen + _SERVICES_TO_TRUST)
        usual = estimate(self._weights, summary, Chart.of(service), self.capacity, self.risk, floor, trust)
        return self._plugin.estimate(service, self.recent.series[subject] if subject else _NO_PAST, usual)


@lru_cache(maxsize=_MAX_CACHED)
def _by_chart(
    radar: tuple[tuple[str, float], ...],
    reservations: Resources,
    limits: Resources,
    capacity: Resources,
    risk: float,
) -> Forecast:
    """Most bids are for services that nobody has measured, and their charts are few."""
    chart = Chart.of(Service("any", reservations=reservations, limits=limits, radar=dict(radar)))
    return estimate(starting_weights(), nothing_known(), chart, amounts_of(capacity), risk)
