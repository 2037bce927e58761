"""A stack's steward at home posts slots to other zones, and keeps those zones up to date.

A posting is on the steward's disk before any zone hears of it. Two stewards of a split home may post one slot
to two zones. Their allotments then order like any record, and the zone that lost stops its copy when it next
pulls. Slots with data are never posted: their binder alone chooses a zone for them, once.
"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from fogorch.errors import StoreError
from fogorch.records.assignments import Allotment, Anchors, Enquiry, Posting, Progress
from fogorch.records.bids import MAX_ANCHORS, Tender
from fogorch.records.bindings import Stage
from fogorch.records.requests import Request
from fogorch.spec.stack import Group
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.instance import Territory
from node_agent.scheduler.loops import Liaison, Liaisons
from node_agent.scheduler.status_exchange import Dossiers
from node_agent.scheduler.steward import Steward
from node_agent.scheduler.zone_scheduler import Brokerage, explain, share_out
from node_agent.scheduler.zone_snapshot import Survey
from node_agent.task_table.removed_services import Departures
from node_agent.zones import summary
from node_agent.zones.client import Border

_MAX_BACKOFF = 64
_STANDBY = ""


class Delegator:
    def __init__(
        self,
        knowledge: Knowledge,
        steward: Steward,
        border: Border,
        brokerage: Brokerage,
        dossiers: Dossiers,
        departures: Departures,
    ) -> None:
        self._k = knowledge
        self._steward = steward
        self._border = border
        self._brokerage = brokerage
        self._dossiers = dossiers
        self._departures = departures
        self._liaisons = Liaisons(knowledge, dossiers, self._is_needed, self._tend)
        steward.on_review.append(self._liaisons.review)

    def _is_needed(self, stack: str) -> bool:
        k, request = self._k, self._k.ledger.requests[stack].record
        if not k.ledger.other_zones or request.home != k.zone or not self._steward.is_in_charge(stack):
            return False
        allotment = Territory(k.ledger, request).allotment
        return (
            bool(allotment.followers or allotment.unaware_of(request.purge) or self._data_zones(request))
            or any(g.chooses_zone or g.everywhere or g.outlives_zone for g in request.stack.groups)
            or any(move.zone not in ("", k.zone) for move in request.moves)
            or self._steward.is_stuck(stack)
        )

    async def _tend(self, liaison: Liaison) -> bool:
        k, stack = self._k, liaison.stack
        request = k.ledger.requests[stack].record
        old, digest = Territory(k.ledger, request).allotment, self._dossiers.digest(stack)
        survey = await self._survey(liaison, request, old)
        postings: list[Posting] = []
        anchors: dict[str, Anchors] = {}
        for group in request.stack.groups:
            hosts = await self._find_anchors(liaison, survey, group)
            if hosts and group.near and not group.near.address:
                anchors[group.name] = Anchors(tuple(hosts))
            if not group.claims and not group.everywhere and not group.is_fenced:
                postings += await self._post(liaison, survey, group, old, hosts)
        standby = await self._choose_standby(liaison, survey, old, postings)
        needed = {standby, *(z for p in postings for z in (p.zone, p.former))}
        followers = await self._followers(survey, old, needed)
        progress = self._progress(survey, old) if followers else ()
        new = Allotment(stack, k.zone, old.epoch, tuple(postings), followers, standby, anchors, progress)
        heard = {**old.let_go, **dict.fromkeys(survey.current, request.purge)}
        new = replace(new, let_go={z: heard[z] for z in sorted(heard.keys() - {k.zone, *followers})})
        # An enquiry can take seconds, in which a slot's zone may have found room or come back after all.
        if new.postings != old.postings and not survey.agrees_with(await self._survey(liaison, request, old)):
            return True
        if self._dossiers.digest(stack) != digest:
            return True  # It was decided on records that have since changed.
        if new != old:
            with suppress(StoreError):
                await k.ledger.promise([replace(new, epoch=old.epoch + 1)])
                self._record(old, new)
                return True
        return False

    def _progress(self, survey: Survey, old: Allotment) -> tuple[Progress, ...]:
        if not survey.request.deleted:
            return tuple(survey.progress(old.progress))
        tasks, holds_up = survey.tasks, self._departures.holds_up
        return tuple(each for each in old.progress if any(holds_up(task, each.service) for task in tasks))

    async def _survey(self, liaison: Liaison, request: Request, allotment: Allotment) -> Survey:
        zones = (*allotment.followers, *allotment.unaware_of(request.purge))
        current, lost = await self._liaisons.confer(liaison, zones)
        dossiers = liaison.dossiers | {self._k.zone: self._dossiers.own(liaison.stack)}
        return Survey(request, dossiers, [self._k.zone, *current], lost)

    async def _post(
        self, liaison: Liaison, survey: Survey, group: Group, old: Allotment, hosts: dict[str, str]
    ) -> list[Posting]:
        home, postings, wanting = self._k.zone, {}, []
        for replica in range(group.replicas):
            posting = old.by_slot.get((group.name, replica))
            if not posting and group.chooses_zone and not survey.copies(home, group.name, replica):
                wanting.append(Posting(group.name, replica, ""))
                continue
            posting = postings[replica] = survey.settle(group, posting or Posting(group.name, replica, home))
            if survey.needs_zone(group, posting):
                wanting.append(posting)
        note = (liaison.stack, group.name)
        if not wanting:
            self._steward.notes.pop(note, None)
            liaison.enquiries.pop(group.name, None)
        elif (hosts or not group.near) and self._is_due(liaison, group.name):
            copies = Counter(p.zone for p in postings.values()) - Counter(p.zone for p in wanting)
            tender = Tender(liaison.stack, group, len(wanting), anchors=tuple(hosts))
            also = {*hosts.values(), *(copies if group.spreads else ())}
            also.update(zone for name in group.beside for zone in survey.hosts_of(name).values())
            if group.chooses_zone or any(posting.zone != home for posting in wanting):
                also.add(home)
            bids = await self._brokerage.enquire(Enquiry(tender, tuple(sorted(also - {"", *survey.lost}))))
            found = [
                zone for _, (zone, _) in zip(wanting, share_out(group, bids, copies, home), strict=False)
            ]
            # A new slot that fits nowhere waits at home, whose own refusals then show.
            for posting, zone in zip(wanting, found + [""] * len(wanting), strict=False):
                if (zone := zone or posting.zone or home) != posting.zone:
                    postings[posting.replica] = survey.reposted(posting, zone)
            self._steward.notes[note] = explain(bids, home)
        plain = (Posting(group.name, replica, home) for replica in sorted(postings))
        return [postings[p.replica] for p in plain if group.chooses_zone or postings[p.replica] != p]

    def _is_due(self, liaison: Liaison, group: str) -> bool:
        """Counts as an enquiry, after which the next has to wait longer."""
        now, (due_at, count) = self._k.clock.now(), liaison.enquiries.get(group, (-math.inf, 0))
        if now >= due_at:
            liaison.enquiries[group] = (now + min(2**count, _MAX_BACKOFF) * self._k.timing.retry_s, count + 1)
        return now >= due_at

    async def _find_anchors(self, liaison: Liaison, survey: Survey, group: Group) -> dict[str, str]:
        """Their zones, by address. That of a bare address is not known."""
        near = group.near
        if not near or near.address:
            return {near.address: ""} if near else {}
        if target := survey.request.stack.group_of(near.service):
            return dict(list(survey.hosts_of(target.name).items())[:MAX_ANCHORS])
        zone, address = await self._find_node(liaison, near.node)
        return {address: zone} if zone else {}

    async def _find_node(self, liaison: Liaison, node: str) -> tuple[str, str]:
        k = self._k
        asked_at, zone, address = liaison.nodes.get(node, (-math.inf, "", ""))
        if k.clock.now() - asked_at > k.timing.retry_s * (_MAX_BACKOFF**2 if zone else _MAX_BACKOFF / 8):
            if zone_record := await self._border.find_node(node):
                zone, address = zone_record.author.zone, zone_record.record.address
            liaison.nodes[node] = (k.clock.now(), zone, address)
        return zone, address

    async def _choose_standby(
        self, liaison: Liaison, survey: Survey, old: Allotment, postings: list[Posting]
    ) -> str:
        """The zone that runs the home's slots while the home is lost: a follower if there is one."""
        home = self._k.zone
        elsewhere = {(p.group, p.replica): p.zone for p in postings if p.zone != home}
        groups = (group for group in survey.request.stack.groups if group.outlives_zone and not group.claims)
        group = next(
            (g for g in groups if any((g.name, r) not in elsewhere for r in range(g.replicas))), None
        )
        if not group or (old.standby and old.standby not in survey.lost):
            return old.standby if group else ""
        used = (
            zone for (name, _), zone in elsewhere.items() if name == group.name and zone not in survey.lost
        )
        if (zone := next(used, "")) or not self._is_due(liaison, _STANDBY):
            return zone or old.standby
        anchors = tuple(await self._find_anchors(liaison, survey, group))
        bids = await self._brokerage.enquire(Enquiry(Tender(liaison.stack, group, anchors=anchors)))
        return next(share_out(group, bids, Counter(), home), (old.standby,))[0]

    async def _followers(self, survey: Survey, old: Allotment, needed: set[str]) -> tuple[str, ...]:
        """A zone is let go only once it has shown that it knows the newest records, and runs nothing."""
        request = survey.request
        if everywhere := [group for group in request.stack.groups if group.everywhere]:
            zone_records = await self._border.other_zones()
            needed |= {
                zone
                for zone in zone_records
                if any(summary.may_suit(zone_records[zone], g) for g in everywhere)
            }
        bindings = self._k.ledger.bindings_of(request.stack.name).values()
        is_moving = any(entry.record.stage is Stage.MOVING for entry in bindings)
        busy = (z for z in old.followers if is_moving or z not in survey.current or survey.dossiers[z].copies)
        return tuple(sorted({*needed, *busy, *self._data_zones(request)} - {"", self._k.zone}))

    def _data_zones(self, request: Request) -> set[str]:
        claims = {claim for group in request.stack.groups for claim in group.claims}
        bindings = (entry.record for entry in self._k.ledger.bindings_of(request.stack.name).values())
        return {b.zone for b in bindings if b.claim in claims and b.stage is not Stage.RELEASED} - {
            "",
            self._k.zone,
        }

    def _record(self, old: Allotment, new: Allotment) -> None:
        before = {slot: posting.zone for slot, posting in old.by_slot.items()}
        moved = Counter(
            (p.group, p.zone) for slot, p in new.by_slot.items() if before.get(slot, new.zone) != p.zone
        )
        for (group, zone), count in moved.items():
            self._k.events.record("delegated", f"zone {zone} gets {count} of {new.stack}/{group}", new.stack)
