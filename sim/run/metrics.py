"""Measures a run from the outside: by which containers run where, and by what they really use."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fogorch.learning.arrays import Floats
from fogorch.learning.estimator.charts import Chart, amounts_of
from fogorch.spec.addresses import Address
from fogorch.spec.stack import Group
from node_agent.runtime.interface import ContainerKey
from sim.run.node_loads import NodeLoads
from sim.run.outcome import DeploymentResult, Figures, Outcome, SiteFigures, TimelinePoint
from sim.scenario.plan import Deployment, Plan
from sim.site_graph import SiteGraph

TIMELINE_POINTS = 120


class MetricsCollector:
    """A node is its number in the layout. Times are from the end of the warm-up."""

    def __init__(self, plan: Plan, site_graph: SiteGraph) -> None:
        boxes = self._boxes = plan.layout.boxes
        capacities = {kind.name: amounts_of(kind.capacity) for kind in plan.scenario.classes}
        self.capacity = np.array([capacities[box.kind.name] for box in boxes])
        self.deployments = {deployment.stack.name: deployment for deployment in plan.deployments}
        self.times_s = np.linspace(0, plan.scenario.duration_s, TIMELINE_POINTS + 1)[1:].tolist()
        self._site_graph = site_graph
        self._whole = self.capacity[:, :2].sum(axis=0)
        self._window = window = plan.scenario.window
        self._is_measured = np.array([box.site in window.sites or not window.sites for box in boxes])
        self._load = NodeLoads(self.capacity[:, :2], window)
        self._running: dict[tuple[int, ContainerKey], float] = {}
        """Since when."""
        self._killed: dict[ContainerKey, tuple[int, float]] = {}
        """Where and when, for each container that has not run since."""
        self._kills = self._moves = 0
        self._last_hosts: dict[ContainerKey, int] = {}
        self._copies: Counter[ContainerKey] = Counter()
        self._wanted: dict[ContainerKey, float] = {}
        """The size of each wanted container: the mean of its shares of the fleet's CPU and memory."""
        self._missing: dict[ContainerKey, float] = {}
        """The time since which each wanted container has not been running."""
        self._hosts: dict[ContainerKey, str] = {}
        self._results: dict[str, DeploymentResult] = {}
        self._recoveries_s: list[float] = []
        self._outages = 0
        self._asked = self._missed = 0.0
        self._timeline: list[TimelinePoint] = []
        self._messages = 0.0
        self._sums = np.zeros((len(boxes), 3))

    def arrive(self, deployment: Deployment) -> None:
        name, now = deployment.stack.name, deployment.start_s
        self._results[name] = DeploymentResult(
            name, deployment.workload, deployment.entry.name, now, None, None, ()
        )
        is_measured = not self._window.sites or deployment.entry.site in self._window.sites
        for key, asked in _containers(deployment):
            self._wanted[key], self._missing[key] = is_measured * float((asked[:2] / self._whole).mean()), now
            self._asked += self._wanted[key] * self._window.overlap_s(now, deployment.end_s)

    def leave(self, deployment: Deployment) -> None:
        for key, _ in _containers(deployment):
            self._stop_missing(key, deployment.end_s)
            self._stop_suffering(key, deployment.end_s)
            del self._wanted[key]

    def started(self, node: int, key: ContainerKey, now: float) -> None:
        self._running[node, key] = now
        self._copies[key] += 1
        self._stop_suffering(key, now)
        group = self.deployments[key.stack].stack.group_of(key.service)
        self._moves += self._last_hosts.get(key, node) != node and not (group and group.everywhere)
        self._last_hosts[key] = node
        if key not in self._missing:
            return
        missed_s = self._stop_missing(key, now)
        if key in self._hosts:
            self._recoveries_s.append(missed_s)
            return
        self._hosts[key], deployment = self._boxes[node].name, self.deployments[key.stack]
        keys = [key for key, _ in _containers(deployment)]
        if all(key in self._hosts for key in keys):
            self._results[key.stack] = replace(
                self._results[key.stack],
                delay_s=now - deployment.start_s,
                round_trip_ms=_mean(list(self._round_trips_ms(deployment, keys))),
                nodes=tuple(self._hosts[key] for key in keys),
            )

    def stopped(self, node: int, key: ContainerKey, now: float) -> None:
        self._load.add(node, self._use_of(key), self._running.pop((node, key)), now)
        self._copies[key] -= 1
        if not self._copies[key] and key in self._wanted:
            self._missing[key] = now
            self._outages += 1

    def killed(self, node: int, key: ContainerKey, now: float) -> None:
        """For want of memory. Until the container runs again, its node counts as overloaded."""
        self._kills += bool(self._is_measured[node] and self._window.start_s <= now <= self._window.end_s)
        if key in self._wanted and self._copies[key] == 1:
            self._killed[key] = (node, now)

    def sample(self, now: float, reserved: Sequence[float], messages: float, **losses: float) -> None:
        """`reserved` is the fleet's cores and bytes of memory, and `messages` are all so far."""
        nodes = np.array([node for node, _ in self._running], int)
        rows = [self.deployments[key.stack].use_at(key.service, now) for _, key in self._running]
        used = np.zeros_like(self.capacity)
        np.add.at(used, nodes, np.reshape(rows, (-1, used.shape[1])))
        containers, served = np.bincount(nodes, minlength=len(used)), np.minimum(used, self.capacity)[:, :2]
        self._sums += np.column_stack([containers, served])
        is_over = np.asarray((used > self.capacity)[:, :2].any(axis=1))
        is_over[[node for node, _ in self._killed.values()]] = True
        overloaded = is_over.sum() / max(1, np.count_nonzero(containers + is_over))
        shares = ([served.sum(axis=0), reserved] / self._whole).tolist()
        (cpu, memory), (cpu_reserved, memory_reserved) = shares
        point = TimelinePoint(
            time_s=now,
            running=len(self._wanted) - len(self._missing),
            waiting=len(self._missing),
            cpu_used=cpu,
            memory_used=memory,
            cpu_reserved=cpu_reserved,
            memory_reserved=memory_reserved,
            overload=float(overloaded),
            messages_per_node_s=(messages - self._messages) / len(used) / self.times_s[0],
            **losses,
        )
        self._timeline.append(point)
        self._messages = messages

    def per_placement(self, total: int) -> float | None:
        placed = sum(result.delay_s is not None for result in self._results.values())
        return total / placed if placed else None

    def outcome(self, scheduler: str, *, has_kernels: bool = False, **traffic: float | None) -> Outcome:
        """Call it once, at the end. `traffic` has the figures about messages, which only the caller knows."""
        for key in list(self._missing):
            self._stop_missing(key, self.times_s[-1])
        for key in list(self._killed):
            self._stop_suffering(key, self.times_s[-1])
        for (node, key), since in self._running.items():
            self._load.add(node, self._use_of(key), since, math.inf)
        cpu_used, memory_used, overload = self._load.means(self._is_measured)
        results, timeline = tuple(self._results.values()), self._timeline
        delays_s = [result.delay_s for result in results if result.delay_s is not None]
        trips_ms = [result.round_trip_ms for result in results if result.round_trip_ms is not None]
        figures = Figures(
            scheduler,
            placed=len(delays_s),
            placed_work=1 - self._missed / self._asked if self._asked else None,
            delay_median_s=_quantile(delays_s, 0.5),
            delay_p99_s=_quantile(delays_s, 0.99),
            round_trip_ms=_mean(trips_ms),
            cpu_used=cpu_used,
            memory_used=memory_used,
            overload=overload,
            oom_kills=self._kills if has_kernels else None,
            moves=self._moves,
            outages=self._outages,
            unrecovered=self._outages - len(self._recoveries_s),
            recovery_median_s=_quantile(self._recoveries_s, 0.5),
            recovery_longest_s=_quantile(self._recoveries_s, 1),
            **traffic,
        )
        return Outcome(figures, tuple(timeline), results, tuple(self._recoveries_s), self._sites())

    def _sites(self) -> dict[str, SiteFigures]:
        members: dict[str, list[int]] = {}
        for node, box in enumerate(self._boxes):
            members.setdefault(box.site, []).append(node)
        found = {}
        for site, nodes in members.items():
            means = (
                self._sums[nodes].sum(axis=0) / TIMELINE_POINTS / [1, *self.capacity[nodes, :2].sum(axis=0)]
            )
            found[site] = SiteFigures(len(nodes), *means.tolist())
        return found

    def _stop_missing(self, key: ContainerKey, now: float) -> float:
        since = self._missing.pop(key, now)
        self._missed += self._wanted[key] * self._window.overlap_s(since, now)
        return now - since

    def _stop_suffering(self, key: ContainerKey, now: float) -> None:
        if key in self._killed:
            node, since = self._killed.pop(key)
            self._load.add(node, self._use_of(key), since, now)
            self._load.add_outage(node, since, now)

    def _use_of(self, key: ContainerKey) -> Floats:
        return self.deployments[key.stack].use[key.service]

    def _round_trips_ms(self, deployment: Deployment, keys: list[ContainerKey]) -> Iterator[float]:
        for key in keys:
            group = deployment.stack.group_of(key.service)
            target = target_of(group) if group else ""
            if target in self._site_graph.site_of and (
                route := self._site_graph.route(self._hosts[key], target)
            ):
                yield 2000 * route.delay_s


def target_of(group: Group) -> str:
    """The host or the node that it wants to be near, if any."""
    near = group.near
    return "" if not near else Address.parse(near.address).host if near.address else near.node


def _containers(deployment: Deployment) -> Iterator[tuple[ContainerKey, Floats]]:
    """Yields each container with what it asks for. A global service is one, which runs if any copy does."""
    for group in deployment.stack.groups:
        for service in group.services:
            asked = Chart.of(service).asked
            for replica in range(1 if group.everywhere else group.replicas):
                yield ContainerKey(deployment.stack.name, service.name, replica), asked


def _mean(figures: Sequence[float]) -> float | None:
    return sum(figures) / len(figures) if figures else None


def _quantile(figures: Sequence[float], share: float) -> float | None:
    return float(np.quantile(figures, share)) if figures else None
