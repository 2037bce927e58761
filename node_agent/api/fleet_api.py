"""Makes any node answer for the whole fleet: it sends each call where it belongs, and merges the answers.

A call about one stack goes to its home, which asks its followers. With one zone, all of this is a local call.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fogorch.errors import NotFoundError, UnreachableError
from fogorch.records.backups import Page
from fogorch.records.invitations import Invitation
from fogorch.records.members import ControllerRecord, Liveness, NodeLabels
from fogorch.records.requests import Request
from fogorch.records.taints import TaintOrder
from fogorch.rpc import calls
from fogorch.rpc.calls import Call
from fogorch.rpc.messages import Bids, Directions, News, Poll, Query, StackRecords, Stored, Wanted
from fogorch.rpc.reports import PlacementReport
from fogorch.spec.names import suggestion
from node_agent.api import merging
from node_agent.api.provider_filter import screen
from node_agent.api.signers import Signers
from node_agent.api.status import find_request
from node_agent.gossip.broadcast import PAGE_BYTES, transfer_timeout_s
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.instance import Instance
from node_agent.zones.client import ZoneClient
from node_agent.zones.homes import HomeLocator

_SLOW = 10
"""In call timeouts. It is for a zone that has to ask others in turn."""

Q = TypeVar("Q")
R = TypeVar("R")


class FleetApi:
    def __init__(
        self, knowledge: Knowledge, zone_client: ZoneClient, homes: HomeLocator, signers: Signers
    ) -> None:
        self._signers = signers
        self._k = knowledge
        self._zone_client = zone_client
        self._homes = homes
        on_report, gather = self._on_report, self._gather  # Bound once, to spare a simulated node's memory.
        for call in merging.MERGES:
            knowledge.router.add(call, partial(on_report, call))
            zone_client.for_stack[call] = partial(gather, call)
        knowledge.router.add(calls.SUBMIT, self._on_submit)
        knowledge.router.add(calls.LOOK_UP, self._on_look_up)
        knowledge.router.add(calls.FIND, self._on_find)
        knowledge.router.add(calls.DUMP, partial(self._on_page, calls.DUMP))
        knowledge.router.add(calls.RESTORE, partial(self._on_page, calls.RESTORE))
        knowledge.router.screen = screen
        knowledge.router.add(calls.DIRECT, lambda _, query: self._call(query.zone, calls.DIRECT, query))
        knowledge.for_zone.add(calls.DIRECT, self._on_direct)
        knowledge.router.add(calls.PREVIEW, self._on_preview)
        knowledge.router.add(calls.GATHER_BIDS, self._on_gather_bids)

    async def _on_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        k = self._k
        if not getattr(query, "stack", ""):
            zones = list(await self._zone_client.other_zones())
            own, others = await asyncio.gather(
                self._zone_client.call(k.zone, call, query), self._ask(zones, call, query)
            )
            return merging.merge(
                call, replace(others, replies=dict(sorted({k.zone: own, **others.replies}.items())))
            )
        home, silent = await self._homes.home_of(query.stack)
        home = home or getattr(query, "zone", "")  # The user may know what this zone has yet to hear.
        if not home and silent:
            raise UnreachableError(
                f"zone {silent[0]} does not answer, and no other knows a stack {query.stack[:80]!r}"
            )
        try:
            return await self._call(home, call, query, whole=True)
        except UnreachableError:
            if query.stack not in k.records.requests:
                raise
            return await self._gather(call, caller, query)  # A follower knows much without its home.

    async def _gather(self, call: Call[Any, R], caller: str, query: Any) -> R:
        k, request = self._k, find_request(self._k, query.stack)
        instance = Instance(k.records, request.record)
        own = await self._zone_client.call(k.zone, call, query)
        answers = await self._ask(
            sorted({request.record.home, *instance.assignment.followers} - {k.zone}), call, query
        )
        return merging.merge(
            call, merging.Answers({k.zone: own, **answers.replies}, answers.silent, request, instance)
        )

    async def _ask(self, zones: list[str], call: Call[Any, R], query: Any) -> merging.Answers[R]:
        slow_s = (
            _SLOW * self._k.timing.call_timeout_s
            if getattr(query, "over_s", 0) or call in (calls.EXPLAIN, calls.CUT_OFF)
            else 0
        )
        return merging.Answers(*await self._zone_client.ask_each(zones, call, query, slow_s))

    async def _call(self, zone: str, call: Call[Q, R], argument: Q, *, whole: bool = False) -> R:
        slow_s = _SLOW * self._k.timing.call_timeout_s
        return await self._zone_client.call(zone or self._k.zone, call, argument, slow_s, whole=whole)

    async def _on_submit(self, caller: str, news: News) -> Stored:
        match news.records and self._k.records.verify(news.records[0]).record:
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

    async def _on_page(self, call: Call[Page, Any], caller: str, page: Page) -> Any:
        return await self._zone_client.call(page.zone, call, page, transfer_timeout_s(self._k, PAGE_BYTES))

    async def _on_look_up(self, caller: str, query: Query) -> StackRecords:
        home, silent = await self._homes.home_of(query.stack)
        if not home and query.zone not in ("", self._k.zone):
            zones = [self._k.zone, *await self._zone_client.other_zones()]
            if query.zone not in zones:
                raise NotFoundError(f"there is no zone {query.zone[:80]!r}{suggestion(query.zone, zones)}")
        try:
            found = await self._call(home or query.zone, calls.LOOK_UP, query)
        except UnreachableError as error:
            raise UnreachableError(f"{error}, and it is the home of {query.stack}") from None
        return found if found.request else replace(found, unreachable=silent)

    async def _on_find(self, caller: str, wanted: Wanted) -> News:
        return await self._call(wanted.zone, calls.FIND, wanted)

    async def _on_preview(self, caller: str, draft: Request) -> PlacementReport:
        return await self._call(draft.home, calls.PREVIEW, draft)

    async def _on_gather_bids(self, caller: str, poll: Poll) -> Bids:
        return await self._call(poll.zone, calls.GATHER_BIDS, poll)

    async def _on_direct(self, caller: str, _: Query) -> Directions:
        k = self._k
        alive = (node for node in k.membership.gateways if k.membership.state_of(node) is Liveness.ALIVE)
        records = tuple(entry.signed for entry in k.records.all(ControllerRecord))
        return Directions(records, k.peer(next(alive, k.me)).address)
