"""No node promises more than it has, or one port twice."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations

from fogorch.records.tasks import Slot, Task, TaskList
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.agent import Agent
from node_agent.store.tables import Changes
from node_agent.task_table.table import LOCAL_TASKS, LocalTask
from sim.checks.violations import Report, ViolationError
from sim.machine import Machine
from sim.world import World

_FLEES_S, _RAISED_S = 600, 25 * 3600


@dataclass(eq=False)
class OvercommittedError(ViolationError):
    machine: Machine
    slots: list[str]

    def __str__(self) -> str:
        return f"{self.machine.name} gave a port twice, or more than it has, to {', '.join(self.slots)}"


class Capacity:
    """What users have declared must fit at all times. What a node sets aside by its estimates must fit
    whenever it admits a task, and only then: estimates may outgrow a node afterwards. The exceptions are
    work that flees a machine whose memory is all but used up, and the only copy of work killed that day.
    """

    def __init__(self, world: World, report: Report) -> None:
        self._world = world
        self._report = report
        self._listed: dict[str, tuple[Agent | None, set[Slot]]] = {}
        world.trust.on_sign += (self._check_admission,)

    def check_write(self, machine: Machine, changes: Changes) -> None:
        written = {key: record for (table, key), record in changes.items() if table is LOCAL_TASKS}
        if not written:
            return
        before = _specs(machine.store.table(LOCAL_TASKS))
        after = _specs(machine.store.table(LOCAL_TASKS) | written)
        is_promise = any(before.get(slot) != group for slot, group in after.items())
        if is_promise and not is_feasible(after.values(), machine.meter.capacity):
            self._report(OvercommittedError(machine, list(after)))

    def _check_admission(self, record: object, author: str) -> None:
        """A node signs its list of tasks as it admits one, and says there what it has set aside for all."""
        if not isinstance(record, TaskList) or not (machine := self._world.machines.get(author)):
            return
        slots = {task.slot for task in record.tasks}
        agent, before = self._listed.get(author, (None, slots))
        self._listed[author] = (machine.agent, slots)
        is_overcommitted = not record.reserved.fits_within(machine.meter.capacity)
        for task in record.tasks if is_overcommitted and agent is machine.agent else ():
            keys = {(task.stack, status.service, task.replica) for status in task.services}
            is_adopted = not keys.isdisjoint(machine.engine.containers)
            if task.slot not in before and not is_adopted and not self._is_rescued(task, machine):
                self._report(ViolationError(f"{author} set aside more than it has for {task.slot}"))

    def _is_rescued(self, task: Task, host: Machine) -> bool:
        stack, services = task.stack, {status.service for status in task.services}
        machines, now = self._world.machines.values(), self._world.now
        if any(
            now - m.oom_killer.stalled_at.get(stack, -math.inf) < _FLEES_S for m in machines if m is not host
        ):
            return True
        is_down = not any(
            key.stack == stack and key.service in services and c.running
            for m in machines
            for key, c in m.engine.containers.items()
        )
        return is_down and any(
            now - m.oom_killer.killed_at.get(stack, -math.inf) < _RAISED_S for m in machines
        )


def _specs(table: Mapping[str, object]) -> dict[str, Group]:
    return {slot: local.group for slot, local in table.items() if isinstance(local, LocalTask)}


def is_feasible(groups: Iterable[Group], capacity: Resources) -> bool:
    """Whether their ports do not clash, and their declared reservations fit."""
    services = [service for group in groups for service in group.services]
    ports = (port for service in services for port in service.ports)
    has_clash = any(one.clashes_with(other) for one, other in combinations(ports, 2))
    return not has_clash and sum((s.reservations for s in services), Resources()).fits_within(capacity)
