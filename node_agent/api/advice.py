"""`advise`: what each service asked for beside what it uses, and a radar chart that fits it better."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fogorch.learning import calls
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0, STEP, Chart, level_of, resources_of
from fogorch.learning.estimator.summaries import DAY
from fogorch.learning.profiles import Measured, Profile
from fogorch.learning.reports import Advice, AdviceReport
from fogorch.rpc.messages import Query
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import MAX_LEVEL, Service
from fogorch.spec.usage import Usage, to_usage
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.profiles import about, merged, stats_of
from node_agent.estimate.recent_usage import ROWS_PER_SAMPLE
from node_agent.store.instances import Instances
from node_agent.transport.peers import Peers

_FLOOR_NOTES = {"memory": "it ran out of memory", "cpu": "it was throttled"}


@dataclass(eq=False, repr=False)
class Adviser:
    _instances: Instances
    _peers: Peers
    _estimator: Estimator
    _step_s: float

    async def on_advise(self, caller: str, query: Query) -> AdviceReport:
        instance = self._instances.find(query.stack)
        replies, silent = await self._peers.ask_each(instance.tasks, calls.READ_PROFILES, query)
        measured = [pair for r in replies.values() for pair in zip(r.profiles, r.reserved, strict=False)]
        services = (service for group in instance.stack.groups for service in group.services)
        return AdviceReport(tuple(self._advise(instance.name, each, measured) for each in services), silent)

    async def on_read_profiles(self, caller: str, query: Query) -> Measured:
        profiles = tuple(profile for profile in self._estimator.measured() if profile.stack == query.stack)
        reserved = tuple(resources_of(self._estimator.reserved_for(each.about)) for each in profiles)
        return Measured(profiles, reserved)

    def _advise(self, stack: str, service: Service, measured: list[tuple[Profile, Resources]]) -> Advice:
        known = self._estimator.profiles.of(about(stack, service))
        if live := [(profile, reserved) for profile, reserved in measured if profile.about == known.about]:
            profile, reserved = merged([profile for profile, _ in live]), [each for _, each in live]
        else:
            profile, reserved = known, [resources_of(self._estimator.forecast(stack, service).reserved)]
        sample_s = ROWS_PER_SAMPLE * self._step_s
        return advise(service, profile, known.floor, list(map(to_usage, reserved)), sample_s)


def advise(
    service: Service, profile: Profile, floor: Usage, reserved: Sequence[Usage], sample_s: float
) -> Advice:
    """Proposes the half level that covers the peak of an amount, and the busy times of a rate."""
    mean, spread, peak, _ = stats_of(profile).T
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
