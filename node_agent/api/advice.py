"""`advise`: what each service asked for beside what it uses, and a radar chart that fits it better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fogorch.learning import calls, profiling
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0, MEMORY, STEP, Chart, level_of, resources_of
from fogorch.learning.estimator.evidence import NO_HEARSAY, Hearsay
from fogorch.learning.estimator.forecasts import Forecast
from fogorch.learning.estimator.quantiles import index_of
from fogorch.learning.estimator.summaries import DAY, FIRST_LOOK
from fogorch.learning.profiles import About, Measured, Profile
from fogorch.learning.reports import Advice, AdviceReport
from fogorch.records.estimates import Confidence, Estimate, Source
from fogorch.rpc.messages import Query
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL, Group, Service
from fogorch.spec.usage import Usage, to_usage
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.profiles import Heard, Profiles
from node_agent.estimate.specs import ServiceSpec, Specs
from node_agent.monitor.samples import Subject
from node_agent.store.instances import Instances
from node_agent.transport.peers import Peers

_FLOOR_NOTES = {"memory": "it ran out of memory", "cpu": "it was throttled"}


@dataclass(eq=False, repr=False)
class Adviser:
    _me: str
    _instances: Instances
    _peers: Peers
    _specs: Specs
    _estimator: Estimator
    _profiles: Profiles

    async def on_advise(self, caller: str, query: Query) -> AdviceReport:
        instance = self._instances.find(query.stack)
        replies, silent = await self._peers.ask_each(instance.tasks, calls.READ_PROFILES, query)
        specs = (spec for group in instance.stack.groups for spec in self._specs.of(instance.name, group))
        return AdviceReport(tuple(self._advise(spec, list(replies.values())) for spec in specs), silent)

    async def on_read_profiles(self, caller: str, query: Query) -> Measured:
        """Of the replicas here, the one with the most memory set aside speaks for its service."""
        estimator, replicas = self._estimator, dict[About, dict[Subject, Forecast]]()
        subjects = [subject for subject in estimator.held if subject.stack == query.stack]
        for subject, forecast in zip(subjects, estimator.latest(subjects), strict=True):
            replicas.setdefault(estimator.held[subject].names.about, {})[subject] = forecast
        profiles, reserved, estimates = [], [], []
        for forecasts in replicas.values():
            subject, largest = max(forecasts.items(), key=lambda pair: pair[1].reserved[MEMORY])
            spec = estimator.held[subject]
            own = profiling.pooled([profiling.from_samples(estimator.recent.samples(s)) for s in forecasts])
            estimates.append(self._estimate(spec, largest, own))
            if own.samples:
                profiles.append(profiling.written(own, spec.names))
                reserved.append(resources_of(np.max([each.reserved for each in forecasts.values()], axis=0)))
        return Measured(tuple(profiles), tuple(reserved), tuple(estimates))

    def estimates_for(self, stack: str, group: Group) -> tuple[Estimate, ...]:
        """For a copy that is yet to come."""
        return tuple(self._estimate(s, self._estimator.forecast(s)) for s in self._specs.of(stack, group))

    def _estimate(self, spec: ServiceSpec, forecast: Forecast, own: Hearsay = NO_HEARSAY) -> Estimate:
        """The source is the nearest that has seen a whole day, or else the one that has seen most.

        A first reading counts only if it is above the chart, since it can only raise an estimate.
        """
        found = [
            Heard(own, Source.NODE),
            self._profiles.past_of(spec.names),
            self._profiles.peers_of(spec.names.identity),
        ]
        asked = spec.chart.asked[MEMORY]
        telling = (h for h in found if h.hearsay.samples >= FIRST_LOOK or h.hearsay.peak[MEMORY] > asked)
        best = max(telling, key=lambda each: min(DAY, each.hearsay.samples), default=Heard())
        heard, source = best.hearsay, best.source
        services = math.ceil(heard.services) if best is found[-1] else min(1, heard.samples)
        samples, risk = heard.samples, self._estimator.risk
        confidence = list(Confidence)[(samples >= DAY) + (samples >= profiling.SURE_FROM)]
        usual, high = (to_usage(resources_of(forecast.quantiles[:, index_of(x)])) for x in (0.5, 1 - risk))
        evidence = (services, samples * self._estimator.recent.sample_s)
        return Estimate(spec.service.name, self._me, source, confidence, *evidence, risk, usual, high)

    def _advise(self, spec: ServiceSpec, replies: Sequence[Measured]) -> Advice:
        names, forecast = spec.names, self._estimator.forecast(spec)
        pairs = (pair for reply in replies for pair in zip(reply.profiles, reply.reserved, strict=False))
        if live := [(profile, reserved) for profile, reserved in pairs if profile.about == names.about]:
            heard, reserved = profiling.pooled([profiling.read(p) for p, _ in live]), [r for _, r in live]
        else:
            heard, reserved = self._profiles.past_of(names).hearsay, [resources_of(forecast.reserved)]
        floor = {axis: x for axis, x in zip(AXES, self._profiles.floor_of(names).tolist(), strict=True) if x}
        profile, sample_s = profiling.written(heard, names), self._estimator.recent.sample_s
        advice = advise(spec.service, profile, floor, list(map(to_usage, reserved)), sample_s)
        estimates = (each for reply in replies for each in reply.estimates if each.service == names.service)
        highest = max(estimates, key=lambda each: each.high.get("memory", 0), default=None)
        return replace(advice, estimate=highest or self._estimate(spec, forecast))


def advise(
    service: Service, profile: Profile, floor: Usage, reserved: Sequence[Usage], sample_s: float
) -> Advice:
    """Proposes the half level that covers the peak of an amount, and the busy times of a rate."""
    mean, spread, peak, _ = profiling.read(profile).stats.T
    need = np.where(IS_AMOUNT, peak, np.minimum(peak, mean + 2 * spread))
    need = np.fmax(need, [floor.get(axis, np.nan) for axis in AXES])
    levels = np.ceil(2 * level_of(need) - 1e-9) / 2 + 0
    measured = {axis: float(level) for axis, level in zip(AXES, levels, strict=True) if np.isfinite(level)}
    chart, notes = Chart.of(service), []
    if profile.samples < DAY:
        notes.append("it has not been measured " + ("for a whole day yet" if profile.samples else "yet"))
    for axis, needed, declared, limit, unit in zip(
        AXES, need, chart.declared, chart.limits, LEVEL_0, strict=True
    ):
        if axis in floor:
            remedy = f", so raise its {axis} limit" if np.isfinite(limit) else ""
            notes.append(_FLOOR_NOTES.get(axis, axis) + remedy)
        elif declared > STEP * max(needed, unit):
            notes.append(f"its declared {axis} is set aside in full, and it uses under a quarter of that")
        elif needed > unit * STEP**MAX_LEVEL:
            notes.append(f"its {axis} is beyond the chart, so declare it under deploy.resources.reservations")
    return Advice(
        service.name,
        profile.samples * sample_s,
        service.radar,
        to_usage(resources_of(chart.asked)),
        profile.mean,
        profile.peak,
        {axis: max(each[axis] for each in reserved) for axis in AXES},
        {axis: level for axis in AXES if (level := measured.get(axis, service.radar.get(axis))) is not None},
        tuple(notes),
    )
