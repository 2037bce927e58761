"""What each service is expected to use on this node, whether it runs here or is on offer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fogorch.learning import profiling
from fogorch.learning.arrays import Arrays, Floats
from fogorch.learning.estimator.charts import LEVEL_0, MEMORY, Chart, amounts_of
from fogorch.learning.estimator.evidence import NO_HEARSAY, NO_SAMPLES, Evidence, Samples
from fogorch.learning.estimator.files import shipped_model
from fogorch.learning.estimator.forecasts import Forecast, Forecaster
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.estimator.summaries import DAY, FIRST_LOOK, HOUR, Stat
from fogorch.learning.estimator.training import LEAST_SAMPLES, UsageHistory, count_known
from fogorch.learning.plugins import Plugin
from fogorch.learning.profiles import About, Profile
from fogorch.spec.resources import Resources
from node_agent.estimate.profile_publisher import ProfilePublisher
from node_agent.estimate.profiles import Profiles
from node_agent.estimate.recent_usage import RecentUsage
from node_agent.estimate.specs import ServiceSpec
from node_agent.monitor.samples import OUTSIDE, Sample, Subject
from node_agent.settings import Learning
from node_agent.signals import Signal

RAISE = 1.5
_UNLIKE = 4
"""Peers that use this many times more than a service has been seen to say no more about it."""
_SERVICES_TO_TRUST = 20
_MAX_CACHED = 512
_YOUNG = (1, 3, 4, 6)
"""The numbers of samples at which a new container's forecast does not wait for the hour."""


