"""A stack's steward away from its home: it pulls changes, and may stand in for a home that is lost.

The zone's own auctions heal its slots whether or not the home answers. It never passes work on.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import StoreError
from fogorch.records.assignments import SlotAssignment
from node_agent.clock import Clock
from node_agent.routines import Routines
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.loops import LoopState, StackLoops
from node_agent.scheduler.status_exchange import StatusExchange
from node_agent.scheduler.steward import Steward
from node_agent.scheduler.zone_snapshot import ZoneSnapshot
from node_agent.settings import Timing
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore


@dataclass(eq=False, repr=False)
class FollowerZone:
    _zone: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _steward: Steward
    _exchange: StatusExchange

    def __post_init__(self) -> None:
        self.loops = StackLoops(
            self._timing,
            self._clock,
            self._routines,
            self._instances,
            self._exchange,
            self._is_needed,
            self._tend,
        )

    def _is_needed(self, stack: str) -> bool:
        request = self._instances.requests[stack].record
        return (
            request.home != self._zone
            and bool(self._records.other_zones)
            and self._steward.is_in_charge(stack)
            and Instance(self._instances, request).takes_part
        )

    async def _tend(self, loop: LoopState) -> bool:
        current, lost = await self.loops.confer(loop, [self._instances.requests[loop.stack].record.home])
        request = self._instances.requests[loop.stack].record
        instance, snapshot = (
            Instance(self._instances, request),
            ZoneSnapshot(request, loop.statuses, current, lost),
        )
        groups = request.stack.groups if instance.assignment.standby == self._zone else ()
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
                    slot_zones.append(
                        covering or replace(snapshot.reposted(slot_zone, self._zone), former="")
                    )
        if tuple(slot_zones) == instance.own.slot_zones:
            return False
        with suppress(StoreError):
            await self._records.promise(
                [replace(instance.own, epoch=instance.own.epoch + 1, slot_zones=tuple(slot_zones))]
            )
            message = f"zone {self._zone} runs {len(slot_zones)} of {loop.stack} for zone {request.home}"
            self._events.record("standing-in", message, loop.stack)
            return True
        return False
