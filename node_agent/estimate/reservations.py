"""What this node sets aside for its tasks together, and what one more would add to that.

Programs outside fogorch count too, with the memory that they use.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from fogorch.learning.arrays import Floats, Mask
from fogorch.learning.estimator.calibration import FIRST_SCALE
from fogorch.learning.estimator.charts import MEMORY, amounts_of, resources_of
from fogorch.learning.estimator.evidence import Samples
from fogorch.learning.estimator.forecasts import Forecast, as_seen
from fogorch.learning.estimator.pooling import Pool, by_kind, together
from fogorch.learning.estimator.summaries import DAY, HOUR
from fogorch.records.tasks import Slot
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.stack import Group
from node_agent.blobs.key_store import KeyStore
from node_agent.estimate.calibrator import Calibrator
from node_agent.estimate.estimator import Estimator
from node_agent.estimate.specs import ServiceSpec, Specs
from node_agent.monitor.samples import OUTSIDE, Sample, Subject
from node_agent.runtime.launches import launches_of
from node_agent.signals import Signal
from node_agent.task_table.table import LocalTask, TaskTable

_ALL_AXES = np.ones(len(AXES), bool)
_NEWS = 0.1
_ROUNDING = 1e-6
_NEGLIGIBLE = 0.02
"""A share of the node's memory."""


