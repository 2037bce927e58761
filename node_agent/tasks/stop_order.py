"""A container that is no longer wanted runs on until those that depend on it have stopped."""

from collections.abc import Collection

from fogorch.records.members import Liveness
from node_agent.membership.knowledge import Knowledge
from node_agent.runtime.interface import ContainerKey
from node_agent.scheduler.instance import Instance
from node_agent.task_table.removed_services import RemovedServices
from node_agent.task_table.table import TaskTable


class StopOrder:
    def __init__(self, knowledge: Knowledge, table: TaskTable, removed: RemovedServices) -> None:
        self._k = knowledge
        self._table = table
        self._removed = removed
        self._deadlines: dict[ContainerKey, float] = {}

    def needed(self, leftovers: Collection[ContainerKey]) -> set[tuple[str, str]]:
        """The stacks' services on which these containers depend."""
        needed = set()
        for key in {key[:2]: key for key in leftovers if key.stack in self._k.records.requests}.values():
            held = self._table.find(*key)
            service = held[1] if held else self._removed.service(key.stack, key.service)
            needed |= {(key.stack, each.service) for each in (service.depends_on if service else ())}
        return needed

    def held_back(
        self, leftovers: Collection[ContainerKey], needed: set[tuple[str, str]]
    ) -> set[ContainerKey]:
        """Those of the containers to be removed that have to wait. None waits without end."""
        now, services = self._k.clock.now(), {key[:2] for key in leftovers}
        waiting = {each for each in services if each in needed or self._is_needed_elsewhere(*each)}
        self._deadlines = {
            key: self._deadlines.get(key) or now + self._removed.patience_s(key.stack)
            for key in leftovers
            if key[:2] in waiting
        }
        return {key for key, deadline in self._deadlines.items() if now < deadline}

    def _is_needed_elsewhere(self, stack: str, service: str) -> bool:
        k, request = self._k, self._k.records.requests.get(stack)
        if not request or not self._removed.is_retired(stack, service):
            return False
        if request.record.deleted and any(
            each.service == service for each in Instance(k.records, request.record).assignment.progress
        ):
            return True
        return any(
            self._removed.holds_up(task, service)
            for node, tasks in k.records.tasks_of(stack).items()
            if node != k.me and k.membership.state_of(node) is Liveness.ALIVE
            for task in tasks
        )
