"""Keeps measuring how far this node's tasks are from what they want to be near, and tells the zone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fogorch.records.tasks import OUT_OF_REACH_MS, Slot
from node_agent.clock import Wakeup
from node_agent.routines import Routines
from node_agent.scheduler.planners import Planners
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.zones.distances import Distances

BOUNDED_EVERY, _UNBOUNDED_EVERY = 60, 600
"""In multiples of `Timing.retry_s`."""
_NEWS = 0.25


@dataclass(eq=False, repr=False)
class RoundTrips:
    """It runs only while a task here has `near`."""

    _retry_s: float
    _now: Callable[[], float]
    _routines: Routines
    _instances: Instances
    _table: TaskTable
    _planners: Planners
    _distances: Distances

    def __post_init__(self) -> None:
        self._changed: Wakeup | None = None

    def on_tasks(self) -> None:
        if self._changed:
            self._changed.set()
        elif any(local.group.near for local in self._table):
            changed = self._changed = Wakeup()
            self._routines.keep(lambda: self._run(changed))

    async def _run(self, changed: Wakeup) -> None:
        due: dict[tuple[Slot, int, str], float] = {}
        while tasks := {_key(t): t for t in self._table if t.group.near and not t.task.stopping}:
            due = {key: due.get(key, -math.inf) for key in tasks}
            for key in [key for key, at in due.items() if at <= self._now()]:
                await self._measure(tasks[key])
                is_bounded = (near := tasks[key].group.near) and near.max_latency_ms
                due[key] = self._now() + (BOUNDED_EVERY if is_bounded else _UNBOUNDED_EVERY) * self._retry_s
            await changed.wait(until=min(due.values()))
        self._changed = None

    async def _measure(self, local: LocalTask) -> None:
        instance, near = self._instances.get(local.task.stack), local.group.near
        anchors = self._planners.of(instance, local.group).anchors() if instance else ()
        await self._distances.learn(anchors)
        held = self._table.get(local.task.slot)
        if not (near and held and _key(held) == _key(local)):
            return
        found = self._distances.round_trip_ms(anchors) if anchors else 0
        trip_ms, told_ms = (
            OUT_OF_REACH_MS if found is None else min(found, OUT_OF_REACH_MS),
            held.task.round_trip_ms,
        )
        has_crossed = near.max_latency_ms and (trip_ms > near.max_latency_ms) != (
            told_ms > near.max_latency_ms
        )
        if has_crossed or abs(trip_ms - told_ms) > 1 + _NEWS * told_ms:
            self._table.annotate(held.task.slot, round_trip_ms=trip_ms)


def _key(local: LocalTask) -> tuple[Slot, int, str]:
    return local.task.slot, local.task.attempt, local.task.revision
