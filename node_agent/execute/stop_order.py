"""A container that is no longer wanted runs on until those that depend on it have stopped."""

from collections.abc import Collection, Iterator

from fogorch.core.members import Liveness
from node_agent.cluster.departures import Departures
from node_agent.cluster.knowledge import Knowledge
from node_agent.execute.holdings import Holdings
from node_agent.execute.runtime import ContainerKey
from node_agent.plan.territory import Territory


class StopOrder:
    def __init__(self, knowledge: Knowledge, holdings: Holdings, departures: Departures) -> None:
        self._k = knowledge
        self._holdings = holdings
        self._departures = departures
        self._deadlines: dict[ContainerKey, float] = {}

    def held_back(self, leftovers: Collection[ContainerKey]) -> set[ContainerKey]:
        """Those of the containers to be removed that have to wait. None waits without end."""
        now, waiting = self._k.clock.now(), (key for key in leftovers if any(self._awaited(key, leftovers)))
        self._deadlines = {
            key: self._deadlines.get(key) or now + self._departures.patience_s(key.stack) for key in waiting
        }
        return {key for key, deadline in self._deadlines.items() if now < deadline}

    def is_needed(self, key: ContainerKey, leftovers: Collection[ContainerKey]) -> bool:
        """By one of the containers on this node that are to be removed."""
        return any(other.stack == key.stack and self._needs(other, key.service) for other in leftovers)

    def _awaited(self, key: ContainerKey, leftovers: Collection[ContainerKey]) -> Iterator[bool]:
        k, request = self._k, self._k.ledger.requests.get(key.stack)
        if not request:
            return
        yield self.is_needed(key, leftovers)
        if self._departures.is_retired(key.stack, key.service):
            for node, tasks in k.ledger.tasks_of(key.stack).items():
                if node != k.me and k.membership.state_of(node) is Liveness.ALIVE:
                    yield any(any(self._departures.dependants_in(task, key.service)) for task in tasks)
        if request.record.deleted:  # Its home lists what other zones still need.
            progress = Territory(k.ledger, request.record).allotment.progress
            yield any(each.service == key.service for each in progress)

    def _needs(self, dependant: ContainerKey, service: str) -> bool:
        if held := self._holdings.find(*dependant):
            return any(each.service == service for each in held[1].depends_on)
        return self._departures.needs(dependant.stack, dependant.service, service)
