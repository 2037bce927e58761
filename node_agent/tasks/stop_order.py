"""A container that is no longer wanted runs on until those that depend on it have stopped."""

from collections.abc import Collection
from dataclasses import dataclass

from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.runtime.interface import ContainerKey
from node_agent.store.instances import Instances
from node_agent.task_table.removed_services import RemovedServices
from node_agent.task_table.table import TaskTable


@dataclass(eq=False, repr=False)
class StopOrder:
    _me: str
    _clock: Clock
    _instances: Instances
    _membership: Membership
    _table: TaskTable
    _removed: RemovedServices

    def __post_init__(self) -> None:
        self._deadlines: dict[ContainerKey, float] = {}

    def needed(self, leftovers: Collection[ContainerKey]) -> set[tuple[str, str]]:
        """Returns the stack and name of each service that these containers depend on."""
        needed = set()
        for key in {key[:2]: key for key in leftovers if key.stack in self._instances}.values():
            held = self._table.find(*key)
            service = held[1] if held else self._removed.service(key.stack, key.service)
            needed |= {(key.stack, each.service) for each in (service.depends_on if service else ())}
        return needed

    def held_back(
        self, leftovers: Collection[ContainerKey], needed: set[tuple[str, str]]
    ) -> set[ContainerKey]:
        """Returns the containers whose removal has to wait. Each waits only until its deadline."""
        now, services = self._clock.now(), {key[:2] for key in leftovers}
        waiting = {each for each in services if each in needed or self._is_needed_elsewhere(*each)}
        self._deadlines = {
            key: self._deadlines.get(key) or now + self._removed.patience_s(key.stack)
            for key in leftovers
            if key[:2] in waiting
        }
        return {key for key, deadline in self._deadlines.items() if now < deadline}

    def _is_needed_elsewhere(self, stack: str, service: str) -> bool:
        instance = self._instances.get(stack)
        if not instance or not self._removed.is_retired(stack, service):
            return False
        if instance.request.deleted and any(each.service == service for each in instance.assignment.progress):
            return True
        return any(
            self._removed.holds_up(task, service)
            for node, tasks in instance.tasks.items()
            if node != self._me and self._membership.is_alive(node)
            for task in tasks
        )
