"""A home's rules for which zone keeps a slot, and when a slot needs another. They are free of I/O."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from fogorch.records.assignments import Progress, SlotAssignment, ZoneStatus
from fogorch.records.requests import Request
from fogorch.records.tasks import SOUND, State, Task
from fogorch.spec.stack import Group
from node_agent.scheduler.copies import is_leaving, must_leave


@dataclass(frozen=True)
class ZoneSnapshot:
    """`statuses` has each zone's last answer. Those in `current` have just shown the newest records."""

    request: Request
    statuses: Mapping[str, ZoneStatus]
    current: Collection[str]
    lost: Collection[str]

    def agrees_with(self, other: "ZoneSnapshot") -> bool:
        """Whether both agree on which zones have a copy of which slot, and on which zones are lost."""
        return self._copies.keys() == other._copies.keys() and {*self.lost} == {*other.lost}

    def copies(self, zone: str, group: str, replica: int) -> list[Task]:
        return self._copies.get((zone, group, replica), [])

    def has_current_copy(self, zone: str, group: Group, replica: int) -> bool:
        return zone in self.current and any(
            task.is_healthy and task.revision == group.revision and not is_leaving(task, self.request)
            for task in self.copies(zone, group.name, replica)
        )

    def has_healthy_copy(self, zone: str, group: Group, replica: int) -> bool:
        """An outdated copy counts too, since an update may have found no room."""
        copies = self.copies(zone, group.name, replica)
        return zone in self.current and any(task.is_healthy for task in copies)

    def settle(self, group: Group, assigned: SlotAssignment) -> SlotAssignment:
        """Follows a user's move, and ends a handover. Of two sound copies, the older stays."""
        move, replica = self.request.move_of(group.name, assigned.replica), assigned.replica
        if move and move.zone not in ("", assigned.zone) and move.attempt > assigned.attempt:
            return SlotAssignment(group.name, replica, move.zone, move.attempt, former=assigned.zone)
        if assigned.former not in self.current:
            return assigned
        if self.has_current_copy(assigned.former, group, replica):
            return replace(assigned, zone=assigned.former, former="")
        is_over = not self.copies(assigned.former, group.name, replica)
        has_arrived = self.has_healthy_copy(assigned.zone, group, replica)
        return replace(assigned, former="") if is_over or has_arrived else assigned

    def needs_zone(self, group: Group, assigned: SlotAssignment) -> bool:
        copies = self.copies(assigned.zone, group.name, assigned.replica)
        if assigned.zone in self.lost:
            is_done = any(task.is_finished and task.revision == group.revision for task in copies)
            return group.outlives_zone and not is_done
        move = self.request.move_of(group.name, assigned.replica)
        if move and move.node:
            is_arriving = assigned.former and move.attempt == assigned.attempt
            if is_arriving or any(task.attempt < move.attempt for task in copies):
                return False  # It waits for the node that the user named.
        is_stuck = assigned.zone in self.current and group.name in self.statuses[assigned.zone].stuck
        return is_stuck and all(must_leave(task, self.request) for task in copies)

    def reassigned(self, assigned: SlotAssignment, zone: str) -> SlotAssignment:
        copies = self.copies(assigned.zone, assigned.group, assigned.replica)
        move = self.request.move_of(assigned.group, assigned.replica)
        is_held = bool(copies) or assigned.zone in self.lost
        least = max(assigned.attempt + 1 if is_held else assigned.attempt, move.attempt if move else 1)
        attempt = max([least, *(task.attempt + 1 for task in copies)])
        former = assigned.zone if is_held else assigned.former
        return replace(assigned, zone=zone, attempt=attempt, former="" if former == zone else former)

    def hosts_of(self, group: str) -> dict[str, str]:
        """The zone of each address that runs it."""
        return {
            copy.address: zone
            for zone, answer in sorted(self.statuses.items())
            for copy in answer.copies
            if zone not in self.lost and copy.task.group == group and not copy.task.stopping
        }

    @property
    def tasks(self) -> list[Task]:
        """The tasks in the zones that are not lost."""
        return [c.task for zone, each in self.statuses.items() if zone not in self.lost for c in each.copies]

    @property
    def standby_groups(self) -> list[Group]:
        """The groups that another zone runs while the home is lost."""
        return [group for group in self.request.stack.groups if group.outlives_zone and not group.claims]

    def progress(self, known: Iterable[Progress]) -> Iterator[Progress]:
        """Yields the progress of services that other groups depend on, or the `known` if no copy is seen."""
        stack = self.request.stack
        everywhere = [copy.task for answer in self.statuses.values() for copy in answer.copies]
        needs = ((g, d.service) for g in stack.groups for service in g.services for d in service.depends_on)
        for name in sorted({name for group, name in needs if stack.group_of(name) is not group}):
            revision = owner.revision if (owner := stack.group_of(name)) else ""
            tasks = (task for task in everywhere if task.revision == revision and not task.stopping)
            statuses = [status for task in tasks for status in task.services if status.service == name]
            states = {status.state for status in statuses}
            if statuses:
                is_done, is_healthy = State.DONE in states, not states.isdisjoint(SOUND)
                is_pending = not any(status.has_started for status in statuses)
                has_failed = states <= {State.UNHEALTHY, State.FAILED}
                yield Progress(name, revision, is_done, is_healthy, is_pending, has_failed)
            else:
                yield from (each for each in known if each.service == name)

    @cached_property
    def _copies(self) -> dict[tuple[str, str, int], list[Task]]:
        found: dict[tuple[str, str, int], list[Task]] = {}
        for zone, answer in self.statuses.items():
            for task in (copy.task for copy in answer.copies if not copy.task.stopping):
                found.setdefault((zone, task.group, task.replica), []).append(task)
        return found
