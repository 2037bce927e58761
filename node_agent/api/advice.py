"""`advise`: what each service asked for beside what it uses, and a truer radar chart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fogorch.learning import calls
from fogorch.learning.estimator.charts import IS_AMOUNT, LEVEL_0, STEP, Chart, level_of, resources_of
from fogorch.learning.estimator.summaries import DAY
from fogorch.learning.profiles import Measured, Profile
from fogorch.learning.reports import Advice, AdviceReport
from fogorch.rpc.messages import Query
from fogorch.spec.resources import AXES
from fogorch.spec.stack import MAX_LEVEL, Service
from fogorch.spec.usage import Usage, to_usage
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.profiles import about, merged, stats_of
from node_agent.estimate.recent_usage import ROWS_PER_SAMPLE
from node_agent.store.instances import Instances
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.transport.peers import Peers

_FLOOR_NOTES = {"memory": "it ran out of memory", "cpu": "it was throttled"}


@dataclass(eq=False, repr=False)
class Adviser:
    _instances: Instances
    _zone_tasks: ZoneTasks
    _peers: Peers
    _estimator: Estimator
    _step_s: float

    def __post_init__(self) -> None:
        self._sample_s = ROWS_PER_SAMPLE * self._step_s

    async def on_advise(self, caller: str, query: Query) -> AdviceReport:
        advice = []
        stack = self._instances.find(query.stack).request.stack
        replies, silent = await self._peers.ask_each(
            self._zone_tasks.of(stack.name), calls.READ_PROFILES, query
        )
        pairs = [
            pair for reply in replies.values() for pair in zip(reply.profiles, reply.reserved, strict=False)
        ]
        for service in (service for group in stack.groups for service in group.services):
            known = self._estimator.profiles.of(about(stack.name, service))
            live = [
                (profile, to_usage(reserved)) for profile, reserved in pairs if profile.about == known.about
            ]
            profile = merged([profile for profile, _ in live]) if live else known
            reserved = [each for _, each in live] or [
                to_usage(resources_of(self._estimator.forecast(stack.name, service).reserved))
            ]
            advice.append(advise(service, profile, known.floor, reserved, self._sample_s))
        return AdviceReport(tuple(advice), silent)

    async def on_read_profiles(self, caller: str, query: Query) -> Measured:
        profiles = tuple(profile for profile in self._estimator.measured() if profile.stack == query.stack)
        return Measured(
            profiles, tuple(resources_of(self._estimator.reserved_for(p.about)) for p in profiles)
        )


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
            notes.append(
                _FLOOR_NOTES.get(axis, axis) + f", so raise its {axis} limit" * bool(np.isfinite(limit))
            )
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