@dataclass(eq=False, repr=False)
class Reservations:
    """The zone hears of a change by a tenth: soon after tasks have come or gone, and otherwise hourly."""

    _me: str
    _table: TaskTable
    _keys: KeyStore
    _specs: Specs
    _estimator: Estimator
    _calibrator: Calibrator

    def __post_init__(self) -> None:
        self.changed: Signal[[]] = Signal()
        """By so much that the zone should hear of it."""
        self.on_trial: Slot | None = None
        """The last that was admitted against its peers' word."""
        self._members: dict[tuple[Slot, str], dict[Subject, ServiceSpec]] = {}
        self._outside_bytes = self._last_outside_bytes = 0.0
        self._outside: dict[object, Forecast] = {}
        self._cached: Pool | None = None
        self._told: Resources | None = None
        self._told_at = self._shaped_at = 0
        self.on_tasks()

    @property
    def total(self) -> Resources:
        return resources_of(self._pool.reserved)

    @property
    def declared(self) -> Resources:
        return resources_of(_declared(self._table))

    def too_large(self, stack: str, group: Group) -> tuple[Floats, Mask]:
        """What the group needs by its chart, and the axes on which limits alone overfill the empty node."""
        specs = self._specs.of(stack, group)
        if not any(spec.is_charted_by_limits for spec in specs):
            return 0 * self._estimator.capacity, ~_ALL_AXES
        need = self._alone(specs, {})
        is_over = self._alone(specs, self._outside) > self._estimator.capacity
        return need, is_over & (need > self._alone(_as_written(specs, _ALL_AXES), {}))

    def offer(
        self, stack: str, group: Group, replacing: LocalTask | None, unlimited: Mask
    ) -> tuple[Resources, Iterator[Resources]]:
        """What is reserved without `replacing`, and what each further copy of the group would add.

        On the axes that are `unlimited`, no limit stands for the chart.
        """
        specs = _as_written(self._specs.of(stack, group), unlimited)
        if not replacing:
            return self.total, self.needs(stack, group, map(self._estimator.forecast, specs))
        pool, reserved = self._without([replacing])
        subjects = self._subjects(replacing.task.slot, group)
        updated = reduce(together, map(self._estimator.forecast, specs, subjects))
        return reserved, map(_rounded_down, pool.margins((stack, group.name), updated))

    def offer_instead(
        self, old: Sequence[LocalTask], new: Mapping[Slot, Group]
    ) -> tuple[Resources, Resources]:
        """A service is counted as in its old slot, so that a change of group alone takes no more room."""
        former = {service.name: local.task.slot for local in old for service in local.group.services}
        added = []
        for slot, group in new.items():
            places = [former.get(service.name, slot) for service in group.services]
            subjects = {place: self._subjects(place, group) for place in dict.fromkeys(places)}
            for index, (place, spec) in enumerate(
                zip(places, self._specs_of(slot.stack, group), strict=True)
            ):
                forecast = self._estimator.forecast(spec, subjects[place][index])
                added.append(((place.stack, place.group), forecast))
        pool, reserved = self._without(old)
        margin = pool.margin_of_all(added)
        # The old tasks may have outgrown the whole node, so what does not grow needs only what it declares.
        grows = margin > self._pool.reserved - pool.reserved + _ROUNDING
        declared = amounts_of(sum((group.declared for group in new.values()), Resources()))
        return reserved, _rounded_down(np.where(grows, margin, declared))

    def _without(self, old: Sequence[LocalTask]) -> tuple[Pool, Resources]:
        replaced = {local.task.slot for local in old}
        others = [local for local in self._table if local.task.slot not in replaced]
        pool = self._pool_of(others)
        # Estimates can outgrow a node. An update may keep what its task has, unless others have declared it.
        has = np.maximum(0, self._pool.reserved - pool.reserved)
        reserved = np.maximum(np.minimum(pool.reserved, self._estimator.capacity - has), _declared(others))
        return pool, resources_of(reserved)

    def needs(self, stack: str, group: Group, forecasts: Iterable[Forecast]) -> Iterator[Resources]:
        return map(resources_of, self._pool.margins((stack, group.name), reduce(together, forecasts)))

    def foreseen_excess(self) -> tuple[float, dict[Slot, float]]:
        """By how much the memory seen in the week's worst hour overfills the node, and each task's part."""
        capacity = self._estimator.capacity[MEMORY]
        if self._pool.reserved[MEMORY] <= capacity:
            return 0, {}
        seen = {
            slot: np.sum([self._estimator.samples_of(s).seen_week[MEMORY].ravel() for s in subjects], axis=0)
            for (slot, _), subjects in self._members.items()
        }
        total = np.sum(
            [*seen.values(), *(each.hours[MEMORY].ravel() for each in self._outside.values())], axis=0
        )
        worst = int(total.argmax())
        return max(0, total.max() - capacity), {slot: hours[worst] for slot, hours in seen.items()}

    @property
    def _pool(self) -> Pool:
        self._cached = self._cached or self._pool_of(self._table)
        return self._cached

    def _pool_of(self, table: Iterable[LocalTask]) -> Pool:
        forecasts = self._estimator.forecasts()
        work = by_kind(
            ((subject.stack, spec.group), forecasts[subject])
            for local in table
            for subject, spec in self._members[_key(local)].items()
        )
        # Whatever its errors were, an empty node takes what fits by its estimate.
        scale = np.array(self._calibrator.state.scale) if work else FIRST_SCALE
        return Pool(self._estimator.capacity, self._estimator.risk, work | self._outside, scale)

    def _alone(self, specs: Sequence[ServiceSpec], beside: Mapping[object, Forecast]) -> Floats:
        forecast = reduce(together, map(self._estimator.by_chart, specs))
        return Pool(self._estimator.capacity, self._estimator.risk, {None: forecast, **beside}).reserved

    def _subjects(self, slot: Slot, group: Group) -> list[Subject]:
        launches = launches_of(self._me, slot, self._keys.as_run(slot.stack, group))
        return [Subject(*launch.key, launch.revision) for launch in launches]

    def _specs_of(self, stack: str, group: Group) -> tuple[ServiceSpec, ...]:
        return _as_written(self._specs.of(stack, group), self.too_large(stack, group)[1])

    def _members_of(self, slot: Slot, group: Group) -> dict[Subject, ServiceSpec]:
        specs = self._specs_of(slot.stack, group)
        if slot == self.on_trial:
            specs = tuple(replace(spec, is_on_trial=True) for spec in specs)
        return dict(zip(self._subjects(slot, group), specs, strict=True))

    def on_tasks(self) -> None:
        groups = {_key(local): local.group for local in self._table}
        self._members = {
            key: self._members.get(key) or self._members_of(key[0], g) for key, g in groups.items()
        }
        self._estimator.track({s: spec for members in self._members.values() for s, spec in members.items()})
        self._cached, self._shaped_at = None, self._estimator.recent.count
        self.republish()

    def on_key(self, stack: str, name: str) -> None:
        """Only with it is the revision known of a container that `was_plain`."""
        for local in self._table.of(stack):
            if any(service.was_plain for service in local.group.services):
                self._members.pop(_key(local), None)
                self.on_tasks()

    def on_sample(self, sample: Sample) -> None:
        """A rise must show twice, since a container that starts or ends is outside for a moment."""
        last, self._last_outside_bytes = self._last_outside_bytes, sample.outside_bytes
        outside_bytes = min(last, self._last_outside_bytes) if sample.containers else self._last_outside_bytes
        if abs(outside_bytes - self._outside_bytes) > _NEGLIGIBLE * self._estimator.capacity[MEMORY]:
            self._outside_bytes = outside_bytes
            self._forecast_outside()

    def on_usage(self, latest: Mapping[Subject, Floats]) -> None:
        if self._estimator.recent.count % (DAY // 2) == 0:
            self._specs.forget()
        if self._outside and self._estimator.recent.count % HOUR == 0:
            self._forecast_outside()

    def _forecast_outside(self) -> None:
        now = self._outside_bytes * (np.arange(len(AXES)) == MEMORY)
        # Only the last day counts, so that one large job does not close the node for a week.
        day = Samples(self._estimator.recent.series(OUTSIDE)[-DAY:], self._estimator.recent.end)
        self._outside = {OUTSIDE: as_seen(day, least=now)}
        self.on_forecasts()

    def on_forecasts(self) -> None:
        self._cached = None
        pause = min(HOUR, self._told_at - self._shaped_at)
        if self._told and self._members and self._estimator.recent.count - self._told_at >= pause:
            now, told = amounts_of(self.total), amounts_of(self._told)
            if (np.abs(now - told) > _NEWS * np.maximum(told, _NEWS * self._estimator.capacity)).any():
                self.republish()

    def republish(self) -> None:
        self._told, self._told_at = None, self._estimator.recent.count
        self.changed.emit()

    def to_publish(self) -> Resources:
        self._told = self._told or self.total
        return self._told


def _key(local: LocalTask) -> tuple[Slot, str]:
    return local.task.slot, local.group.revision


def _rounded_down(amounts: Floats) -> Resources:
    return resources_of(np.floor(1e3 * amounts) / 1e3)


def _as_written(specs: tuple[ServiceSpec, ...], axes: Mask) -> tuple[ServiceSpec, ...]:
    return tuple(spec.without_limits_as_chart(axes) for spec in specs) if axes.any() else specs


def _declared(table: Iterable[LocalTask]) -> Floats:
    return amounts_of(sum((s.reservations for h in table for s in h.group.services), Resources()))
