"""`why` and `deploy --dry-run`. A placed slot shows the bids that its host kept, any other new ones."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace

from fogorch.errors import NotFoundError
from fogorch.records.assignments import ZoneBidRequest
from fogorch.records.bids import Bid, BidRequest, SlotAward, summarize_refusals
from fogorch.records.bindings import Stage
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot, State
from fogorch.rpc import calls
from fogorch.rpc.messages import Bids, Poll, Query
from fogorch.rpc.reports import Placement, PlacementReport
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Group, Stack
from node_agent.api.status import DISPUTED, Status
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.scoring import MAX_SLOTS_PER_BID
from node_agent.scheduler.slots import copies_by_replica, vacancies
from node_agent.scheduler.zone_scheduler import ZoneScheduler, share_out
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class Explainer:
    _zone: str
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _peers: Peers
    _bidders: Bidders
    _status: Status
    _zone_scheduler: ZoneScheduler

    async def on_explain(self, caller: str, query: Query) -> PlacementReport:
        request = self._instances.find(query.stack).record
        if request.deleted:
            raise NotFoundError(f"the stack {query.stack!r} has been removed")
        hosts = [node for node in self._zone_tasks.of(query.stack) if node in self._membership.present]
        kept = await asyncio.gather(
            *(self._peers.try_call(node, calls.READ_SLOT_AWARDS, query) for node in hosts)
        )
        slot_awards = {
            (node, slot_award.group, slot_award.replica): slot_award
            for node, reply in zip(hosts, kept, strict=True)
            for slot_award in (reply.slot_awards if reply else ())
        }
        groups = await asyncio.gather(
            *(self._explain(request, group, slot_awards) for group in request.stack.groups)
        )
        return PlacementReport(
            tuple(replace(p, zone=self._zone) for placements in groups for p in placements)
        )

    async def _explain(
        self, request: Request, group: Group, slot_awards: dict[tuple[str, str, int], SlotAward]
    ) -> list[Placement]:
        stack, first = request.stack.name, group.services[0].name
        placements: list[Placement] = []
        waiting: dict[tuple[str, str], list[int]] = {}
        for row in self._status.rows(replace(request, stack=Stack(stack, (group,)))):
            if (row.group, row.service) != (group.name, first) or row.state is State.STOPPING:
                continue
            if row.state is State.WAITING:
                home = row.node or self._home(stack, group, row.replica)
                waiting.setdefault((home, row.detail), []).append(row.replica)
            elif slot_award := slot_awards.get((row.node, group.name, row.replica)):
                summary = f"{row.node} won attempt {slot_award.attempt}"
                placements.append(_placement(group, [row.replica], row.node, summary, slot_award.bids))
            else:
                placements.append(_placement(group, [row.replica], row.node, _without_bids(group, row.node)))
        for (home, reason), replicas in waiting.items():
            anchors = Instance(self._instances, request).anchors(group, self._membership)
            bids = await self._open_bids(BidRequest(stack, group, anchors=anchors), replicas, home)
            ranked = tuple(agreement.ranked(Slot(stack, group.name, replicas[0]), bids))
            reason = reason or ("being placed" if ranked[0].scores else summarize_refusals(ranked))
            placements.append(_placement(group, replicas, "", f"waiting: {reason}", ranked))
        return placements

    async def on_preview(self, caller: str, draft: Request) -> PlacementReport:
        stack = draft.stack
        groups = await asyncio.gather(*(self._preview(draft, group) for group in stack.groups))
        placements = [placement for placements in groups for placement in placements]
        for old in (
            self._instances.requests[stack.name].record.stack.groups
            if stack.name in self._instances.requests
            else ()
        ):
            new = stack.group(old.name)
            if dropped := list(range(new.replicas if new else 0, old.replicas)):
                placements.append(_placement(old, dropped, "", "would stop"))
        return PlacementReport(tuple(placements))

    async def _preview(self, draft: Request, group: Group) -> list[Placement]:
        stack, instance = draft.stack, Instance(self._instances, draft)
        if group.everywhere:
            return await self._preview_global(stack.name, group)
        vacant = vacancies(self._instances, self._zone_tasks, self._membership, draft, group)
        slots = [vacancy.slot for vacancy in vacant if not vacancy.only]
        copies, open_replicas = (
            copies_by_replica(self._zone_tasks, stack.name, group.name),
            {slot.replica for slot in slots},
        )
        placements = []
        for replica in (replica for replica in range(group.replicas) if replica not in open_replicas):
            if (zone := instance.zone_of(group, replica)) != self._zone:
                placements.append(
                    replace(_placement(group, [replica], "", f"would stay in zone {zone}"), zone=zone)
                )
                continue
            origin = draft.origin_of(group.name, replica)
            home = self._home(stack.name, group, replica) or (origin.node if origin else "")
            held = [copy for copy in copies.get(replica, ()) if copy.node == home or not home]
            held.sort(key=lambda copy: (copy.task.stopping, copy.node not in self._membership.present))
            node, revision = (held[0].node, held[0].task.revision) if held else (home, "")
            summary = await self._foresee(stack.name, group, node, revision)
            placements.append(_placement(group, [replica], node, summary))
        if not slots:
            return placements
        bid_request = BidRequest(
            stack.name, group, len(slots), anchors=instance.anchors(group, self._membership)
        )
        if group.near and not bid_request.anchors:
            summary = f"would go near {group.near}, once its place is known"
            return [*placements, _placement(group, [slot.replica for slot in slots], "", summary)]
        if group.chooses_zone:
            placements += await self._preview_zones(instance, bid_request, slots, (self._zone,))
        bids = await self._open_bids(bid_request, [slot.replica for slot in slots])
        decided = list(agreement.decide(slots, bids))
        for slot, standing in decided:
            node = standing[0].node
            placements.append(_placement(group, [slot.replica], node, f"would start on {node}", standing))
        del slots[: len(decided)]
        placements += await self._preview_zones(instance, bid_request, slots, ())
        if left := [slot.replica for slot in slots]:
            refusals = tuple(Bid(bid.node, refusal=bid.refusal) for bid in bids if bid.refusal)
            summary = f"would wait: {summarize_refusals(refusals)}"
            if len(refusals) < len(bids):
                summary, refusals = f"not previewed: a node bids for {MAX_SLOTS_PER_BID} slots at a time", ()
            placements.append(_placement(group, left, "", summary, refusals))
        return placements

    async def _preview_zones(
        self, instance: Instance, bid_request: BidRequest, slots: list[Slot], also: tuple[str, ...]
    ) -> list[Placement]:
        """Takes those out of `slots` that other zones would get."""
        group, placements = bid_request.group, []
        may_leave = not group.claims or instance.may_bind_elsewhere(group, self._membership)
        if slots and self._records.other_zones and may_leave:
            bids = await self._zone_scheduler.request_bids(
                ZoneBidRequest(replace(bid_request, slots=len(slots)), also)
            )
            filled = set(range(group.replicas)) - {slot.replica for slot in slots}
            copies = Counter(instance.zone_of(group, replica) for replica in filled)
            for slot, (zone, node) in zip(slots[:], share_out(group, bids, copies, self._zone), strict=False):
                if zone != self._zone:
                    slots.remove(slot)
                    summary = f"would start on {node}, in zone {zone}"
                    placements.append(replace(_placement(group, [slot.replica], node, summary), zone=zone))
        return placements

    async def _foresee(self, stack: str, group: Group, node: str, revision: str) -> str:
        """What would come of a slot that has its node, and runs there in `revision` or not at all."""
        if not node and group.claims:
            return f"would wait: {DISPUTED}"
        if node and revision != group.revision:
            (bid,) = await self._bids(BidRequest(stack, group, in_place=True), node)
            if not bid.scores and group.claims:
                return f"would wait: its data is on {node}, a node {bid.refusal}"
            if not bid.scores:
                return f"would need another node: {node} is a node {bid.refusal}"
        return f"{_change(revision, group) if revision else 'would start'} on {node}"

    async def _preview_global(self, stack: str, group: Group) -> list[Placement]:
        held = {
            copy.node: copy.task for copy in copies_by_replica(self._zone_tasks, stack, group.name).get(0, ())
        }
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

    async def on_gather_bids(self, caller: str, poll: Poll) -> Bids:
        members = self._membership.members
        if poll.node and poll.node not in members:
            raise NotFoundError(f"there is no node {poll.node[:80]!r}{suggestion(poll.node, members)}")
        return Bids(tuple(await self._bids(poll.bid_request, poll.node)))

    async def _bids(self, bid_request: BidRequest, only: str = "") -> list[Bid]:
        return await self._bidders.ask(bid_request, [only] if only else sorted(self._membership.members))

    async def _open_bids(self, bid_request: BidRequest, replicas: list[int], only: str = "") -> list[Bid]:
        """As an auction of these slots would count them."""
        bids = await self._bids(
            replace(bid_request, replica=0) if bid_request.group.claims and replicas == [0] else bid_request,
            only,
        )
        judged = agreement.by_data(bid_request.stack, bid_request.group, bids)
        return list(map(judged, bids)) if judged else bids

    def _home(self, stack: str, group: Group, replica: int) -> str:
        bindings = (entry.record for entry in self._instances.bindings_for(stack, group.claims, replica))
        return next((binding.node for binding in bindings if binding.stage is not Stage.RELEASED), "")


def _placement(
    group: Group, replicas: list[int], node: str, summary: str, bids: tuple[Bid, ...] = ()
) -> Placement:
    return Placement(group.name, tuple(s.name for s in group.services), tuple(replicas), node, summary, bids)


def _change(revision: str, group: Group) -> str:
    return "would stay as it is" if revision == group.revision else "would be updated"


def _without_bids(group: Group, node: str) -> str:
    if group.everywhere:
        return f"runs on {node}, as on every node that meets its constraints"
    if group.claims:
        return f"stays on {node}, where its data is"
    return f"is on {node}, which keeps the bids and does not answer"
