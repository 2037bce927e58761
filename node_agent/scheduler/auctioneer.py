"""Finds nodes for vacant slots: by an auction in this zone, and for new data among other zones too."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fogorch.records.assignments import ZoneBidRequest
from fogorch.records.bids import Bid, BidRequest, SlotAward
from fogorch.rpc import calls
from fogorch.rpc.messages import Award
from fogorch.security.signing import Signed
from node_agent.gossip.broadcast import size_of
from node_agent.membership.members import Membership
from node_agent.scheduler.auction import Auction
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.cross_zone import CrossZoneScheduler, explain, share_out
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Vacancy
from node_agent.settings import Timing
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers

_EXTRA_TIMEOUTS = (1, 3, 7)
"""In timeouts beyond the usual one, for each time that an award is sent. Lag adds to them, up to the last."""

Vacant = Callable[[], list[Vacancy]]


@dataclass(eq=False, repr=False)
class Auctioneer:
    _zone: str
    _timing: Timing
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _bidders: Bidders
    _cross_zone: CrossZoneScheduler

    def __post_init__(self) -> None:
        self.zone_refusals: dict[tuple[str, str], str] = {}
        """Why other zones do not take an instance's group either."""

    async def fill(self, request: Signed, planner: Planner, sample: Vacancy, vacant: Vacant) -> list[Bid]:
        """Auctions the vacancies that have the same terms as `sample`, and returns the last bids."""
        if sample.only and planner.binds_data:
            for replica in [vacancy.slot.replica for vacancy in vacant()]:
                await self._bind(planner, [replica], sample.only, planner.zone_of(replica))
            return []
        may_bind_elsewhere = planner.binds_data and planner.may_leave_zone
        if may_bind_elsewhere and planner.group.chooses_zone:
            await self._bind_elsewhere(planner, vacant, (self._zone,))
        everyone = [node for node in self._membership.members if node not in sample.avoid]
        auction = Auction(self._bidders, planner, vacant, partial(self._award, request, planner, vacant))
        bids = await auction.run([sample.only] if sample.only else everyone)
        if may_bind_elsewhere and vacant() and not auction.by_data and not any(bid.scores for bid in bids):
            await self._bind_elsewhere(planner, vacant, ())
        return bids

    async def _bind(self, planner: Planner, replicas: list[int], node: str, zone: str) -> None:
        if offers := list(planner.offers(replicas, node, zone)):
            await self._records.promise(offers)

    async def _award(
        self,
        request: Signed,
        planner: Planner,
        vacant: Vacant,
        node: str,
        slots: list[SlotAward],
        open_slots: int,
    ) -> Bid:
        """Returns the winner's bid for further slots."""
        instance, replicas = planner.instance, [slot.replica for slot in slots]
        await self._bind(planner, replicas, node, self._zone)
        bindings = (e.signed for replica in replicas for e in instance.bindings_for(planner.group, replica))
        award = Award(request, tuple(slots), (*bindings, *instance.decisions), open_slots)
        usual_s = self._peers.timeout_s(size_of([request, *award.records]))
        # To give up on a winner that is only busy would make more work for all: a second copy, and its end.
        for patience in _EXTRA_TIMEOUTS:
            extra_s = min(patience + self._membership.lag, _EXTRA_TIMEOUTS[-1]) * self._timing.call_timeout_s
            answer = await self._peers.try_call(node, calls.ADMIT, award, usual_s + extra_s)
            if answer or not self._membership.is_alive(node):
                break
            still_vacant = {vacancy.slot.replica for vacancy in vacant()}
            left = tuple(slot for slot in award.slot_awards if slot.replica in still_vacant)
            if not left:
                break
            award = replace(award, slot_awards=left)
        return self._bidders.accept_answer(node, answer)

    async def _bind_elsewhere(self, planner: Planner, vacant: Vacant, also: tuple[str, ...]) -> None:
        """Offers new data to the nodes that other zones name. Such a node takes it up, or releases it."""
        name, group = planner.instance.name, planner.group
        asked = BidRequest(name, group, len(vacant()), anchors=planner.anchors())
        bids = await self._cross_zone.request_bids(ZoneBidRequest(asked, also))
        self.zone_refusals[name, group.name] = explain(bids, self._zone)
        replicas = [vacancy.slot.replica for vacancy in vacant()]
        copies = Counter(planner.zone_of(each) for each in range(group.replicas) if each not in replicas)
        for replica, (zone, node) in zip(replicas, share_out(group, bids, copies, self._zone), strict=False):
            if zone != self._zone:
                await self._bind(planner, [replica], node, zone)
