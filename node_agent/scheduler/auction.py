"""One auction: ask for bids, award the slots, and go on to the next best when a winner declines.

Bids reserve nothing, so an auction can be abandoned at any point, and two can run at once. The worst that
follows is a second copy of a `replace` slot, which the hosts sort out. A slot with data is awarded only after
its binding is on the binder's disk, and never awarded elsewhere just because the winner was silent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from fogorch.records.bids import Bid, BidRequest, SlotAward
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Vacancy

_MAX_ROUNDS = 64


@dataclass(eq=False, repr=False)
class Auction:
    """`vacant` is asked anew after every wait, since any answer may show that a slot is taken already."""

    _bidders: Bidders
    _planner: Planner
    _vacant: Callable[[], list[Vacancy]]
    _send_award: Callable[[str, list[SlotAward], int], Awaitable[Bid]]

    def __post_init__(self) -> None:
        self._stack, self._group = self._planner.instance.name, self._planner.group
        self._anchors = self._planner.anchors()
        self._bids: dict[str, Bid] = {}
        self.by_data: Callable[[Bid], Bid] | None = None
        """It is set if nodes have data of the first replica, as from a Compose project of the same name."""

    async def run(self, candidates: Sequence[str]) -> list[Bid]:
        """Returns the last bids, which say why if a slot is still vacant."""
        asked = BidRequest(self._stack, self._group, len(self._vacant()), anchors=self._anchors)
        unasked = self._bidders.shortlist(asked, candidates)
        if self._planner.binds_data and self._is_first_vacant():
            asked, unasked = replace(asked, replica=0), list(candidates)
        for _ in range(_MAX_ROUNDS):
            if unasked and (vacant := self._vacant()):
                asked = replace(asked, slots=_depth(len(vacant), len(unasked)), shed=vacant[0].shed)
                bids = await self._bidders.ask(asked, unasked, patient=True)
                self._bids |= {bid.node: bid for bid in bids}
                self.by_data = self.by_data or agreement.by_data(self._stack, self._group, bids)
            vacant = self._vacant()
            if not vacant:
                break
            unasked = [node for node in candidates if node not in self._bids]
            if awards := self._decide(vacant, may_settle=not unasked):
                depth = _depth(len(vacant), sum(bool(bid.scores) for bid in self._bids.values()))
                await asyncio.gather(*(self._award(node, slots, depth) for node, slots in awards.items()))
                unasked = []
            elif not unasked:
                break
        return self._standing()

    def _is_first_vacant(self) -> bool:
        return any(vacancy.slot.replica == 0 for vacancy in self._vacant())

    def _standing(self) -> list[Bid]:
        bids = self._bids.values()
        return list(map(self.by_data, bids) if self.by_data and self._is_first_vacant() else bids)

    def _decide(self, vacant: list[Vacancy], *, may_settle: bool) -> dict[str, list[SlotAward]]:
        """It settles for a tainted winner only once every node has been asked."""
        if self.by_data and self._is_first_vacant():
            vacant = vacant[:1]
        vacancies = {vacancy.slot: vacancy for vacancy in vacant}
        awards: dict[str, list[SlotAward]] = {}
        for slot, bids in agreement.decide(vacancies, self._standing()):
            if bids[0].scores[0].taints and not may_settle:
                break
            vacancy = vacancies[slot]
            slot_award = SlotAward(
                slot.group, slot.replica, vacancy.attempt, bids, vacancy.shed, vacancy.moves, self._anchors
            )
            awards.setdefault(bids[0].node, []).append(slot_award)
        return awards

    async def _award(self, node: str, slots: list[SlotAward], open_slots: int) -> None:
        self._bids[node] = await self._send_award(node, slots, open_slots)


def _depth(slots: int, bidders: int) -> int:
    """How many slots a node bids for: twice its share. One that wins them all bids again."""
    return min(slots, 2 * slots // bidders + 1)
