"""Makes any node answer for the whole fleet: it sends each call where it belongs, and merges the answers.

A call about one stack goes to its home, which asks its followers. With one zone, all of this is a local call.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fogorch.errors import NotFoundError, UnreachableError
from fogorch.records.backups import BackupPage
from fogorch.records.invitations import Invitation
from fogorch.records.members import ControllerRecord, Liveness, NodeLabels
from fogorch.records.requests import Request
from fogorch.records.taints import TaintOrder
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import BidQuery, Bids, LearningEndpoints, News, Query, StackRecords, Stored, Wanted
from fogorch.rpc.reports import PlacementReport
from fogorch.spec.names import suggestion
from node_agent.api import merging
from node_agent.api.signers import Signers
from node_agent.gossip.broadcast import PAGE_BYTES
from node_agent.membership.members import Membership
from node_agent.scheduler.planners import Planners
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator

_SLOW = 10
"""In call timeouts. It is for a zone that has to ask others in turn."""

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(eq=False, repr=False)
class FleetApi:
    _me: str
    _zone: str
    _timing: Timing
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient
    _homes: HomeLocator
    _signers: Signers
    _planners: Planners

    async def on_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        if not getattr(query, "stack", ""):
            zones = list(await self._zone_client.other_zones())
            own, others = await asyncio.gather(
                self._zone_client.call(self._zone, call, query), self._ask(zones, call, query)
            )
            return merging.merge(
                call, replace(others, replies=dict(sorted({self._zone: own, **others.replies}.items())))
            )
        home, silent = await self._homes.home_of(query.stack)
        home = home or getattr(query, "zone", "")  # The user may know what this zone has yet to hear.
        if not home and silent:
            raise UnreachableError(
                f"zone {silent[0]} does not answer, and no other knows a stack {query.stack[:80]!r}"
            )
        try:
            return await self._call(home, call, query, for_stack=True)
        except UnreachableError:
            if query.stack not in self._instances:
                raise
            return await self.gather(call, caller, query)  # A follower knows much without its home.

    async def gather(self, call: Call[Any, R], caller: str, query: Any) -> R:
        instance = self._instances.find(query.stack)
        planners = [self._planners.of(instance, group) for group in instance.stack.groups]
        own = await self._zone_client.call(self._zone, call, query)
        answers = await self._ask(
            sorted({instance.home, *instance.assignment.followers} - {self._zone}), call, query
        )
        return merging.merge(
            call, merging.Answers({self._zone: own, **answers.replies}, answers.silent, instance, planners)
        )

    async def _ask(self, zones: list[str], call: Call[Any, R], query: Any) -> merging.Answers[R]:
        slow_s = (
            _SLOW * self._timing.call_timeout_s
            if getattr(query, "over_s", 0) or call in (calls.EXPLAIN, calls.CUT_OFF)
            else 0
        )
        return merging.Answers(*await self._zone_client.ask_each(zones, call, query, slow_s))

    async def _call(self, zone: str, call: Call[Q, R], argument: Q, *, for_stack: bool = False) -> R:
        slow_s = _SLOW * self._timing.call_timeout_s
        return await self._zone_client.call(zone or self._zone, call, argument, slow_s, for_stack=for_stack)

    async def on_submit(self, caller: str, news: News) -> Stored:
        match news.records and self._records.verify(news.records[0]).record:
            case Request(home=zone) | TaintOrder(zone=zone) | NodeLabels(zone=zone):
                return await self._call(zone, calls.SUBMIT, news)
            case Invitation(withdrawn=is_withdrawal):
                stored, silent = await self._zone_client.ask_each(
                    await self._signers.zones(), calls.SUBMIT, news
                )
                if silent and (is_withdrawal or not stored):
                    raise NotFoundError(
                        f"the signers of zone {silent[0]} have not heard of this; try again later"
                    )
                return Stored(sum(each.copies for each in stored.values()), superseded=False)
        return await self._call("", calls.SUBMIT, news)

    async def on_page(self, call: Call[BackupPage, Any], caller: str, page: BackupPage) -> Any:
        return await self._zone_client.call(page.zone, call, page, self._peers.timeout_s(PAGE_BYTES))

    async def on_look_up(self, caller: str, query: Query) -> StackRecords:
        home, silent = await self._homes.home_of(query.stack)
        if not home and query.zone not in ("", self._zone):
            zones = [self._zone, *await self._zone_client.other_zones()]
            if query.zone not in zones:
                raise NotFoundError(f"there is no zone {query.zone[:80]!r}{suggestion(query.zone, zones)}")
        try:
            found = await self._call(home or query.zone, calls.LOOK_UP, query)
        except UnreachableError as error:
            raise UnreachableError(f"{error}, and it is the home of {query.stack}") from None
        return found if found.request else replace(found, unreachable=silent)

    async def on_find(self, caller: str, wanted: Wanted) -> News:
        return await self._call(wanted.zone, calls.FIND, wanted)

    async def on_preview(self, caller: str, draft: Request) -> PlacementReport:
        return await self._call(draft.home, calls.PREVIEW, draft)

    async def on_gather_bids(self, caller: str, poll: BidQuery) -> Bids:
        return await self._call(poll.zone, calls.GATHER_BIDS, poll)

    async def on_direct_anywhere(self, caller: str, query: Query) -> LearningEndpoints:
        return await self._call(query.zone, calls.DIRECT, query)

    async def on_direct(self, caller: str, _: Query) -> LearningEndpoints:
        alive = (
            node for node in self._membership.gateways if self._membership.state_of(node) is Liveness.ALIVE
        )
        records = tuple(entry.signed for entry in self._records.all(ControllerRecord))
        return LearningEndpoints(records, self._peers.find(next(alive, self._me)).address)