@dataclass(eq=False, repr=False)
class Estimator:
    """A forecast is made anew each hour, and sooner if its container is new or does the unforeseen."""

    _plugin: Plugin
    _settings: Learning
    _size: Resources
    recent: RecentUsage
    _profiles: Profiles
    _publisher: ProfilePublisher

    def __post_init__(self) -> None:
        self.capacity, self.risk = amounts_of(self._size), self._settings.risk
        self.starting = self._settings.starting or shipped_model()
        self.changed: Signal[[]] = Signal()
        """Told when the forecast of something that runs here may have changed."""
        self.held: Mapping[Subject, ServiceSpec] = {}
        self.killed: set[Subject] = set()
        self._learned: Arrays | None = None
        self._charts: dict[Subject, Chart] = {}
        self._ages: dict[Subject, int] = {}
        self._samples: dict[Subject, Samples] = {}
        self._forecasts: dict[Subject, Forecast] = {}
        self._offered: dict[str, dict[object, Forecast]] = {}
        """For services that do not run here, by identity."""

    def track(self, held: Mapping[Subject, ServiceSpec]) -> None:
        """Says which containers this node is to run."""
        self._forecasts = {s: f for s, f in self._forecasts.items() if held.get(s) is self.held[s]}
        self._samples = {subject: each for subject, each in self._samples.items() if subject in held}
        self._ages = {subject: self._ages.get(subject, 0) for subject in held}
        self._charts |= {subject: spec.chart for subject, spec in held.items()}
        self.held = held
        self._publisher.track(spec.names for spec in held.values())
        self.killed &= held.keys()
        self.recent.track(held)

    def use(self, weights: Arrays) -> None:
        if (learned := None if weights is self.starting.weights else weights) is not self._learned:
            self._learned, self._forecasts, self._offered = learned, {}, {}
            self.changed.emit()

    def forecasts(self) -> Mapping[Subject, Forecast]:
        """For all that this node is to run."""
        if missing := [subject for subject in self.held if subject not in self._forecasts]:
            fresh = {s: self._make(self.held[s]) for s in missing if s not in self._samples}
            measured = [(self.held[s], self._samples[s], s) for s in missing if s in self._samples]
            made = iter(self._forecast(measured))
            self._forecasts |= {subject: fresh.get(subject) or next(made) for subject in missing}
        return self._forecasts

    def forecast(self, spec: ServiceSpec, subject: Subject | None = None) -> Forecast:
        """For the container `subject`, if that runs here, or else for one that is yet to come."""
        if subject and subject in self._samples:
            is_held = self.held[subject] is spec
            return (
                self.forecasts()[subject]
                if is_held
                else self._forecast([(spec, self._samples[subject], subject)])[0]
            )
        return self._make(spec)

    def latest(self, subjects: Sequence[Subject]) -> list[Forecast]:
        """Up to the last sample, for users to see."""
        return self._forecast([(self.held[s], self.recent.samples(s), s) for s in subjects])

    def by_chart(self, spec: ServiceSpec) -> Forecast:
        """By the starting model, and from nothing else."""
        return _by_chart(self.starting, self._size, self.risk, np.array(spec.chart).tobytes())

    def samples_of(self, subject: Subject) -> Samples:
        """Those that its forecast is made from."""
        return self._samples.get(subject, NO_SAMPLES)

    def histories(self) -> list[UsageHistory]:
        """What there is to learn from."""
        found = (
            (subject, self.recent.series(subject)) for subject in self.recent.subjects if subject != OUTSIDE
        )
        return [
            UsageHistory(series, self._charts[subject], self.recent.count - len(series))
            for subject, series in found
            if count_known(series) >= LEAST_SAMPLES
        ]

    def on_sample(self, sample: Sample) -> None:
        for subject, usage in sample.containers.items():
            if subject in self.held and "memory" in usage:
                self._publisher.report_memory(self.held[subject].names, usage["memory"])
        self._publisher.publish()

    def on_usage(self, latest: Mapping[Subject, Floats]) -> None:
        self._ages = {subject: age + 1 for subject, age in self._ages.items()}
        if len(self._charts) > len(self.held):
            self._charts = {s: chart for s, chart in self._charts.items() if s in latest}
        is_routine = self.recent.count % HOUR == 0
        due = self.held if is_routine else self._unforeseen(latest)
        self._refresh(list(due), is_routine=is_routine)

    def on_recalled(self, subject: Subject) -> None:
        if subject in self.held:
            self._refresh([subject], is_routine=False)

    def on_profile(self, profile: Profile) -> None:
        """What runs here hears of its peers within the hour, and of itself at once."""
        self._offered.pop(profile.identity, None)
        if not profile.identity:  # It is from a node of 0.1.0.
            self._offered = {}
        if profile.about in self._publisher.running:
            self._forecasts = {
                s: f for s, f in self._forecasts.items() if self.held[s].names.about != profile.about
            }
            self.changed.emit()

    def _unforeseen(self, latest: Mapping[Subject, Floats]) -> Iterable[Subject]:
        for subject, age in self._ages.items():
            forecast = self._forecasts.get(subject)
            if age in _YOUNG or (forecast and (latest[subject] > forecast.quantiles[:, -1] + LEVEL_0).any()):
                yield subject

    def _refresh(self, subjects: list[Subject], *, is_routine: bool) -> None:
        replicas: dict[About, tuple[Profile, list[Samples]]] = {}
        for subject in subjects:
            self._forecasts.pop(subject, None)
            if np.isfinite((samples := self.recent.samples(subject)).series).any():
                self._samples[subject], names = samples, self.held[subject].names
                if self._publisher.speaks_for(names):
                    replicas.setdefault(names.about, (names, []))[1].append(samples)
        self._publisher.review(replicas, is_routine=is_routine)
        if subjects:
            self.changed.emit()

    def _make(self, spec: ServiceSpec) -> Forecast:
        """Services that have no past here differ only by what they ask for."""
        names, chart = spec.names, np.array(spec.chart).tobytes()
        is_own = self._profiles.knows(names) or "estimate" in self._plugin.hooks
        if spec.is_on_trial:
            return self._forecast([(spec, NO_SAMPLES, None)])[0]
        if not (is_own or self._learned or self._profiles.peers_of(names.identity).hearsay.services):
            return self.by_chart(spec)
        if len(self._offered) >= _MAX_CACHED or len(self._offered.get(names.identity, ())) >= _MAX_CACHED:
            self._offered.clear()
        known, key = (
            self._offered.setdefault(names.identity, {}),
            (chart, is_own and (names.about, names.version)),
        )
        if key not in known:
            (known[key],) = self._forecast([(spec, NO_SAMPLES, None)])
        return known[key]

    def _forecast(self, cases: Sequence[tuple[ServiceSpec, Samples, Subject | None]]) -> list[Forecast]:
        # From a handful of services a model would learn with certainty what every chart means.
        seen = self._profiles.services
        trust = seen / (seen + _SERVICES_TO_TRUST) if self.starting.is_trained else 1
        forecaster = Forecaster(self.starting, self.capacity, self.risk, self._learned, trust)
        usual = forecaster.forecast([self._evidence(*case) for case in cases]) if cases else []
        return [
            self._plugin.estimate(spec.service, samples.series, forecast)
            for (spec, samples, _), forecast in zip(cases, usual, strict=True)
        ]

    def _evidence(self, spec: ServiceSpec, own: Samples, subject: Subject | None) -> Evidence:
        past, peers = self._profiles.past_of(spec.names), self._profiles.peers_of(spec.names.identity).hearsay
        # The service is among its own peers.
        others = peers.services - max(past.hearsay.services, min(1, len(own.series) / DAY))
        peers = peers._replace(services=others) if others > 0 and not spec.is_on_trial else NO_HEARSAY
        if peers.services and len(own.series) >= (FIRST_LOOK if others <= profiling.ZONE_VOICE else DAY):
            peers = profiling.capped(peers, np.fmax(spec.chart.utmost, _UNLIKE * own.summary[:, Stat.PEAK]))
        floor = self._profiles.floor_of(spec.names)
        if floor[MEMORY] and subject not in self.killed:
            # Another replica's kill raises this one in proportion to its own use.
            floor[MEMORY] = np.fmin(floor[MEMORY], RAISE * own.summary[MEMORY, Stat.PEAK])
        return Evidence(spec.chart, own, past.hearsay, peers, floor, past.is_first_hand)


@lru_cache(maxsize=_MAX_CACHED)
def _by_chart(starting: StartingModel, capacity: Resources, risk: float, chart: bytes) -> Forecast:
    """Most bids are for services that nobody has measured, and their charts are few."""
    case = Evidence(Chart(*np.frombuffer(chart).reshape(len(Chart._fields), -1)))
    return Forecaster(starting, amounts_of(capacity), risk).forecast([case])[0]
