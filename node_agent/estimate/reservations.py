"""What this node sets aside for its tasks together, and what one more would add to that."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import amounts_of, resources_of
from fogorch.learning.estimator.forecasts import Forecast
from fogorch.learning.estimator.pooling import Pool, together
from fogorch.learning.estimator.summaries import HOUR
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, Service
from node_agent.estimate.estimator import Estimator
from node_agent.monitor.samples import Subject
from node_agent.runtime.launches import launches_of
from node_agent.signals import Signal
from node_agent.task_table.table import LocalTask, TaskTable

_NEWS = 0.1


@dataclass(eq=False, repr=False)
class Reservations:
    """The zone hears of a change by a tenth: soon after tasks have come or gone, and otherwise hourly."""

    _me: str
    _table: TaskTable
    _estimator: Estimator

    def __post_init__(self) -> None:
        self.changed: Signal[[]] = Signal()
        """By so much that the zone should hear of it."""
        self._members: dict[tuple[Slot, str], dict[Subject, Service]] = {}
        self._forecasts: dict[tuple[Slot, str], Forecast] = {}
        self._cached: Pool | None = None
        self._told: Resources | None = None
        self._told_at = self._shaped_at = 0
        self.on_tasks()

    @property
    def total(self) -> Resources:
        return resources_of(self._pool.reserved)

    def offer(
        self, stack: str, group: Group, replacing: LocalTask | None
    ) -> tuple[Resources, Iterator[Resources]]:
        """What is reserved without `replacing`, and what each further copy of the group would add."""
        kind = (stack, group.name)
        if not replacing:
            newcomer = reduce(
                together, (self._estimator.forecast(stack, service) for service in group.services)
            )
            return self.total, map(resources_of, self._pool.margins(kind, newcomer))
        others = [local for local in self._table if local is not replacing]
        pool = self._pool_of(others)
        # Estimates can outgrow a node. An update may keep what its task has, unless others have declared it.
        has = np.maximum(0, self._pool.reserved - pool.reserved)
        reserved = np.maximum(np.minimum(pool.reserved, self._estimator.capacity - has), _declared(others))
        updated = self._forecast(self._subjects(replacing.task.slot, group))
        return resources_of(reserved), (
            resources_of(np.floor(1e3 * m) / 1e3) for m in pool.margins(kind, updated)
        )

    @property
    def _pool(self) -> Pool:
        self._cached = self._cached or self._pool_of(self._table)
        return self._cached

    def _pool_of(self, table: Iterable[LocalTask]) -> Pool:
        work: dict[object, Forecast] = {}
        for local in table:
            key, kind = _key(local), (local.task.stack, local.task.group)
            if key not in self._forecasts:
                self._forecasts[key] = self._forecast(self._members[key])
            work[kind] = together(work[kind], self._forecasts[key]) if kind in work else self._forecasts[key]
        return Pool(self._estimator.capacity, self._estimator.risk, work)

    def _forecast(self, members: dict[Subject, Service]) -> Forecast:
        return reduce(
            together, (self._estimator.forecast(s.stack, service, s) for s, service in members.items())
        )

    def _subjects(self, slot: Slot, group: Group) -> dict[Subject, Service]:
        return {
            Subject(*each.key, each.revision): each.service for each in launches_of(self._me, slot, group)
        }

    def on_tasks(self) -> None:
        groups = {_key(local): local.group for local in self._table}
        self._members = {
            key: self._members.get(key) or self._subjects(key[0], g) for key, g in groups.items()
        }
        self._forecasts = {key: known for key, known in self._forecasts.items() if key in self._members}
        self._estimator.track(
            {s: service for members in self._members.values() for s, service in members.items()}
        )
        self._cached, self._shaped_at = None, self._estimator.recent.count
        self.republish()

    def on_forecasts(self) -> None:
        self._cached, self._forecasts = None, {}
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


def _declared(table: Iterable[LocalTask]) -> Floats:
    return amounts_of(sum((s.reservations for h in table for s in h.group.services), Resources()))
