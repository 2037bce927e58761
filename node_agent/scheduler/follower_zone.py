"""A stack's steward away from its home: it pulls changes, and may stand in for a home that is lost.

The zone's own auctions heal its slots whether or not the home answers. It never passes work on.
"""

from contextlib import suppress
from dataclasses import replace

from fogorch.errors import StoreError
from fogorch.records.assignments import SlotAssignment
from node_agent.scheduler.loops import InstanceLoops, LoopState
from node_agent.scheduler.zone_snapshot import ZoneSnapshot, outstays
from node_agent.store.instances import SignedInstance


class FollowerZone(InstanceLoops):
    def _is_needed(self, instance: SignedInstance) -> bool:
        is_away = not instance.is_home and bool(self._instances.other_zones)
        return is_away and self._steward.is_in_charge(instance.name) and instance.takes_part

    async def _reconcile(self, loop: LoopState) -> bool:
        current, lost = await self._poll_zones(loop, [self._instances[loop.stack].home])
        instance = self._instances[loop.stack]
        home, assignment, own = instance.home, instance.assignment, instance.assignment_by(self._zone)
        snapshot = ZoneSnapshot(instance.request, self._exchange.view(loop.stack).statuses, current, lost)
        slots = []
        for group in snapshot.standby_groups if assignment.standby == self._zone else ():
            for replica in range(group.replicas):
                slot = (group.name, replica)
                assigned = assignment.by_slot.get(slot, SlotAssignment(*slot, home))
                is_kept = slot in own.by_slot and self._may_stay(loop, assigned)
                if assigned.zone != home or (snapshot.has_healthy_copy(home, group, replica) and not is_kept):
                    continue
                if slot in own.by_slot:
                    slots.append(own.by_slot[slot])
                elif lost and snapshot.needs_zone(group, assigned):
                    taken = replace(
                        snapshot.reassigned(assigned, self._zone), former="", shed=None, origins=()
                    )
                    slots.append(self._fleeing(loop, taken))
        if tuple(slots) == own.slots:
            return False
        with suppress(StoreError):
            await self._records.promise([replace(own, epoch=own.epoch + 1, slots=tuple(slots))])
            self._note_flight(loop, slots)
            message = f"zone {self._zone} runs {len(slots)} of {loop.stack} for zone {home}"
            self._events.record("standing-in", message, loop.stack)
            return True
        return False

    def _may_stay(self, loop: LoopState, assigned: SlotAssignment) -> bool:
        """If the home keeps failing, the copy here stays until it is steady, or leaves the slot to it."""
        instance = self._instances[loop.stack]
        tasks = (task for tasks in instance.tasks.values() for task in tasks)
        copies = (task for task in tasks if (task.group, task.replica) == (assigned.group, assigned.replica))
        is_early = self._has_just_returned(loop, instance.home, graces=10)
        return is_early and any(outstays(task, assigned.attempt, instance.request) for task in copies)
