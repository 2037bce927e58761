"""One auction: ask for bids, award the slots, and go on to the next best when a winner declines.

Bids reserve nothing, so an auction can be abandoned at any point, and two can run at once. The worst that
follows is a second copy of a `replace` slot, which the hosts sort out. A slot with data is awarded only after
its binding is on the binder's disk, and never awarded elsewhere just because the winner was silent.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fogorch.records.bids import Bid, BidRequest, SlotAward
from fogorch.records.bindings import Binding, Stage, binding_key
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.rpc import calls
from fogorch.rpc.messages import Award
from fogorch.security.signing import Signed, Verified
from fogorch.spec.stack import Group
from node_agent.gossip import broadcast
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.slots import Vacancy
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers

_MAX_ROUNDS = 64
_PATIENCES = (1, 3, 7)
"""In timeouts beyond the usual one, for each time that an award is sent. Lag adds to them, up to the last."""


@dataclass(eq=False, repr=False)
class Auction:
    """`vacant` is asked anew after every wait, since any answer may show that a slot is taken already."""

    _zone: str
    _timing: Timing
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _bidders: Bidders
    _request: Verified[Request]
    _group: Group
    _vacant: Callable[[], list[Vacancy]]

    def __post_init__(self) -> None:
        self._stack = self._request.record.stack.name
        self._anchors = Instance(self._instances, self._request.record).anchors(self._group, self._membership)
        self._bids: dict[str, Bid] = {}
        self.by_data: Callable[[Bid], Bid] | None = None
        """It is set if nodes have data of the first replica, as from a Compose project of the same name."""

    async def run(self, candidates: Sequence[str]) -> list[Bid]:
        """Returns the last bids, which say why if a slot is still vacant."""
        bid_request = BidRequest(self._stack, self._group, len(self._vacant()), anchors=self._anchors)
        unasked = self._bidders.shortlist(bid_request, candidates)
        if self._group.claims and self._is_first_vacant():
            bid_request, unasked = replace(bid_request, replica=0), list(candidates)
        for _ in range(_MAX_ROUNDS):
            if unasked and (vacant := self._vacant()):
                bid_request = replace(
                    bid_request, slots=_depth(len(vacant), len(unasked)), shed=vacant[0].shed
                )
                bids = await self._bidders.ask(bid_request, unasked, patient=True)
                self._bids |= {bid.node: bid for bid in bids}
                self.by_data = self.by_data or agreement.by_data(self._stack, self._group, bids)
            vacant = self._vacant()
            if not vacant:
                break
            unasked = [node for node in candidates if node not in self._bids]
            if awards := self._decide(vacant, may_settle=not unasked):
                depth = _depth(len(vacant), sum(bool(bid.scores) for bid in self._bids.values()))
                await asyncio.gather(
                    *(self._award(node, slot_awards, depth) for node, slot_awards in awards.items())
                )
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

    async def _award(self, node: str, slot_awards: list[SlotAward], open_slots: int) -> None:
        bindings = await offer(
            self._records,
            self._instances,
            self._request.record,
            self._group,
            [b.replica for b in slot_awards],
            node,
            self._zone,
        )
        grounds = (*bindings, *Instance(self._instances, self._request.record).grounds)
        award = Award(self._request.signed, tuple(slot_awards), grounds, open_slots)
        usual_s = self._peers.timeout_s(broadcast.size_of([award.request, *grounds]))
        # To give up on a winner that is only busy would make more work for all: a second copy, and its end.
        for patience in _PATIENCES:
            extra_s = min(patience + self._membership.lag, _PATIENCES[-1]) * self._timing.call_timeout_s
            answer = await self._peers.try_call(node, calls.ADMIT, award, usual_s + extra_s)
            if answer or self._membership.state_of(node) is not Liveness.ALIVE:
                break
            vacant = {vacancy.slot.replica for vacancy in self._vacant()}
            award = replace(award, slot_awards=tuple(b for b in award.slot_awards if b.replica in vacant))
            if not award.slot_awards:
                break
        self._bids[node] = self._bidders.take_in(node, answer)


def _depth(slots: int, bidders: int) -> int:
    """How many slots a node bids for: twice its share. One that wins them all bids again."""
    return min(slots, 2 * slots // bidders + 1)


async def offer(
    records: RecordStore,
    instances: Instances,
    request: Request,
    group: Group,
    replicas: list[int],
    node: str,
    zone: str,
) -> tuple[Signed, ...]:
    """Binds whatever these slots claim, and is still free, to `node`. Returns all of their bindings."""
    stack = request.stack.name
    known = instances.bindings_of(stack)
    offers = []
    for replica in replicas:
        for claim in group.claims:
            last = known.get(binding_key(stack, claim, replica))
            if not last or last.record.stage is Stage.RELEASED:
                count = last.record.offers + 1 if last else 1
                offers.append(
                    Binding(
                        stack,
                        claim,
                        replica,
                        node,
                        Stage.OFFERED,
                        moves=request.purge,
                        offers=count,
                        basis=request.mandate,
                        zone=zone,
                    )
                )
    if offers:
        await records.promise(offers)
    return tuple(
        e.signed for replica in replicas for e in instances.bindings_for(stack, group.claims, replica)
    )
