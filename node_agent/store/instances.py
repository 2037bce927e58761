"""The unit that the agent places, updates and heals is an instance: one stack in one site.

An instance has its own name, home, binder and voters, and its tasks and data are filed under that name.
`Instances.index` is the one place where a signed request becomes instances. Today each stack has one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fogorch.errors import NotFoundError
from fogorch.records.assignments import Sighting, SlotAssignment, ZoneAssignment, assignment_key, sighting_key
from fogorch.records.bindings import Binding, binding_key
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import (
    Direction,
    GroupUpdate,
    Rollout,
    in_effect,
    past_version_keys,
    rollout_key,
    updates_of,
)
from fogorch.records.tasks import Task
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Signed, Verified
from fogorch.spec.names import NO_STACK, suggestion
from fogorch.spec.stack import Group, Pace
from node_agent.store.zone_tasks import ZoneTasks


class Instance:
    """Its request never changes: the next version is another object. All else is read as it is now."""

    __slots__ = ("all", "binder", "home", "name", "request", "stack", "voters")

    def __init__(self, instances: Instances, request: Request) -> None:
        self.all = instances
        self.request, self.stack, self.name = request, request.stack, request.stack.name
        self.home, self.binder, self.voters = request.home, request.binder, request.voters

    @property
    def is_current(self) -> bool:
        return self.all.get(self.name) is self

    @property
    def is_home(self) -> bool:
        return self.home == self.all.zone

    @property
    def takes_part(self) -> bool:
        return self.is_home or self.all.zone in self.assignment.followers

    @property
    def is_shared(self) -> bool:
        """Whether another zone may run a part of it, or have some of its data."""
        zones = {entry.record.zone for entry in self.bindings.values()}
        return bool(self.assignment.followers or zones - {"", self.all.zone})

    @property
    def tasks(self) -> Mapping[str, list[Task]]:
        """Its tasks in this zone, by node."""
        return self.all.zone_tasks.of(self.name)

    @property
    def bindings(self) -> Mapping[str, Verified[Binding]]:
        return self.all.bindings.get(self.name, {})

    def bindings_for(self, group: Group, replica: int) -> list[Verified[Binding]]:
        """Leaves out the claims that were never bound."""
        known, keys = self.bindings, (binding_key(self.name, claim, replica) for claim in group.claims)
        return [known[key] for key in keys if key in known]

    @property
    def assignment(self) -> ZoneAssignment:
        """Which zone has which slot, as the home has decided."""
        return self.assignment_by(self.home)

    def assignment_by(self, zone: str) -> ZoneAssignment:
        entry = self.all.entries.get(assignment_key(self.name, zone))
        return entry.record if entry else ZoneAssignment(self.name, zone)

    def sighting_of(self, zone: str) -> Sighting | None:
        entry = self.all.entries.get(sighting_key(self.name, zone))
        return entry.record if entry else None

    def slot_assignment(self, group: Group, replica: int) -> SlotAssignment:
        """A standby zone's own decision comes before the home's."""
        slot, found = (group.name, replica), None
        if entry := self.all.entries.get(assignment_key(self.name, self.home)):
            if entry.record.standby == self.all.zone:
                found = self.assignment_by(self.all.zone).by_slot.get(slot)
            found = found or entry.record.by_slot.get(slot)
        return found or SlotAssignment(*slot, self.home)

    @property
    def decisions(self) -> tuple[Signed, ...]:
        """What stewards have decided, and a host must know before it can judge an award."""
        keys = [assignment_key(self.name, zone) for zone in dict.fromkeys((self.home, self.all.zone))]
        return tuple(e.signed for key in (*keys, rollout_key(self.name)) if (e := self.all.entries.get(key)))

    def update_of(self, group: str) -> GroupUpdate:
        """A group that the newest version has not changed counts as long since updated."""
        return next((each for each in self.updates if each.group == group), GroupUpdate(group, is_over=True))

    @property
    def updates(self) -> tuple[GroupUpdate, ...]:
        """The updates of the newest version, one for each group that changes."""
        entry = self.all[self.name].entry
        rollout = self.all.entries.get(rollout_key(self.name)) if entry.record.earlier else None
        return updates_of(entry.record, entry.digest, rollout.record if rollout else None)

    def signed_group(self, name: str) -> Group | None:
        """As the newest version has it, even if that has been rolled back."""
        signed = self.all.entries.get(request_key(self.name))
        group: Group | None = signed.record.stack.group(name) if signed else None
        return group

    def is_reverted(self, task: Task) -> bool:
        """Whether it has a spec that has been rolled back."""
        is_back, signed = (
            self.update_of(task.group).direction is Direction.BACK,
            self.signed_group(task.group),
        )
        return is_back and signed is not None and signed.revision == task.revision

    def pace_of(self, update: GroupUpdate) -> Pace:
        """The newest file also sets the pace of a rollback."""
        if not (group := self.signed_group(update.group)):
            return Pace()
        return group.rollback if update.direction is Direction.BACK else group.update

    def version_of(self, group: str, revision: str) -> int:
        """The last version in which the group had that spec, or 0. Only the home knows past versions."""
        if (signed := self.signed_group(group)) and signed.revision == revision:
            return self.request.counter
        past = (entry.record for key in past_version_keys(self.name) if (entry := self.all.entries.get(key)))
        return max((each.counter for each in past if each.brought(group, revision)), default=0)


class SignedInstance(Instance):
    """An instance that a user has signed a request for, unlike that of a preview."""

    __slots__ = ("entry",)

    def __init__(self, instances: Instances, entry: Verified[Request]) -> None:
        super().__init__(instances, entry.record)
        self.entry = entry


class Instances(dict[str, SignedInstance]):
    """The instances by name, as they are in effect: a group that was rolled back has its earlier spec."""

    def __init__(
        self, zone: str, entries: Mapping[str, Verified[Any]], other_zones: Mapping[str, ZoneRecord]
    ) -> None:
        self.zone = zone
        self.entries = entries
        self.other_zones = other_zones
        self.zone_tasks = ZoneTasks()
        self.bindings: dict[str, dict[str, Verified[Binding]]] = {}

    def find(self, name: str) -> SignedInstance:
        if name not in self:
            known = (each.name for each in self.values() if not each.request.deleted)
            raise NotFoundError(f"{NO_STACK} {name[:80]!r}{suggestion(name, known)}")
        return self[name]

    def index(self, entry: Verified[Any]) -> None:
        match record := entry.record:
            case Request():
                name = record.stack.name
                purge_before, self[name] = self.purge_of(name), SignedInstance(self, entry)
                self._apply_rollbacks(name)
                if record.purge != purge_before:
                    self._index_bindings(self.entries[key] for key in self[name].bindings)
            case Rollout():
                self._apply_rollbacks(record.stack)
            case Binding():
                self._index_bindings([entry])

    def protocol_of(self, name: str) -> int:
        return self[name].request.protocol if name in self else 0

    def purge_of(self, name: str) -> int:
        return self[name].request.purge if name in self else 0

    def _apply_rollbacks(self, name: str) -> None:
        signed = self.entries.get(request_key(name))
        if signed and signed.record.earlier:
            effective = in_effect(signed.record, self[name].updates)
            if effective != self[name].request:
                self[name] = SignedInstance(self, replace(signed, record=effective))

    def _index_bindings(self, entries: Iterable[Verified[Binding]]) -> None:
        for entry in entries:
            record = entry.record.after(self.purge_of(entry.record.stack))
            effective = entry if record is entry.record else replace(entry, record=record)
            self.bindings.setdefault(record.stack, {})[entry.key] = effective
