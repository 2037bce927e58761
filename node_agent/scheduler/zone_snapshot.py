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
        """On which zones have a copy of which slot, and which are lost."""
        return self._copies.keys() == other._copies.keys() and {*self.lost} == {*other.lost}

    def copies(self, zone: str, group: str, replica: int) -> list[Task]:
        return self._copies.get((zone, group, replica), [])

    def has_sound_copy(self, zone: str, group: Group, replica: int) -> bool:
        return zone in self.current and any(
            task.is_healthy and task.revision == group.revision and not is_leaving(task, self.request)
            for task in self.copies(zone, group.name, replica)
        )

    def has_healthy_copy(self, zone: str, group: Group, replica: int) -> bool:
        """It may be one that an update has found no room for."""
        return zone in self.current and any(
            task.is_healthy for task in self.copies(zone, group.name, replica)
        )

    def settle(self, group: Group, slot_zone: SlotAssignment) -> SlotAssignment:
        """Follows a user's move, and ends a handover. Of two sound copies, the older stays."""
        move, replica = self.request.move_of(group.name, slot_zone.replica), slot_zone.replica
        if move and move.zone not in ("", slot_zone.zone) and move.attempt > slot_zone.attempt:
            return SlotAssignment(group.name, replica, move.zone, move.attempt, former=slot_zone.zone)
        if slot_zone.former not in self.current:
            return slot_zone
        if self.has_sound_copy(slot_zone.former, group, replica):
            return replace(slot_zone, zone=slot_zone.former, former="")
        is_over = not self.copies(slot_zone.former, group.name, replica)
        return (
            replace(slot_zone, former="")
            if is_over or self.has_healthy_copy(slot_zone.zone, group, replica)
            else slot_zone
        )

    def needs_zone(self, group: Group, slot_zone: SlotAssignment) -> bool:
        copies = self.copies(slot_zone.zone, group.name, slot_zone.replica)
        if slot_zone.zone in self.lost:
            return group.outlives_zone and not any(
                t.is_finished and t.revision == group.revision for t in copies
            )
        move = self.request.move_of(group.name, slot_zone.replica)
        if (
            move
            and move.node
            and (
                any(t.attempt < move.attempt for t in copies)
                or (slot_zone.former and move.attempt == slot_zone.attempt)
            )
        ):
            return False  # It waits for the node that the user named.
        is_stuck = slot_zone.zone in self.current and group.name in self.statuses[slot_zone.zone].stuck
        return is_stuck and all(must_leave(task, self.request) for task in copies)

    def reposted(self, slot_zone: SlotAssignment, zone: str) -> SlotAssignment:
        copies = self.copies(slot_zone.zone, slot_zone.group, slot_zone.replica)
        move = self.request.move_of(slot_zone.group, slot_zone.replica)
        is_held = bool(copies) or slot_zone.zone in self.lost
        attempt = max(
            slot_zone.attempt + is_held, move.attempt if move else 1, *(task.attempt + 1 for task in copies)
        )
        former = slot_zone.zone if is_held else slot_zone.former
        return replace(slot_zone, zone=zone, attempt=attempt, former="" if former == zone else former)

    def hosts_of(self, group: str) -> dict[str, str]:
        """The zone of each address that runs it."""
        return {
            copy.address: zone
            for zone, zone_status in sorted(self.statuses.items())
            for copy in zone_status.copies
            if zone not in self.lost and copy.task.group == group and not copy.task.stopping
        }

    @property
    def tasks(self) -> list[Task]:
        """In the zones that are not lost."""
        return [c.task for zone, each in self.statuses.items() if zone not in self.lost for c in each.copies]

    def progress(self, known: Iterable[Progress]) -> Iterator[Progress]:
        """Of the services that those of other groups depend on. With no copy in sight, the `known` stands."""
        stack = self.request.stack
        needs = ((g, d.service) for g in stack.groups for service in g.services for d in service.depends_on)
        for name in sorted({name for group, name in needs if stack.group_of(name) is not group}):
            revision = owner.revision if (owner := stack.group_of(name)) else ""
            tasks = (
                c.task
                for zone_status in self.statuses.values()
                for c in zone_status.copies
                if c.task.revision == revision and not c.task.stopping
            )
            statuses = [status for task in tasks for status in task.services if status.service == name]
            states = {status.state for status in statuses}
            if statuses:
                has_started = any(status.has_started for status in statuses)
                yield Progress(
                    name,
                    revision,
                    State.DONE in states,
                    not states.isdisjoint(SOUND),
                    not has_started,
                    states <= {State.UNHEALTHY, State.FAILED},
                )
            else:
                yield from (each for each in known if each.service == name)

    @cached_property
    def _copies(self) -> dict[tuple[str, str, int], list[Task]]:
        found: dict[tuple[str, str, int], list[Task]] = {}
        for zone, zone_status in self.statuses.items():
            for task in (copy.task for copy in zone_status.copies if not copy.task.stopping):
                found.setdefault((zone, task.group, task.replica), []).append(task)
        return found
