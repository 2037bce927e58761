"""A home's rules for which zone keeps a slot, and when a slot needs another. They are free of I/O."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from fogorch.records.assignments import Progress, SlotAssignment, ZoneAssignment, ZoneStatus
from fogorch.records.requests import Request
from fogorch.records.tasks import SOUND, MoveReason, State, Task
from fogorch.spec.stack import Group
from node_agent.scheduler.copies import (
    awaited_successors,
    container_id,
    has_taken_over,
    is_leaving,
    is_offered,
    moves_after,
    must_leave,
)

_MAX_ORIGINS = 3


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

    def offer(self, assigned: SlotAssignment) -> tuple[str, Task] | None:
        """The zone and the copy, if the slot's only sound copy is one that its host offers to others."""
        for zone in (zone for zone in (assigned.zone, assigned.former) if zone not in self.lost):
            copies = self.copies(zone, assigned.group, assigned.replica)
            if not all(is_leaving(task, self.request) for task in copies):
                break
            if offered := next((task for task in copies if is_offered(task, self.request)), None):
                return zone, offered
        return None

    def settle(self, group: Group, assigned: SlotAssignment) -> SlotAssignment:
        """Follows a user's move, and ends a handover.

        Of two sound copies the older stays, unless it was shed or its zone keeps failing.
        """
        move, replica = self.request.move_of(group.name, assigned.replica), assigned.replica
        if move and move.zone not in ("", assigned.zone) and move.attempt > assigned.attempt:
            return SlotAssignment(group.name, replica, move.zone, move.attempt, self._former(assigned))
        if assigned.former not in self.current:
            return replace(assigned, shed=None) if assigned.former in self.lost else assigned
        has_arrived = self.has_healthy_copy(assigned.zone, group, replica)
        if self.has_current_copy(assigned.former, group, replica) and not (has_arrived and assigned.moves):
            return called_off(assigned)
        is_over = not self.copies(assigned.former, group.name, replica)
        return replace(assigned, former="", shed=None) if is_over or has_arrived else assigned

    def left_to(self, standby: str, assigned: SlotAssignment) -> SlotAssignment:
        """A home that keeps failing leaves its slot to the zone that has had to stand in again."""
        copies = self.copies(standby, assigned.group, assigned.replica) if standby in self.current else ()
        for task in copies:
            if outstays(task, assigned.attempt, self.request):
                origins = (*assigned.origins[: _MAX_ORIGINS - 1], assigned.zone)
                moved = replace(assigned, zone=standby, attempt=task.attempt, former=assigned.zone)
                return replace(moved, shed=None, moves=task.moves, origins=origins)
        return assigned

    def needs_zone(self, group: Group, assigned: SlotAssignment) -> bool:
        copies = self.copies(assigned.zone, group.name, assigned.replica)
        offering, offered = self.offer(assigned) or ("", None)
        if assigned.zone in self.lost:
            is_done = any(task.is_finished and task.revision == group.revision for task in copies)
            return (group.outlives_zone or bool(offered)) and not is_done
        if offered and offered.destination and offering == assigned.zone:
            return offered.destination.zone != assigned.zone
        move = self.request.move_of(group.name, assigned.replica)
        if move and move.node:
            is_arriving = assigned.former and move.attempt == assigned.attempt
            if is_arriving or any(task.attempt < move.attempt for task in copies):
                return False  # It waits for the node that the user named.
        is_stuck = assigned.zone in self.current and group.name in self.statuses[assigned.zone].stuck
        return is_stuck and all(must_leave(t, self.request) or is_offered(t, self.request) for t in copies)

    def batches(self, slots: Iterable[SlotAssignment]) -> dict[object, list[SlotAssignment]]:
        """Those on the same terms share a bid request. A key changes with its terms and with its slots."""
        by_terms: dict[object, list[SlotAssignment]] = {}
        for assigned in slots:
            zone, task = self.offer(assigned) or ("", None)
            terms = (zone, task.shed, task.destination and task.destination.zone) if task else None
            by_terms.setdefault(terms, []).append(assigned)
        return {(terms, *(each.replica for each in batch)): batch for terms, batch in by_terms.items()}

    def runs(self, group: Group) -> bool:
        return any(task.group == group.name and not task.stopping for task in self.tasks)

    def down(self, old: ZoneAssignment) -> tuple[str, ...]:
        """The groups that have no copy in any zone, and are not merely about to be placed."""
        if {*old.followers} - {*self.statuses, *self.lost}:
            return old.down
        stuck = {*old.down, *(name for status in self.statuses.values() for name in status.stuck)}
        waiting = (group for group in self.request.stack.groups if group.claims or group.name in stuck)
        return tuple(group.name for group in waiting if not self.runs(group))

    def reassigned(self, assigned: SlotAssignment, zone: str) -> SlotAssignment:
        copies = self.copies(assigned.zone, assigned.group, assigned.replica)
        move = self.request.move_of(assigned.group, assigned.replica)
        is_held = bool(copies) or assigned.zone in self.lost
        least = max(assigned.attempt + 1 if is_held else assigned.attempt, move.attempt if move else 1)
        attempt = max([least, *(task.attempt + 1 for task in copies)])
        _, offered = self.offer(assigned) or ("", None)
        former, origins = self._former(assigned), assigned.origins
        is_by_choice = (
            offered and offered.destination and offered.destination.reason is not MoveReason.LATENCY
        )
        if zone in origins:
            origins = origins[: origins.index(zone)]
        elif assigned.zone and not is_by_choice:
            origins = (*origins[: _MAX_ORIGINS - 1], assigned.zone)
        moved = replace(assigned, zone=zone, attempt=attempt, former="" if former == zone else former)
        shed, moves = (offered.shed, moves_after(offered)) if offered else (None, 0)
        return replace(moved, shed=shed, moves=moves, origins=origins)

    def _former(self, assigned: SlotAssignment) -> str:
        """The zone whose copy runs on if the slot is given to another now. It is the one that works."""
        here, there = (
            self.copies(z, assigned.group, assigned.replica) for z in (assigned.zone, assigned.former)
        )
        if there and assigned.former not in self.lost and not any(task.is_healthy for task in here):
            return assigned.former
        return assigned.zone if here or assigned.zone in self.lost else assigned.former

    def predecessor(self, group: Group, replica: int) -> str:
        """A zone in which an old task keeps a service running until this slot is filled."""
        for zone in self.current:
            for task in (copy.task for copy in self.statuses[zone].copies if not copy.task.stopping):
                is_related = task.replica == replica or task.replica >= group.replicas
                if is_related and group in awaited_successors(task, self.request.stack, self.tasks).values():
                    return zone
        return ""

    @property
    def superseded(self) -> tuple[str, ...]:
        """The old copies whose successors have started. A host sees only those in its own zone."""
        stack = self.request.stack
        placed = [c.task for zone in self.current for c in self.statuses[zone].copies if not c.task.stopping]
        started = [task for task in placed if has_taken_over(task, stack)]
        found = (
            container_id(service, task)
            for task in placed
            for service in awaited_successors(task, stack, ())
            if service not in awaited_successors(task, stack, started)
        )
        return tuple(sorted({*found}))

    def hosts_of(self, group: str) -> dict[str, str]:
        """The zone of each address that runs it."""
        return {
            copy.address: zone
            for zone, answer in sorted(self.statuses.items())
            for copy in answer.copies
            if zone not in self.lost and copy.task.group == group and not copy.task.stopping
        }

    @cached_property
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


def called_off(assigned: SlotAssignment) -> SlotAssignment:
    """Gives the slot back to the zone whose copy has run on."""
    origins = tuple(takewhile(lambda zone: zone != assigned.former, assigned.origins))
    return SlotAssignment(
        assigned.group, assigned.replica, assigned.former, assigned.attempt, origins=origins
    )


def outstays(stand_in: Task, attempt: int, request: Request) -> bool:
    """Whether a standby zone's copy stays although the home, whose slot has that attempt, is back."""
    is_sound = stand_in.is_healthy and not (stand_in.stopping or is_leaving(stand_in, request))
    return is_sound and stand_in.moves > 0 and stand_in.attempt > attempt
