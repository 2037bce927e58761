"""A stack's steward away from its home: it pulls changes, and may stand in for a home that is lost.

The zone's own auctions heal its slots whether or not the home answers. It never passes work on.
"""

from contextlib import suppress
from dataclasses import replace

from fogorch.errors import StoreError
from fogorch.records.assignments import SlotAssignment
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.loops import LoopState, StackLoops
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward
from node_agent.scheduler.zone_snapshot import ZoneSnapshot


class FollowerZone:
    def __init__(self, knowledge: Knowledge, steward: Steward, exchange: StatusExchange) -> None:
        self._k = knowledge
        self._steward = steward
        self._loops = StackLoops(knowledge, exchange, self._is_needed, self._tend)
        steward.on_review.append(self._loops.review)

    def _is_needed(self, stack: str) -> bool:
        k, request = self._k, self._k.records.requests[stack].record
        return (
            request.home != k.zone
            and bool(k.records.other_zones)
            and self._steward.is_in_charge(stack)
            and Instance(k.records, request).takes_part
        )

    async def _tend(self, loop: LoopState) -> bool:
        k = self._k
        current, lost = await self._loops.confer(loop, [k.records.requests[loop.stack].record.home])
        request = k.records.requests[loop.stack].record
        instance, snapshot = Instance(k.records, request), ZoneSnapshot(request, loop.statuses, current, lost)
        groups = request.stack.groups if instance.assignment.standby == k.zone else ()
        slot_zones = []
        for group in (group for group in groups if group.outlives_zone and not group.claims):
            for slot in ((group.name, replica) for replica in range(group.replicas)):
                slot_zone = instance.assignment.by_slot.get(slot, SlotAssignment(*slot, request.home))
                covering = instance.own.by_slot.get(slot)
                if slot_zone.zone != request.home or snapshot.has_healthy_copy(
                    request.home, group, slot_zone.replica
                ):
                    continue
                if covering or (lost and snapshot.needs_zone(group, slot_zone)):
                    slot_zones.append(covering or replace(snapshot.reposted(slot_zone, k.zone), former=""))
        if tuple(slot_zones) == instance.own.slot_zones:
            return False
        with suppress(StoreError):
            await k.records.promise(
                [replace(instance.own, epoch=instance.own.epoch + 1, slot_zones=tuple(slot_zones))]
            )
            message = f"zone {k.zone} runs {len(slot_zones)} of {loop.stack} for zone {request.home}"
            k.events.record("standing-in", message, loop.stack)
            return True
        return False
