"""Makes any node answer for the whole fleet: it sends each call where it belongs, and merges the answers.

A call about one stack goes to its home, which asks its followers. With one zone, all of this is a local call.
"""

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fogorch.core import calls
from fogorch.core.calls import Call
from fogorch.core.errors import NotFoundError, UnreachableError
from fogorch.core.messages import Bids, News, Poll, Query, StackRecords, Stored, Wanted
from fogorch.core.names import suggestion
from fogorch.core.reports import PlacementReport
from fogorch.core.requests import Request
from fogorch.core.taints import TaintOrder
from fogorch.core.tokens import Invitation
from node_agent.cluster.knowledge import Knowledge
from node_agent.control import merging
from node_agent.control.status import find_request
from node_agent.fleet.border import Border
from node_agent.fleet.registry import Registry
from node_agent.plan.territory import Territory

_SLOW = 10
"""In call timeouts. It is for a zone that has to ask others in turn."""

Q = TypeVar("Q")
R = TypeVar("R")


class FrontDesk:
    def __init__(self, knowledge: Knowledge, border: Border, registry: Registry) -> None:
        self._k = knowledge
        self._border = border
        self._registry = registry
        for call in merging.MERGES:
            knowledge.router.add(call, partial(self._on_report, call))
            border.for_stack[call] = partial(self._gather, call)
        knowledge.router.add(calls.SUBMIT, self._on_submit)
        knowledge.router.add(calls.LOOK_UP, self._on_look_up)
        knowledge.router.add(calls.FIND, self._on_find)
        knowledge.router.add(calls.PREVIEW, self._on_preview)
        knowledge.router.add(calls.GATHER_BIDS, self._on_gather_bids)

    async def _on_report(self, call: Call[Any, R], caller: str, query: Any) -> R:
        k = self._k
        if not getattr(query, "stack", ""):
            zones = [k.zone, *await self._border.other_zones()]
            return merging.merge(call, await self._ask(zones, call, query))
        home, silent = await self._registry.home_of(query.stack)
        if not home and silent:
            raise UnreachableError(
                f"zone {silent[0]} does not answer, and no other knows a stack {query.stack[:80]!r}"
            )
        try:
            return await self._call(home, call, query, whole=True)
        except UnreachableError:
            if query.stack not in k.ledger.requests:
                raise
            return await self._gather(call, caller, query)  # A follower knows much without its home.

    async def _gather(self, call: Call[Any, R], caller: str, query: Any) -> R:
        k, request = self._k, find_request(self._k, query.stack)
        territory = Territory(k.ledger, request.record)
        own = await self._border.call(k.zone, call, query)
        answers = await self._ask(
            sorted({request.record.home, *territory.allotment.followers} - {k.zone}), call, query
        )
        return merging.merge(
            call, merging.Answers({k.zone: own, **answers.replies}, answers.silent, request, territory)
        )

    async def _ask(self, zones: list[str], call: Call[Any, R], query: Any) -> merging.Answers[R]:
        slow_s = (
            _SLOW * self._k.timing.call_timeout_s
            if getattr(query, "over_s", 0) or call is calls.EXPLAIN
            else 0
        )
        return merging.Answers(*await self._border.ask_each(zones, call, query, slow_s))

    async def _call(self, zone: str, call: Call[Q, R], argument: Q, *, whole: bool = False) -> R:
        slow_s = _SLOW * self._k.timing.call_timeout_s
        return await self._border.call(zone or self._k.zone, call, argument, slow_s, whole=whole)

    async def _on_submit(self, caller: str, news: News) -> Stored:
        k, zone = self._k, ""
        match news.records and k.ledger.verify(news.records[0]).record:
            case Request(home=zone) | TaintOrder(zone=zone):
                pass
            case Invitation() if not any(member.identity.signer for member in k.membership.members.values()):
                cards = await self._border.other_zones()
                zone = next((name for name in sorted(cards) if cards[name].has_signer), "")
        return await self._call(zone, calls.SUBMIT, news)

    async def _on_look_up(self, caller: str, query: Query) -> StackRecords:
        home, silent = await self._registry.home_of(query.stack)
        if not home and query.zone not in ("", self._k.zone):
            zones = [self._k.zone, *await self._border.other_zones()]
            if query.zone not in zones:
                raise NotFoundError(f"there is no zone {query.zone[:80]!r}{suggestion(query.zone, zones)}")
        try:
            found = await self._call(home or query.zone, calls.LOOK_UP, query)
        except UnreachableError as error:
            raise UnreachableError(f"{error}, and it is the home of {query.stack}") from None
        return found if found.request else replace(found, silent=silent)

    async def _on_find(self, caller: str, wanted: Wanted) -> News:
        return await self._call(wanted.zone, calls.FIND, wanted)

    async def _on_preview(self, caller: str, draft: Request) -> PlacementReport:
        return await self._call(draft.home, calls.PREVIEW, draft)

    async def _on_gather_bids(self, caller: str, poll: Poll) -> Bids:
        return await self._call(poll.zone, calls.GATHER_BIDS, poll)
