"""Asks for bids on the copies of this zone that have a reason to be elsewhere, and has hosts offer them."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fogorch.errors import InputError
from fogorch.learning.plugins import Plugin
from fogorch.records.assignments import ZoneBid, ZoneBidRequest
from fogorch.records.bids import BidRequest
from fogorch.records.tasks import Destination, MoveReason
from fogorch.rpc import calls
from fogorch.rpc.messages import MoveOrder, Query, UsageQuery
from fogorch.rpc.reports import MoveInfo, MoveReport, MoveState
from fogorch.spec.ranking import rank
from fogorch.spec.resources import Resources
from fogorch.spec.usage import to_resources
from node_agent.membership.members import Membership
from node_agent.scheduler import rebalancing
from node_agent.scheduler.copies import Copy, describe_distance
from node_agent.scheduler.cross_zone import CrossZoneScheduler
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.rebalancing import Misplaced
from node_agent.store.instances import Instances
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient

_OWED = (MoveReason.LATENCY, MoveReason.RETURN)
"""A copy that stays for all that is worth naming. For the other reasons there may be no better place."""
_SEARCHING = {MoveReason.LATENCY, MoveReason.NEARER, MoveReason.ZONE_SPREAD}
_AT_ONCE = 16


class Plan(NamedTuple):
    """`destinations` are by replica."""

    destinations: Mapping[int, Destination]
    bids: Sequence[ZoneBid]


@dataclass(eq=False, repr=False)
class MovePlanner:
    _plugin: Plugin
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient
    _planners: Planners
    _cross_zone: CrossZoneScheduler

    async def plan(
        self, planner: Planner, movable: Sequence[Misplaced], also: Collection[str] = (), *, searches: bool
    ) -> Plan:
        """Unless it `searches`, the only other zones that it asks are the copies' origins and `also`."""
        here, reasons = self._instances.zone, {reason for each in movable for reason in each.reasons}
        anchors = planner.anchors()
        if not movable or (planner.group.near and not anchors):
            return Plan({}, ())
        group, load = rebalancing.with_companions(planner), await self._load(planner, movable)
        # One more than there are copies, since their own hosts may be among the best.
        asked = BidRequest(planner.instance.name, group, len(movable) + 1, shed=load, anchors=anchors)
        searches = searches and bool(reasons & _SEARCHING) and rebalancing.may_change_zone(planner)
        named = {*also, *(zone for each in movable for zone in each.origins)}
        named = (named | {planner.instance.home} if searches else named) - {here}
        bids: list[ZoneBid] = []
        if named or searches:
            question = ZoneBidRequest(asked, tuple(sorted(named)), only=not searches)
            bids += (await self._cross_zone.request_bids(question)).bids
            unheard = sorted(named - {bid.zone for bid in bids})
            bids += [ZoneBid(zone, reason="no answer", is_silent=True) for zone in unheard]
        if reasons - {MoveReason.RETURN, MoveReason.ZONE_SPREAD}:
            bids.append(await self._cross_zone.on_ask_zone("", asked))
        return Plan(rebalancing.choose(planner, movable, bids, self._plugin), bids)

    async def start(self, planner: Planner, copy: Copy, to: Destination, *, is_by_user: bool) -> str:
        """Returns the reason if the host does not offer it."""
        task, why = copy.task, _why(planner, copy, to.reason, to.zone)
        order = MoveOrder(task.stack, task.group, task.replica, task.attempt, to, why, is_by_user)
        answer = await self._peers.try_call(copy.node, calls.OFFER, order)
        return answer.obstacle if answer else f"{copy.node} does not answer"

    async def on_plan_moves(self, caller: str, query: Query) -> MoveReport:
        return await self._report(query.stack, is_dry_run=True)

    async def on_rebalance(self, caller: str, query: Query) -> MoveReport:
        if not query.stack:  # It is by the stack's name that a provider is kept to their own.
            raise InputError("stacks are rebalanced one at a time")
        steward = rank(query.stack, self._membership.stewards(self._instances.protocol_of(query.stack)))[0]
        if steward != self._membership.me:  # Each such step is to a higher rank, so they end.
            return await self._zone_client.call_node(steward, calls.REBALANCE, query)
        return await self._report(query.stack, is_dry_run=False)

    async def _report(self, stack: str, *, is_dry_run: bool) -> MoveReport:
        instances = [self._instances.find(name) for name in ([stack] if stack else sorted(self._instances))]
        planners = [self._planners.of(each, group) for each in instances for group in each.stack.groups]
        turns = asyncio.Semaphore(_AT_ONCE)

        async def report(planner: Planner) -> MoveReport:
            async with turns:
                return await self._report_group(planner, is_dry_run=is_dry_run)

        reports = await asyncio.gather(*map(report, planners))
        silent = sorted({name for each in reports for name in each.unreachable})
        return MoveReport(tuple(move for each in reports for move in each.moves), tuple(silent))

    async def _report_group(self, planner: Planner, *, is_dry_run: bool) -> MoveReport:
        misplaced, rows = rebalancing.find_misplaced(planner), []
        obstacles = [rebalancing.obstacle(planner, each) for each in misplaced]
        movable = [m for m, why in zip(misplaced, obstacles, strict=True) if not (why or m.copy.task.shed)]
        plan = await self.plan(planner, movable, searches=True)
        for each, obstacle in zip(misplaced, obstacles, strict=True):
            copy, task, state = each.copy, each.copy.task, MoveState.PLANNED
            to = task.destination if task.shed else plan.destinations.get(task.replica)
            if not to and each.reasons[0] not in _OWED:
                continue
            if not to:
                state, obstacle = MoveState.STAYING, obstacle or _refusals(each, plan.bids)
            elif task.shed:
                state, obstacle = MoveState.STARTED, ""
            elif not is_dry_run:
                obstacle = await self.start(planner, copy, to, is_by_user=True)
                state = MoveState.FAILED if obstacle else MoveState.STARTED
            reason, services = to.reason if to else each.reasons[0], (s.service for s in task.services)
            why = _why(planner, copy, reason, to.zone if to else next(iter(each.origins), ""))
            row = MoveInfo(
                *task.slot, tuple(services), task.attempt, copy.node, self._instances.zone, state, reason, why
            )
            rows.append(
                replace(row, to_node=to.node, to_zone=to.zone, detail=obstacle)
                if to
                else replace(row, detail=obstacle)
            )
        origins = {zone for each in movable for zone in each.origins}
        spreads = any(MoveReason.ZONE_SPREAD in each.reasons for each in movable)
        silent = (bid.zone for bid in plan.bids if bid.is_silent)
        missed = (z for z in silent if z in origins or (spreads and rebalancing.is_emptier(planner, z)))
        return MoveReport(tuple(rows), tuple(f"zone {zone}" for zone in missed))

    async def _load(self, planner: Planner, movable: Sequence[Misplaced]) -> Resources:
        """The most that any copy uses now, on each axis. With no CPU, bidders would not check theirs."""
        hosts = sorted({each.copy.node for each in movable})
        reports = await self._peers.try_each(hosts, calls.READ_USAGE, UsageQuery(planner.instance.name))
        services, loads = {service.name for service in planner.group.services}, dict[int, Resources]()
        for row in (row for report in reports.values() for row in report.rows if row.service in services):
            loads[row.replica] = loads.get(row.replica, Resources()) + to_resources(row.used)
        return Resources(*map(max, zip(Resources(cpu_millis=1), Resources(), *loads.values(), strict=True)))


def _why(planner: Planner, copy: Copy, reason: MoveReason, zone: str) -> str:
    match reason:
        case MoveReason.LATENCY | MoveReason.NEARER:
            return describe_distance(copy.task, planner.group)
        case MoveReason.RETURN:
            return f"it belongs in zone {zone}"
        case MoveReason.ZONE_SPREAD:
            return f"zone {zone} has fewer replicas"
        case MoveReason.LOWER_TIER:
            return "a lower tier has room"
        case MoveReason.NODE_SPREAD:
            return f"it shares {copy.node} with another replica"


def _refusals(misplaced: Misplaced, bids: Sequence[ZoneBid]) -> str:
    is_return = misplaced.reasons[0] is MoveReason.RETURN
    asked = [bid for bid in bids if bid.zone in misplaced.origins or not is_return]
    found = (f"zone {bid.zone}: {bid.reason or 'no better node has room'}" for bid in asked[:4])
    return "; ".join(found) or "what it wants to be near has no place yet"
