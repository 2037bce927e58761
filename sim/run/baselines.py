"""Schedulers to compare with. Unlike fogorch's side of a run, they are models.

All but one share a control plane with Kubernetes' default timers, at the centre, and admit by requests.
The all-knowing one needs no messages, sees each crash at once, and knows all that each service will use.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import Chart
from fogorch.learning.estimator.summaries import SAMPLE_S
from fogorch.records.members import NodeRecord
from fogorch.records.node_view import facts_of
from fogorch.security.identity import Identity, Role
from fogorch.spec.stack import Constraint, Group, OnLoss, Service
from node_agent.runtime.interface import ContainerKey
from node_agent.scheduler.exclusions import check_constraints
from sim.engine import SimEngine
from sim.hardware import SimMeter
from sim.run.metrics import MetricsCollector, target_of
from sim.run.outcome import Outcome
from sim.scenario.layout import PORT, Box
from sim.scenario.model import FaultKind, Scheduler
from sim.scenario.plan import Deployment, Incident, Plan

HEARTBEAT_S = 10
EVICTION_S = 50 + 300
"""A node's grace period, and then a pod's toleration."""
_CALLS_PER_DEPLOYMENT, _CALLS_PER_SLOT = 1, 2
_CENTRE = " centre"
_ROUNDING = 1e-9
"""Of a capacity. Without it, twenty tenths of a core are more than two cores."""

Mask = NDArray[np.bool_]


@dataclass(slots=True, eq=False)
class ModelSlot:
    """`copies` are where it has been given room, and whether it runs there. Only `node`'s is wanted.

    For the all-knowing, `future` is its use in each sample of the run, and 0 outside its life.
    It `is_new` until the scheduler has heard of it.
    """

    deployment: Deployment
    group: Group
    replica: int
    need: Floats
    future: Floats | None
    only: int | None = None
    node: int | None = None
    is_new: bool = True
    copies: dict[int, bool] = field(default_factory=dict)


class Baseline:
    def __init__(self, plan: Plan, scheduler: Scheduler) -> None:
        self._plan, self._scheduler, self._boxes = plan, scheduler, plan.layout.boxes
        self._knows_all = scheduler is Scheduler.ALL_KNOWING
        self._site_graph = plan.layout.site_graph(plan.scenario)
        self._site_graph.site_of[_CENTRE] = plan.layout.centre
        self._metrics, self._rng = MetricsCollector(plan, self._site_graph), Random(plan.scenario.seed)
        self._numbers = {box.name: node for node, box in enumerate(self._boxes)}
        self._capacity = np.ascontiguousarray(self._metrics.capacity.T)
        self._free, self._slack = self._capacity.copy(), _ROUNDING * self._capacity
        self._crashes, self._isolations = np.zeros(len(self._boxes), int), np.zeros(len(self._boxes), int)
        self._is_linked, self._is_ready = np.ones(len(self._boxes), bool), np.ones(len(self._boxes), bool)
        self._lost_at: dict[int, float] = {}
        self._futures: dict[int, Floats] = {}
        self._hosted: dict[int, dict[ModelSlot, None]] = {}
        self._slots: dict[Deployment, list[ModelSlot]] = {}
        self._pending: dict[ModelSlot, None] = {}
        self._images: set[tuple[int, str]] = set()
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._turns, self._now, self._last = count(), 0.0, -1
        self._calls = self._scored = 0
        self._eligible = cache(self._find_eligible)
        self._trips_ms = cache(self._find_trips_ms)

    def run(self) -> Outcome:
        duration_s = self._plan.scenario.duration_s
        self._survey()
        for deployment in self._plan.deployments:
            self._at(deployment.start_s, self._arrive, deployment)
            self._at(deployment.end_s, self._leave, deployment)
        for incident in self._plan.incidents:
            self._at(incident.start_s, self._inject, incident, 1)
            self._at(incident.end_s, self._inject, incident, -1)
        for time_s in self._metrics.times_s:
            self._at(time_s, self._sample)
        while self._events and self._events[0][0] <= duration_s:
            self._now, _, action, arguments = heappop(self._events)
            action(*arguments)
        if self._knows_all:
            return self._metrics.outcome(self._scheduler)
        return self._metrics.outcome(
            self._scheduler,
            messages_per_placement=self._metrics.per_placement(2 * self._calls),
            nodes_scored_per_placement=self._metrics.per_placement(self._scored),
            idle_messages_per_node_s=2 / HEARTBEAT_S,
            busiest_calls_per_s=self._calls / duration_s + len(self._boxes) / HEARTBEAT_S,
        )

    def _at(self, time_s: float, action: Callable[..., None], *arguments: object) -> None:
        heappush(self._events, (time_s, next(self._turns), action, arguments))

    def _sample(self) -> None:
        calls = 0 if self._knows_all else self._calls + len(self._boxes) * self._now / HEARTBEAT_S
        self._metrics.sample(self._now, (self._capacity - self._free)[:2].sum(axis=1).tolist(), 2 * calls)

    def _arrive(self, deployment: Deployment) -> None:
        self._metrics.arrive(deployment)
        self._calls += _CALLS_PER_DEPLOYMENT
        slots = self._slots[deployment] = []
        for group in deployment.stack.groups:
            need, future = self._need(deployment, group)
            if group.everywhere:
                nodes = np.flatnonzero(self._eligible(group.constraints)).tolist()
                slots += (ModelSlot(deployment, group, 0, need, future, only=node) for node in nodes)
            else:
                slots += (
                    ModelSlot(deployment, group, replica, need, future) for replica in range(group.replicas)
                )
        self._place(slots)

    def _need(self, deployment: Deployment, group: Group) -> tuple[Floats, Floats | None]:
        if not self._knows_all:
            return np.sum([Chart.of(service).asked for service in group.services], axis=0), None
        uses = [np.maximum(deployment.use[each.name], Chart.of(each).declared) for each in group.services]
        starts_s = SAMPLE_S * np.arange(len(uses[0]))
        is_alive = (starts_s > deployment.start_s - SAMPLE_S) & (starts_s <= deployment.end_s)
        future = np.sum(uses, axis=0) * is_alive[:, None]
        return future[is_alive].min(axis=0), future

    def _leave(self, deployment: Deployment) -> None:
        self._metrics.leave(deployment)
        self._calls += _CALLS_PER_DEPLOYMENT
        for slot in self._slots.pop(deployment):
            self._pending.pop(slot, None)
            slot.node = None
            for node in [node for node in slot.copies if self._is_ready[node]]:
                self._release(slot, node)
        self._place(list(self._pending))

    def _place(self, slots: list[ModelSlot]) -> None:
        unstartable = set()
        for slot in slots:
            group, self._pending[slot] = slot.group, None
            entry = self._numbers[slot.deployment.entry.name]
            if slot.is_new and not self._is_linked[entry]:
                continue  # Its user is cut off from the control plane.
            legs = [entry] if slot.is_new else []
            slot.is_new = False
            shape = (slot.need.tobytes(), group.revision, slot.only, group.max_per_node and slot.deployment)
            if shape in unstartable or not (fits := self._fitting(slot)).any():
                unstartable.add(shape)
                continue
            if (node := self._choose(slot, fits)) is None:
                continue  # Others of its shape may use less later on.
            del self._pending[slot]
            slot.node, slot.copies[node] = node, False
            self._hosted.setdefault(node, {})[slot] = None
            self._book(slot, node, 1)
            self._calls += _CALLS_PER_SLOT
            to_centre_s = 0 if self._knows_all else self._trips_ms(_CENTRE)[[*legs, node]].sum() / 2000
            self._boot(slot, node, float(to_centre_s))

    def _fitting(self, slot: ModelSlot) -> Mask:
        group = slot.group
        has_room = (slot.need[:, None] <= self._free + self._slack).all(axis=0)
        fits = self._eligible(group.constraints) & self._is_ready & has_room
        fits[[node for node, held in self._siblings(slot).items() if held >= group.max_per_node > 0]] = False
        fits[[*slot.copies, *self._clashes(group)]] = False
        if self._knows_all and group.near and group.near.max_latency_ms:
            fits &= self._trips_ms(target_of(group)) <= group.near.max_latency_ms
        if slot.only is not None:
            fits &= np.arange(len(fits)) == slot.only
        elif self._scheduler in (Scheduler.CENTRAL, Scheduler.VPA):
            self._scored += len(fits)
        return fits

    def _siblings(self, slot: ModelSlot) -> Counter[int]:
        """How many of its group each node has."""
        slots = self._slots[slot.deployment]
        return Counter(each.node for each in slots if each.group is slot.group and each.node is not None)

    def _choose(self, slot: ModelSlot, fits: Mask) -> int | None:
        if slot.only is not None:
            return slot.only
        if self._scheduler is Scheduler.RANDOM:
            return int(self._rng.choice(np.flatnonzero(fits)))
        if self._scheduler is Scheduler.ROUND_ROBIN:
            nodes = np.flatnonzero(fits)
            self._last = int(nodes[np.searchsorted(nodes, self._last, side="right") % len(nodes)])
            return self._last
        cpu, memory = (self._free[:2] - slot.need[:2, None]) / self._capacity[:2]
        if slot.future is not None:  # The nearest and then the fullest that will never be overloaded.
            trips_ms = np.fmin(self._trips_ms(target_of(slot.group)), 1e9) if slot.group.near else 0
            costs = np.where(fits, cpu + memory + 1e3 * trips_ms, np.inf)
            while costs[node := int(costs.argmin())] < np.inf:
                if self._will_fit(slot.future, node):
                    return node
                costs[node] = np.inf
            return None
        # Kubernetes' least allocated, balanced allocation and spreading, weighed 1, 1 and 2.
        scores = np.where(fits, (cpu + memory) / 2 + 1 - np.abs(cpu - memory) / 2, -np.inf)
        scores[list(self._siblings(slot))] -= 2
        return int(self._rng.choice(np.flatnonzero(scores == scores.max())))

    def _will_fit(self, future: Floats, node: int) -> bool:
        load = (future + self._futures.get(node, 0))[int(self._now // SAMPLE_S) :]
        return bool((load <= self._capacity[:, node] + self._slack[:, node]).all())

    def _clashes(self, group: Group) -> Iterator[int]:
        for node, slots in self._hosted.items() if group.ports or group.container_names else ():
            for other in (slot.group for slot in slots):
                is_named_alike = not set(group.container_names).isdisjoint(other.container_names)
                if is_named_alike or any(port.clashes_with(p) for port in group.ports for p in other.ports):
                    yield node

    def _boot(self, slot: ModelSlot, node: int, after_s: float) -> None:
        images = {(node, service.image) for service in slot.group.services}
        pull_s = 0 if images <= self._images else self._rng.uniform(*SimEngine.pull_delay_s)
        self._images |= images
        start_s = self._rng.uniform(*SimEngine.start_delay_s)
        self._at(self._now + after_s + pull_s + start_s, self._set_running, slot, node, True)

    def _set_running(self, slot: ModelSlot, node: int, runs: bool) -> None:
        if slot.copies.get(node, runs) != runs and not (runs and self._crashes[node]):
            slot.copies[node] = runs
            for service in slot.group.services:
                key = ContainerKey(slot.deployment.stack.name, service.name, slot.replica)
                (self._metrics.started if runs else self._metrics.stopped)(node, key, self._now)

    def _release(self, slot: ModelSlot, node: int) -> None:
        self._set_running(slot, node, False)
        del slot.copies[node], self._hosted[node][slot]
        self._book(slot, node, -1)

    def _book(self, slot: ModelSlot, node: int, copies: int) -> None:
        self._free[:, node] -= copies * slot.need
        if slot.future is not None:
            self._futures[node] = self._futures.get(node, 0) + copies * slot.future

    def _inject(self, incident: Incident, step: int) -> None:
        """Lost messages are sent again, so loss changes nothing here."""
        nodes = [self._numbers[name] for name in incident.nodes if name in self._numbers]
        (self._crashes if incident.kind is FaultKind.CRASH else self._isolations)[nodes] += step
        for link in incident.links:
            self._site_graph.set_link(*link, is_up=step < 0)
            self._trips_ms.cache_clear()
        self._survey()
        for node in nodes if incident.kind is FaultKind.CRASH else ():
            for slot in self._hosted.get(node, ()):
                if step > 0:
                    self._set_running(slot, node, False)
                else:
                    self._boot(slot, node, 0)
        self._place(list(self._pending))

    def _survey(self) -> None:
        if not self._knows_all:
            self._is_linked = (self._isolations == 0) & np.isfinite(self._trips_ms(_CENTRE))
        was_ready, self._is_ready = self._is_ready, self._is_linked & (self._crashes == 0)
        for node in np.flatnonzero(self._is_ready & ~was_ready).tolist():
            del self._lost_at[node]
            for slot in [slot for slot in self._hosted.get(node, ()) if slot.node != node]:
                self._release(slot, node)
        lost = np.flatnonzero(was_ready & ~self._is_ready).tolist()
        self._lost_at |= dict.fromkeys(lost, self._now)
        self._at(self._now + (0 if self._knows_all else EVICTION_S), self._evict, lost, self._now)

    def _evict(self, nodes: list[int], lost_at: float) -> None:
        slots = [
            slot
            for node in nodes
            if self._lost_at.get(node) == lost_at
            for slot in self._hosted.get(node, ())
            if slot.node == node and slot.only is None and slot.group.on_loss is not OnLoss.WAIT
        ]
        for slot in slots:
            slot.node = None
        self._place(slots)

    def _find_eligible(self, constraints: tuple[Constraint, ...]) -> Mask:
        def facts(box: Box) -> dict[str, str]:
            address = f"{box.host}:{PORT}"
            node_record = NodeRecord(
                box.name, address, box.kind.capacity, SimMeter.arch, SimMeter.os, SimEngine.kind
            )
            return facts_of(node_record, Identity(Role.NODE, box.name, box.zone, box.kind.labels))

        group = Group("any", (Service("any"),), constraints=constraints)
        return np.array([not constraints or not check_constraints(facts(box), group) for box in self._boxes])

    def _find_trips_ms(self, target: str) -> Floats:
        routes = {box.site: box.name for box in self._boxes}
        trips = {site: self._site_graph.route(name, target) for site, name in routes.items()}
        by_site = {site: 2000 * route.delay_s if route else math.inf for site, route in trips.items()}
        return np.array([by_site[box.site] for box in self._boxes])
