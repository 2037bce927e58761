"""Where to try a connection, best first.

Gossip may be out of date, so this only orders the copies. Each host then decides by what its engine says.
"""

import math

from fogorch.core.members import Liveness
from fogorch.core.pipes import Dial
from fogorch.core.tasks import State
from node_agent.cluster.knowledge import Knowledge
from node_agent.fleet.distances import Distances
from node_agent.plan.territory import Territory

_ALIKE_MS = 2
"""Round trips count by doublings of this. Nodes that are alike share the connections."""
_MEASURED = 32
_SHUN_S = 3.0


class Routes:
    def __init__(self, knowledge: Knowledge, distances: Distances) -> None:
        self._k = knowledge
        self._distances = distances
        self._failed_at: dict[str, float] = {}
        self._measuring = False

    def note_failure(self, place: str) -> None:
        now = self._k.clock.now()
        self._failed_at = {p: at for p, at in self._failed_at.items() if now - at < _SHUN_S} | {place: now}

    def nodes(self, dial: Dial) -> tuple[list[str], list[str]]:
        """Those of this zone that are said to have a healthy copy, and those that have any other."""
        k = self._k
        states: dict[str, bool] = {}
        for node, tasks in k.ledger.tasks_of(dial.stack).items():
            for status in (s for task in tasks if not task.stopping for s in task.services):
                if status.service == dial.service and node in k.membership.present:
                    is_alive = k.membership.state_of(node) is Liveness.ALIVE
                    states[node] = states.get(node, False) or (is_alive and status.state is State.RUNNING)
        ranked = sorted(
            states, key=lambda node: (self._is_shunned(node), self._distance(node), k.rng.random())
        )
        if len(ranked) > 1 and ranked[0] != k.me and not self._measuring:
            self._measuring = True
            k.routines.spawn(self._measure(ranked[:_MEASURED]))
        return [node for node in ranked if states[node]], [node for node in ranked if not states[node]]

    def zones(self, dial: Dial) -> list[str]:
        """The others that are to run it."""
        k, request = self._k, self._k.ledger.requests[dial.stack].record
        territory, group = Territory(k.ledger, request), request.stack.group_of(dial.service)
        if not group or not k.ledger.other_zones:
            return []
        zones = {request.home, *territory.allotment.followers}
        if not group.everywhere:
            zones = {territory.zone_of(group, replica) for replica in range(group.replicas)}
            zones |= {territory.posting(group, replica).former for replica in range(group.replicas)}
            zones |= {territory.allotment.standby} if group.outlives_zone else set()
        return sorted(
            zones - {"", k.zone}, key=lambda zone: (self._is_shunned(f"zone {zone}"), self._reach(zone), zone)
        )

    def _is_shunned(self, place: str) -> bool:
        return self._k.clock.now() - self._failed_at.get(place, -math.inf) < _SHUN_S

    def _distance(self, node: str) -> float:
        if node == self._k.me:
            return -1
        trip_ms = self._distances.round_trip_ms([self._k.peer(node).address])
        return math.inf if trip_ms is None else math.floor(math.log2(1 + trip_ms / _ALIKE_MS))

    def _reach(self, zone: str) -> float:
        card = self._k.ledger.other_zones.get(zone)
        trip_ms = (
            self._distances.round_trip_ms(contact.address for contact in card.contacts) if card else None
        )
        return math.inf if trip_ms is None else trip_ms

    async def _measure(self, nodes: list[str]) -> None:
        try:
            await self._distances.learn(self._k.peer(node).address for node in nodes)
        finally:
            self._measuring = False
