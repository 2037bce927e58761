"""`why` and `deploy --dry-run`. A placed slot shows the bids that its host kept; others get new bids."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace

from fogorch.errors import NotFoundError
from fogorch.learning import calls as learning_calls
from fogorch.records.assignments import ZoneBidRequest
from fogorch.records.bids import Bid, BidRequest, SlotAward, summarize_refusals
from fogorch.records.estimates import Estimate
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot, State
from fogorch.rpc import calls
from fogorch.rpc.messages import BidQuery, Bids, Query
from fogorch.rpc.reports import Placement, PlacementReport
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Group, Stack
from node_agent.api.advice import Adviser
from node_agent.api.status import Status
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.cross_zone import CrossZoneScheduler, share_out
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.stateful import DISPUTED
from node_agent.scheduler.scoring import MAX_SLOTS_PER_BID
from node_agent.store.instances import Instance, Instances
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class Explainer:
    _zone: str
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _bidders: Bidders
    _planners: Planners
    _status: Status
    _cross_zone: CrossZoneScheduler
    _adviser: Adviser

    async def on_explain(self, caller: str, query: Query) -> PlacementReport:
        instance = self._instances.find(query.stack)
        if instance.request.deleted:
            raise NotFoundError(f"the stack {query.stack!r} has been removed")
        hosts = [node for node in instance.tasks if node in self._membership.present]
        kept, measured = await asyncio.gather(
            self._peers.try_each(hosts, calls.READ_SLOT_AWARDS, query),
            self._peers.try_each(hosts, learning_calls.READ_PROFILES, query),
        )
        awards = {(node, a.group, a.replica): a for node, reply in kept.items() for a in reply.slot_awards}
        planners = (self._planners.of(instance, group) for group in instance.stack.groups)
        groups = await asyncio.gather(*(self._explain(planner, awards) for planner in planners))

        def estimates(group: Group, node: str) -> tuple[Estimate, ...]:
            if not node:
                return self._adviser.estimates_for(instance.name, group)
            names = {service.name for service in group.services}
            return (
                tuple(e for e in measured[node].estimates if e.service in names) if node in measured else ()
            )

        return PlacementReport(
            tuple(
                replace(each, zone=self._zone, estimates=estimates(group, each.node))
                for group, placements in zip(instance.stack.groups, groups, strict=True)
                for each in placements
            )
        )

    async def on_preview(self, caller: str, draft: Request) -> PlacementReport:
        instance, stack = Instance(self._instances, draft), draft.stack
        groups = await asyncio.gather(*(self._preview(self._planners.of(instance, g)) for g in stack.groups))
        placements = [placement for placements in groups for placement in placements]
        for old in self._instances[stack.name].stack.groups if stack.name in self._instances else ():
            new = stack.group(old.name)
            if dropped := list(range(new.replicas if new else 0, old.replicas)):
                placements.append(_placement(old, dropped, "", "would stop"))
        return PlacementReport(tuple(placements))

    async def on_gather_bids(self, caller: str, query: BidQuery) -> Bids:
        members = self._membership.members
        if query.node and query.node not in members:
            raise NotFoundError(f"there is no node {query.node[:80]!r}{suggestion(query.node, members)}")
        return Bids(tuple(await self._bids(query.bid_request, query.node)))

    async def _explain(
        self, planner: Planner, awards: dict[tuple[str, str, int], SlotAward]
    ) -> list[Placement]:
        stack, group, first = planner.instance.name, planner.group, planner.group.services[0].name
        alone = Instance(self._instances, replace(planner.instance.request, stack=Stack(stack, (group,))))
        placements: list[Placement] = []
        waiting: dict[tuple[str, str], list[int]] = {}
        for row in self._status.rows(alone):
            if (row.group, row.service) != (group.name, first) or row.state is State.STOPPING:
                continue
            if row.state is State.WAITING:
                home = row.node or planner.data_node(row.replica)
                waiting.setdefault((home, row.detail), []).append(row.replica)
            elif award := awards.get((row.node, group.name, row.replica)):
                summary = f"{row.node} won attempt {award.attempt}"
                placements.append(_placement(group, [row.replica], row.node, summary, award.bids))
            else:
                placements.append(_placement(group, [row.replica], row.node, planner.why_on(row.node)))
            if row.is_too_far:
                placements[-1] = replace(placements[-1], summary=f"{placements[-1].summary}; {row.detail}")
        for (home, reason), replicas in waiting.items():
            bids = await self._open_bids(BidRequest(stack, group, anchors=planner.anchors()), replicas, home)
            ranked = tuple(agreement.ranked(Slot(stack, group.name, replicas[0]), bids))
            reason = reason or ("being placed" if ranked[0].scores else summarize_refusals(ranked))
            placements.append(_placement(group, replicas, "", f"waiting: {reason}", ranked))
        return placements

    async def _preview(self, planner: Planner) -> list[Placement]:
        draft, stack, group = planner.instance.request, planner.instance.stack, planner.group
        if not planner.is_auctioned:
            return await self._preview_global(planner)
        slots = [vacancy.slot for vacancy in planner.vacancies() if not vacancy.only]
        copies, open_replicas = planner.copies(), {slot.replica for slot in slots}
        placements = []
        for replica in (replica for replica in range(group.replicas) if replica not in open_replicas):
            if (zone := planner.zone_of(replica)) != self._zone:
                placements.append(_placement(group, [replica], "", f"would stay in zone {zone}", zone=zone))
                continue
            origin = draft.origin_of(group.name, replica)
            home = planner.data_node(replica) or (origin.node if origin else "")
            held = [copy for copy in copies.get(replica, ()) if copy.node == home or not home]
            held.sort(key=lambda copy: (copy.task.stopping, copy.node not in self._membership.present))
            node, revision = (held[0].node, held[0].task.revision) if held else (home, "")
            summary = await self._preview_in_place(planner, node, revision)
            placements.append(_placement(group, [replica], node, summary))
        if not slots:
            return placements
        asked = BidRequest(stack.name, group, len(slots), anchors=planner.anchors())
        if group.near and not asked.anchors:
            summary = f"would go near {group.near}, once its place is known"
            return [*placements, _placement(group, [slot.replica for slot in slots], "", summary)]
        if group.chooses_zone:
            placements += await self._preview_zones(planner, asked, slots, (self._zone,))
        bids = await self._open_bids(asked, [slot.replica for slot in slots])
        decided = list(agreement.decide(slots, bids))
        for slot, standing in decided:
            node = standing[0].node
            placements.append(_placement(group, [slot.replica], node, f"would start on {node}", standing))
        del slots[: len(decided)]
        placements += await self._preview_zones(planner, asked, slots, ())
        if left := [slot.replica for slot in slots]:
            refusals = tuple(Bid(bid.node, refusal=bid.refusal) for bid in bids if bid.refusal)
            summary = f"would wait: {summarize_refusals(refusals)}"
            if len(refusals) < len(bids):
                summary, refusals = f"not previewed: a node bids for {MAX_SLOTS_PER_BID} slots at a time", ()
            placements.append(_placement(group, left, "", summary, refusals))
        return placements

    async def _preview_zones(
        self, planner: Planner, asked: BidRequest, slots: list[Slot], also: tuple[str, ...]
    ) -> list[Placement]:
        """Previews the slots that other zones would get, and removes them from `slots`."""
        group, placements = asked.group, []
        if slots and planner.may_leave_zone:
            question = ZoneBidRequest(replace(asked, slots=len(slots)), also)
            bids = await self._cross_zone.request_bids(question)
            filled = set(range(group.replicas)) - {slot.replica for slot in slots}
            copies = Counter(planner.zone_of(replica) for replica in filled)
            for slot, (zone, node) in zip(slots[:], share_out(group, bids, copies, self._zone), strict=False):
                if zone != self._zone:
                    slots.remove(slot)
                    summary = f"would start on {node}, in zone {zone}"
                    placements.append(_placement(group, [slot.replica], node, summary, zone=zone))
        return placements

    async def _preview_in_place(self, planner: Planner, node: str, revision: str) -> str:
        """Says what would happen to a slot that has its node. `revision` is empty if it does not run."""
        group, has_data = planner.group, planner.binds_data
        if not node and has_data:
            return f"would wait: {DISPUTED}"
        if node and revision != group.revision:
            (bid,) = await self._bids(BidRequest(planner.instance.name, group, in_place=True), node)
            if not bid.scores:
                outcome = "would wait" if has_data else "would need another node"
                return f"{outcome}: {planner.why_refused(node, str(bid.refusal))}"
        return f"{_change(revision, group) if revision else 'would start'} on {node}"

    async def _preview_global(self, planner: Planner) -> list[Placement]:
        stack, group = planner.instance.name, planner.group
        held = {copy.node: copy.task for copy in planner.copies().get(0, ())}
        placements = []
        for bid in await self._bids(BidRequest(stack, group)):
            if bid.node in held:
                node, summary = bid.node, f"{_change(held[bid.node].revision, group)} on {bid.node}"
            elif bid.scores:
                node, summary = bid.node, f"would start on {bid.node}"
            else:
                node, summary = "", f"would not start on {bid.node}, a node {bid.refusal}"
            placements.append(_placement(group, [0], node, summary))
        return placements

    async def _bids(self, asked: BidRequest, only: str = "") -> list[Bid]:
        return await self._bidders.ask(asked, [only] if only else sorted(self._membership.members))

    async def _open_bids(self, asked: BidRequest, replicas: list[int], only: str = "") -> list[Bid]:
        """Returns the bids as an auction of these slots would count them."""
        is_first_with_data = asked.group.claims and replicas == [0]
        bids = await self._bids(replace(asked, replica=0) if is_first_with_data else asked, only)
        judged = agreement.by_data(asked.stack, asked.group, bids)
        return list(map(judged, bids)) if judged else bids


def _placement(
    group: Group, replicas: list[int], node: str, summary: str, bids: tuple[Bid, ...] = (), zone: str = ""
) -> Placement:
    services = tuple(service.name for service in group.services)
    return Placement(group.name, services, tuple(replicas), node, summary, bids, zone)


def _change(revision: str, group: Group) -> str:
    return "would stay as it is" if revision == group.revision else "would be updated"
