"""Decides where to try a connection, and in what order.

Gossip may be out of date, so this only orders the copies. Each host then decides by what its engine says.

Copies of a service with data are not alike. A caller whose node or zone has its own, or should have, gets
that one or none. Any other caller keeps to the copy that it first reached, for as long as that is wanted.
"""

import math
from dataclasses import dataclass
from random import Random

from fogorch.records.requests import Origin
from fogorch.records.tasks import State
from fogorch.rpc.pipes import Dial
from fogorch.spec.ranking import rank
from fogorch.spec.stack import Group, OnLoss
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.global_service import GlobalPlanner
from node_agent.store.instances import Instances
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.task_table.removed_services import RemovedServices
from node_agent.zones.distances import Distances

CALLEES = Table("callees", Origin)

_ALIKE_MS = 2
"""Round trips count by doublings of this. Nodes that are alike share the connections."""
_MEASURED = 32
_AVOID_S = 3.0


@dataclass(eq=False, repr=False)
class Routes:
    _me: str
    _zone: str
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _instances: Instances
    _membership: Membership
    _distances: Distances
    _removed: RemovedServices
    _planners: Planners

    def __post_init__(self) -> None:
        self._failed_at: dict[tuple[str, str], float] = {}
        """By zone and node. The node is empty for another zone."""
        self._measuring = False
        self._chosen = StoredDict(self._buffer, CALLEES)

    def note_failure(self, zone: str, node: str) -> None:
        now, place = self._clock.now(), (zone, node)
        self._failed_at = {p: at for p, at in self._failed_at.items() if now - at < _AVOID_S} | {place: now}

    def note_success(self, dial: Dial, zone: str, node: str) -> None:
        group, key = self._group(dial), _key(dial)
        if node != self._me and group and group.everywhere and self._has_data(dial.stack, group):
            choice = Origin(group.name, 0, node, zone)
            if self._chosen.get(key) != choice:
                self._chosen[key] = choice

    def nodes(self, dial: Dial) -> tuple[list[str], list[str]]:
        """Returns this zone's nodes that have a copy: those where it is said to be healthy, and the rest."""
        states: dict[str, bool] = {}
        is_retired, only = self._removed.is_retired(dial.stack, dial.service), self._own_node(dial)
        for node, tasks in self._instances.zone_tasks.of(dial.stack).items():
            for status in (s for task in tasks if is_retired or not task.stopping for s in task.services):
                if status.service == dial.service and node in self._membership.present and only in ("", node):
                    is_alive = self._membership.is_alive(node)
                    states[node] = states.get(node, False) or (is_alive and status.state is State.RUNNING)
        ranked = sorted(states, key=self._node_order)
        if len(ranked) > 1 and ranked[0] != self._me and not self._measuring:
            self._measuring = True
            self._routines.spawn(self._measure(ranked[:_MEASURED]))
        return [node for node in ranked if states[node]], [node for node in ranked if not states[node]]

    def zones(self, dial: Dial) -> list[str]:
        """Returns the other zones that are to run the service."""
        instance, group = self._instances[dial.stack], self._group(dial)
        if not group or not self._instances.other_zones or self._own_node(dial):
            return []
        zones = {instance.home, *instance.assignment.followers}
        chosen, has_data = self._chosen.get(_key(dial)), self._has_data(dial.stack, group)
        if chosen and group.everywhere and has_data and chosen.zone in zones - {self._zone}:
            return [chosen.zone]
        if not group.everywhere and (group.claims or not self._removed.is_retired(dial.stack, dial.service)):
            zones = {*map(self._planners.of(instance, group).zone_of, range(group.replicas or 1))}
            if self._zone in zones and has_data:
                return []
            zones |= {instance.slot_assignment(group, replica).former for replica in range(group.replicas)}
            zones |= {instance.assignment.standby} if group.outlives_zone else set()
        return sorted(zones - {"", self._zone}, key=self._zone_order)

    def _group(self, dial: Dial) -> Group | None:
        return self._removed.stack_with(dial.stack, dial.service).group_of(dial.service)

    def _has_data(self, stack: str, group: Group) -> bool:
        tasks = (task for tasks in self._instances.zone_tasks.of(stack).values() for task in tasks)
        return group.on_loss is OnLoss.WAIT or any(t.keeps_data and t.group == group.name for t in tasks)

    def _own_node(self, dial: Dial) -> str:
        """Returns the only node that a call to a global service with data may go to, if this zone has one."""
        group = self._group(dial)
        if not group or not group.everywhere or not self._has_data(dial.stack, group):
            return ""
        planner = GlobalPlanner(self._instances[dial.stack], group, self._membership)
        published = self._instances.zone_tasks.of(dial.stack).items()
        hosts = [node for node, tasks in published if any(task.group == group.name for task in tasks)]
        if self._me in hosts or planner.suits(self._me):
            return self._me
        chosen = self._chosen.get(_key(dial))
        if chosen and chosen.node in hosts:
            return chosen.node
        return next(iter(rank(dial.stack, hosts or filter(planner.suits, self._membership.members))), "")

    def _has_just_failed(self, zone: str, node: str = "") -> bool:
        return self._clock.now() - self._failed_at.get((zone, node), -math.inf) < _AVOID_S

    def _node_order(self, node: str) -> tuple[bool, float, float]:
        return self._has_just_failed(self._zone, node), self._distance(node), self._rng.random()

    def _zone_order(self, zone: str) -> tuple[bool, float, str]:
        record = self._instances.other_zones.get(zone)
        trip_ms = self._distances.round_trip_ms(c.address for c in record.contacts) if record else None
        return self._has_just_failed(zone), math.inf if trip_ms is None else trip_ms, zone

    def _distance(self, node: str) -> float:
        if node == self._me:
            return -1
        trip_ms = self._distances.round_trip_ms([self._membership.address_of(node)])
        return math.inf if trip_ms is None else math.floor(math.log2(1 + trip_ms / _ALIKE_MS))

    async def _measure(self, nodes: list[str]) -> None:
        try:
            await self._distances.learn(map(self._membership.address_of, nodes))
        finally:
            self._measuring = False


def _key(dial: Dial) -> str:
    return f"{dial.stack}/{dial.service}"
