"""In a stack's home zone, its steward assigns slots to other zones and keeps those zones up to date.

An assignment is on the steward's disk before any zone hears of it. Two stewards of a split home may assign
one slot to two zones. Their assignments are then ordered like any record, and the zone that lost stops its
copy when it next pulls. Slots with data are never assigned: their binder chooses a zone for them, once.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import StoreError
from fogorch.records.assignments import Anchors, Progress, SlotAssignment, ZoneAssignment, ZoneBidRequest
from fogorch.records.bids import MAX_ANCHORS, BidRequest
from fogorch.records.bindings import Stage
from fogorch.records.requests import Request
from fogorch.spec.stack import Group
from node_agent.scheduler.auctioneer import Auctioneer
from node_agent.scheduler.cross_zone import CrossZoneScheduler, explain, share_out, without_first_copies
from node_agent.scheduler.loops import InstanceLoops, LoopState
from node_agent.scheduler.planners import Planners, mode_of
from node_agent.scheduler.sightings import Sightings
from node_agent.scheduler.zone_snapshot import ZoneSnapshot, called_off
from node_agent.store.instances import SignedInstance
from node_agent.task_table.removed_services import RemovedServices
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_MAX_BACKOFF, _MAX_OFFER_BACKOFF = 64, 16
_STANDBY = ""


@dataclass(eq=False, repr=False)
class HomeZone(InstanceLoops):
    _auctioneer: Auctioneer
    _zone_client: ZoneClient
    _cross_zone: CrossZoneScheduler
    _removed: RemovedServices
    _planners: Planners
    _sightings: Sightings

    def _is_needed(self, instance: SignedInstance) -> bool:
        stack, request, assignment = instance.name, instance.request, instance.assignment
        if not self._instances.other_zones or not instance.is_home or not self._steward.is_in_charge(stack):
            return False
        return (
            bool(assignment.followers or assignment.unaware_of(request.purge) or self._data_zones(request))
            or any(g.chooses_zone or g.everywhere or g.outlives_zone for g in request.stack.groups)
            or any(move.zone not in ("", self._zone) for move in request.moves)
            or self._steward.is_stuck(stack)
        )

    async def _reconcile(self, loop: LoopState) -> bool:
        stack = loop.stack
        request = self._instances[stack].request
        old, digest = self._instances[stack].assignment, self._exchange.digest(stack)
        snapshot = await self._snapshot(loop, request, old)
        slots: list[SlotAssignment] = []
        anchors: dict[str, Anchors] = {}
        for group in request.stack.groups:
            hosts = await self._find_anchors(loop, snapshot, group)
            if hosts and group.near and not group.near.address:
                anchors[group.name] = Anchors(tuple(hosts))
            if mode_of(group).is_assigned_to_zones:
                slots += await self._assign(loop, snapshot, group, old, hosts)
        standby = await self._choose_standby(loop, snapshot, old, slots)
        needed = {standby, *(zone for slot in slots for zone in (slot.zone, slot.former))}
        followers = await self._followers(snapshot, old, needed)
        progress = self._progress(snapshot, old) if followers else ()
        heard = {**old.former_followers, **dict.fromkeys(snapshot.current, request.purge)}
        former = {zone: heard[zone] for zone in sorted(heard.keys() - {self._zone, *followers})}
        new = ZoneAssignment(
            stack, self._zone, old.epoch, tuple(slots), followers, standby, anchors, progress, former
        )
        if followers:
            new = replace(new, superseded=snapshot.superseded, down=snapshot.down(old))
        # A bid request can take seconds, in which a slot's zone may have found room or come back after all.
        if new.slots != old.slots and not snapshot.agrees_with(await self._snapshot(loop, request, old)):
            return True
        if self._exchange.digest(stack) != digest:
            return True  # It was decided on records that have since changed.
        if new != old:
            with suppress(StoreError):
                await self._records.promise([replace(new, epoch=old.epoch + 1)])
                self._record(old, new)
                self._note_flight(loop, (slot for slot in new.slots if slot.former in snapshot.lost))
                return True
        return False

    def _progress(self, snapshot: ZoneSnapshot, old: ZoneAssignment) -> tuple[Progress, ...]:
        if not snapshot.request.deleted:
            return tuple(snapshot.progress(old.progress))
        tasks, holds_up = snapshot.tasks, self._removed.holds_up
        return tuple(each for each in old.progress if any(holds_up(task, each.service) for task in tasks))

    async def _snapshot(self, loop: LoopState, request: Request, assignment: ZoneAssignment) -> ZoneSnapshot:
        zones = (*assignment.followers, *assignment.unaware_of(request.purge))
        current, lost = await self._poll_zones(loop, zones)
        view = self._exchange.view(loop.stack)
        self._sightings.note(loop.stack, view)
        statuses = view.statuses | {self._zone: self._exchange.own(loop.stack)}
        return ZoneSnapshot(request, statuses, [self._zone, *current], lost)

    async def _assign(
        self,
        loop: LoopState,
        snapshot: ZoneSnapshot,
        group: Group,
        old: ZoneAssignment,
        hosts: dict[str, str],
    ) -> list[SlotAssignment]:
        home, slots, unplaced = self._zone, {}, []
        # A home that has missed its standby was only cut off. Its own copies have run on, so they stay.
        was_down = old.standby and not self._has_just_returned(loop, old.standby, graces=12)
        for replica in range(group.replicas):
            assigned = old.by_slot.get((group.name, replica))
            if not assigned and group.chooses_zone and not snapshot.copies(home, group.name, replica):
                unplaced.append(SlotAssignment(group.name, replica, ""))
                continue
            assigned = assigned or SlotAssignment(group.name, replica, home)
            if assigned.zone == home and was_down:
                assigned = snapshot.left_to(old.standby, assigned)
            assigned = slots[replica] = snapshot.settle(group, assigned)
            if snapshot.needs_zone(group, assigned):
                unplaced.append(assigned)
        if not unplaced:
            self._auctioneer.zone_refusals.pop((loop.stack, group.name), None)
        batches = snapshot.batches(unplaced)
        retries = loop.retries.get(group.name, {})
        loop.retries[group.name] = {key: retry for key, retry in retries.items() if key in batches}
        for key, batch in batches.items():
            longest = _MAX_OFFER_BACKOFF if snapshot.offer(batch[0]) else _MAX_BACKOFF
            if (hosts or not group.near) and self._is_due(loop, group.name, key, longest):
                copies = Counter(s.zone for s in slots.values()) - Counter(s.zone for s in batch)
                slots |= {
                    s.replica: s for s in await self._place(loop, snapshot, group, batch, hosts, copies)
                }
        # A slot that is simply at home need not be listed.
        listed = (self._with_home_as_origin(snapshot, group, slots[replica]) for replica in sorted(slots))
        return [s for s in listed if group.chooses_zone or s != SlotAssignment(group.name, s.replica, home)]

    async def _place(
        self,
        loop: LoopState,
        snapshot: ZoneSnapshot,
        group: Group,
        batch: list[SlotAssignment],
        hosts: dict[str, str],
        copies: Counter[str],
    ) -> list[SlotAssignment]:
        """Asks zones for slots that are offered on the same terms, or not offered at all."""
        home, (offering, offered) = self._zone, snapshot.offer(batch[0]) or ("", None)
        also = {*hosts.values(), *(copies if group.spreads else ())}
        also.update(zone for name in group.beside for zone in snapshot.hosts_of(name).values())
        if group.chooses_zone or any(assigned.zone != home for assigned in batch):
            also.add(home)
        shed, destination = (offered.shed, offered.destination) if offered else (None, None)
        asked = BidRequest(loop.stack, group, len(batch), shed=shed, anchors=tuple(hosts))
        named = sorted(({destination.zone} if destination else also) - {"", offering, *snapshot.lost})
        bids = await self._cross_zone.request_bids(
            ZoneBidRequest(asked, tuple(named), bool(destination), offering)
        )
        if snapshot.runs(group):
            bids = without_first_copies(bids)
        self._auctioneer.zone_refusals[loop.stack, group.name] = explain(bids, home)
        winners, placed = (zone for zone, _ in share_out(group, bids, copies, home)), []
        for assigned in batch:
            # If it fits nowhere, an offered slot stays where it runs, and a new one goes where it may get the
            # room of an old task. Failing that it waits at home, whose own refusals then show.
            zone = next(winners, "") or offering or snapshot.predecessor(group, assigned.replica)
            zone = zone or assigned.zone or home
            if zone == offering != assigned.zone:
                placed.append(called_off(assigned))
            elif zone != assigned.zone:
                moved = snapshot.reassigned(assigned, zone)
                placed.append(self._fleeing(loop, moved) if assigned.zone in snapshot.lost else moved)
        return placed

    def _with_home_as_origin(
        self, snapshot: ZoneSnapshot, group: Group, assigned: SlotAssignment
    ) -> SlotAssignment:
        """Work that says nothing about zones belongs at home, if it may run there and no user moved it."""
        move = snapshot.request.move_of(group.name, assigned.replica)
        if assigned.zone == self._zone or group.chooses_zone or (move and move.zone not in ("", self._zone)):
            return assigned
        suits = self._planners.of(self._instances[snapshot.request.stack.name], group).suitable_nodes()
        others = tuple(zone for zone in assigned.origins if zone != self._zone)
        return replace(assigned, origins=(self._zone, *others) if suits else others)

    def _is_due(self, loop: LoopState, group: str, batch: object = None, longest: int = _MAX_BACKOFF) -> bool:
        """Whether zones may be asked for bids now. Each yes doubles the wait for the next."""
        retries = loop.retries.setdefault(group, {})
        now, (due_at, count) = self._clock.now(), retries.get(batch, (-math.inf, 0))
        if now >= due_at:
            retries[batch] = (now + min(2**count, longest) * self._timing.retry_s, count + 1)
        return now >= due_at

    async def _find_anchors(self, loop: LoopState, snapshot: ZoneSnapshot, group: Group) -> dict[str, str]:
        """Maps the addresses that the group wants to be near to their zones, or to "" if unknown."""
        near = group.near
        if not near or near.address:
            return {near.address: ""} if near else {}
        if target := snapshot.request.stack.group_of(near.service):
            return dict(list(snapshot.hosts_of(target.name).items())[:MAX_ANCHORS])
        zone, address = await self._find_node(loop, near.node)
        return {address: zone} if zone else {}

    async def _find_node(self, loop: LoopState, node: str) -> tuple[str, str]:
        asked_at, zone, address = loop.nodes.get(node, (-math.inf, "", ""))
        pauses = _MAX_BACKOFF**2 if zone else _MAX_BACKOFF / 8
        if self._clock.now() - asked_at > pauses * self._timing.retry_s:
            if found := await self._zone_client.find_node(node):
                zone, address = found.author.zone, found.record.address
            loop.nodes[node] = (self._clock.now(), zone, address)
        return zone, address

    async def _choose_standby(
        self, loop: LoopState, snapshot: ZoneSnapshot, old: ZoneAssignment, slots: list[SlotAssignment]
    ) -> str:
        """Chooses the zone that runs the home's slots while the home is lost, a follower if possible."""
        home = self._zone
        elsewhere = {(slot.group, slot.replica): slot.zone for slot in slots if slot.zone != home}
        groups = snapshot.standby_groups
        at_home = (g for g in groups if any((g.name, r) not in elsewhere for r in range(g.replicas)))
        group = next(at_home, None)
        if not group or (old.standby and old.standby not in snapshot.lost):
            loop.standby_missed_at = math.inf
            return old.standby if group else ""
        used = (z for (name, _), z in elsewhere.items() if name == group.name and z not in snapshot.lost)
        if not (zone := next(used, "")):
            if not self._is_due(loop, _STANDBY):
                return old.standby
            anchors = tuple(await self._find_anchors(loop, snapshot, group))
            question = ZoneBidRequest(BidRequest(loop.stack, group, anchors=anchors))
            zone = next(
                share_out(group, await self._cross_zone.request_bids(question), Counter(), home), ("",)
            )[0]
        # If it is the home's own link that fails, zones fall silent and answer again one by one.
        now = self._clock.now()
        loop.standby_missed_at = min(now, loop.standby_missed_at) if zone else math.inf
        is_gone = now - loop.standby_missed_at >= self._timing.zone_grace_s
        return zone if is_gone or not old.standby else old.standby

    async def _followers(
        self, snapshot: ZoneSnapshot, old: ZoneAssignment, needed: set[str]
    ) -> tuple[str, ...]:
        """A zone stays a follower until it has shown that it has the newest records and runs nothing."""
        request = snapshot.request
        if everywhere := [group for group in request.stack.groups if group.everywhere]:
            zones = await self._zone_client.other_zones()
            needed |= {zone for zone in zones if any(summary.may_suit(zones[zone], g) for g in everywhere)}
        instance = self._instances[request.stack.name]
        is_moving = any(entry.record.stage is Stage.MOVING for entry in instance.bindings.values())
        idle = set() if is_moving else {z for z in snapshot.current if not snapshot.statuses[z].copies}
        busy = {*old.followers} - idle
        return tuple(sorted({*needed, *busy, *self._data_zones(request)} - {"", self._zone}))

    def _data_zones(self, request: Request) -> set[str]:
        claims = {claim for group in request.stack.groups for claim in group.claims}
        bindings = (entry.record for entry in self._instances[request.stack.name].bindings.values())
        zones = {b.zone for b in bindings if b.claim in claims and b.stage is not Stage.RELEASED}
        return zones - {"", self._zone}

    def _record(self, old: ZoneAssignment, new: ZoneAssignment) -> None:
        before = {slot: assigned.zone for slot, assigned in old.by_slot.items()}
        moved = (now for slot, now in new.by_slot.items() if before.get(slot, new.zone) != now.zone)
        for (group, zone), count in Counter((slot.group, slot.zone) for slot in moved).items():
            self._events.record("delegated", f"zone {zone} gets {count} of {new.stack}/{group}", new.stack)
