"""Whether what a service depends on has come far enough, at its first start and at every other.

Hosts that answer are believed before those that do not. A container that has run here before never waits for
a silent node, so a node that is cut off still starts its own work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from fogorch.records.tasks import SOUND, ServiceStatus, Slot, State
from fogorch.spec.stack import Dependency, Group
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.members import Membership
from node_agent.runtime.interface import ContainerKey
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask, TaskTable


class Readiness(Enum):
    MET = auto()
    PENDING = auto()
    SKIPPED = auto()
    """It is optional, and has failed."""


@dataclass(eq=False, repr=False)
class Dependencies:
    _me: str
    _timing: Timing
    _instances: Instances
    _membership: Membership
    _anti_entropy: AntiEntropy
    _table: TaskTable

    def readiness(
        self,
        dependency: Dependency,
        local: LocalTask,
        status_of: Callable[[ContainerKey], ServiceStatus],
        *,
        has_run: bool,
        is_down: bool,
        waited_s: float,
    ) -> Readiness:
        """`status_of` tells of this node's own containers, and is newer than what it has published.

        A service that `is_down` has no older container to serve while it waits. It then takes any version of
        what it needs, as one does that `has_run`, unless that is a step that must come first.
        """
        takes_any = has_run or (is_down and not dependency.completed)
        slot = local.task.slot
        group = self._instances[slot.stack].stack.group_of(dependency.service)
        statuses: list[ServiceStatus] | None = None
        if is_beside := any(service.name == dependency.service for service in local.group.services):
            statuses = [status_of(ContainerKey(slot.stack, dependency.service, slot.replica))]
        elif group and group.replicas:
            statuses = self._statuses(
                dependency.service, slot, group, status_of, has_run, takes_any, waited_s
            )
        if statuses is None or any(_meets(dependency, status) for status in statuses):
            return Readiness.MET
        takes_old = not dependency.completed and (has_run or (is_down and not is_beside))
        if takes_old and any(status.is_old_serving for status in statuses):
            return Readiness.MET
        states = {status.state for status in statuses}
        has_failed = bool(states) and states <= {State.UNHEALTHY, State.FAILED}
        is_up = State.CHECKING in states or State.RUNNING in states
        is_overdue = waited_s >= self._timing.engine_grace_s and not is_up
        if dependency.is_optional and (has_failed or is_overdue):
            return Readiness.SKIPPED
        return Readiness.PENDING

    def _statuses(
        self,
        service: str,
        slot: Slot,
        group: Group,
        status_of: Callable[[ContainerKey], ServiceStatus],
        has_run: bool,
        takes_any: bool,
        waited_s: float,
    ) -> list[ServiceStatus] | None:
        """Returns the statuses of the copies in another group, or None if there is nothing to wait for."""
        instance = self._instances[slot.stack]

        def counts(revision: str) -> bool:
            return takes_any or revision == group.revision

        held = [t for t in self._table.of(slot.stack) if t.group.name == group.name and not t.task.stopping]
        own = [
            status_of(ContainerKey(slot.stack, service, local.task.replica))
            for local in held
            if counts(local.group.revision) and any(each.name == service for each in local.group.services)
        ]
        if held and (group.everywhere or group.replicas == 1):
            return own
        if takes_any and not self._anti_entropy.settled:  # What it knows of the others may be stale.
            return own
        copies = [
            (node, status)
            for node, tasks in instance.tasks.items()
            for task in tasks
            if node != self._me and not task.stopping and counts(task.revision)
            for status in task.services
            if status.service == service
        ]
        is_alive = self._membership.is_alive
        heard = own + [status for node, status in copies if is_alive(node) or status.state is State.DONE]
        far = [
            ServiceStatus(service, p.state)
            for p in instance.assignment.progress
            if p.service == service and counts(p.revision)
        ]
        if heard:
            return heard if group.everywhere or group.replicas == 1 else heard + far
        if has_run or (takes_any and (copies or far)):
            return far if far and not copies and waited_s < self._timing.zone_grace_s else None
        return [status for _, status in copies] + far


def _meets(dependency: Dependency, status: ServiceStatus) -> bool:
    if dependency.completed:
        return status.state is State.DONE
    return status.state in SOUND if dependency.healthy else status.has_started
