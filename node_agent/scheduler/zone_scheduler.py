"""Bids of whole zones: a gateway chooses zones by their summaries, and each of those asks its own nodes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from random import Random

from fogorch.errors import FogorchError
from fogorch.records.assignments import ZoneBid, ZoneBidRequest, ZoneBids
from fogorch.records.bids import BidRequest, Score, summarize_refusals
from fogorch.records.tasks import Slot
from fogorch.records.zones import ZoneRecord
from fogorch.rpc import calls
from fogorch.security.identity import TIERS
from fogorch.spec.ranking import weight
from fogorch.spec.stack import Group
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.settings import Timing
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient
from node_agent.zones.distances import Distances
from node_agent.zones.gateway import Gateway

_BEST = _AT_RANDOM = 4
_MOST_ZONES = 32
_REMEMBERED = 30
"""For how many of the zone's pauses between auctions a summary or a refusal counts."""
_NEGLIGIBLE_MS = 4
_UNKNOWN_MS = 50


@dataclass(eq=False, repr=False)
class ZoneScheduler:
    _me: str
    _zone: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _membership: Membership
    _bidders: Bidders
    _gateway: Gateway
    _zone_client: ZoneClient
    _distances: Distances

    def __post_init__(self) -> None:
        self._refused_at: dict[str, float] = {}

    async def request_bids(self, question: ZoneBidRequest) -> ZoneBids:
        """Without a gateway, this zone still bids if it was to be asked."""
        for constraint in question.bid_request.group.constraints:
            if constraint.key in summary.NAMES and not constraint.negated:  # Summaries do not name nodes.
                zone_record = await self._zone_client.find_node(constraint.canonical)
                question = ZoneBidRequest(
                    question.bid_request, (zone_record.author.zone,) if zone_record else (), only=True
                )
        try:
            return await self._zone_client.ask_gateway(
                calls.REQUEST_ZONE_BIDS, question, 12 * self._timing.call_timeout_s
            )
        except FogorchError:
            return ZoneBids(
                (await self.on_quote(self._me, question.bid_request),) if self._zone in question.also else ()
            )

    async def on_quote(self, caller: str, bid_request: BidRequest) -> ZoneBid:
        nodes = list(self._membership.members)
        first = self._bidders.shortlist(bid_request, nodes)
        bids = await self._bidders.ask(bid_request, first)
        if sum(len(bid.scores) for bid in bids) < bid_request.slots:
            bids += await self._bidders.ask(bid_request, [node for node in nodes if node not in first])
        ranked = agreement.ranked(Slot(bid_request.stack, bid_request.group.name, 0), bids)
        if best := tuple(bid for bid in ranked[: bid_request.slots] if bid.scores):
            winner = self._membership.members.get(best[0].node)
            return ZoneBid(self._zone, best, tier=TIERS.index(winner.identity.tier) if winner else 0)
        return ZoneBid(self._zone, reason=summarize_refusals(bids))

    async def on_request_bids(self, caller: str, question: ZoneBidRequest) -> ZoneBids:
        """Work that would only spill over goes to the first zones that have room for it."""
        if not self._gateway.is_oriented:
            await self._gateway.read_partners()
        bid_request, zone_records = question.bid_request, self._gateway.directory.zone_records
        others = [
            zone_record
            for zone, zone_record in zone_records.items()
            if zone != self._zone and zone not in question.also
        ]
        likely = (
            []
            if question.only
            else [zone_record for zone_record in others if self._may_fit(zone_record, bid_request.group)]
        )
        chosen = self._choose(bid_request, likely)
        named = [zone_records[zone] for zone in question.also if zone in zone_records and zone != self._zone]
        await self._distances.learn(zone_record.contacts[0].address for zone_record in (*named, *chosen))
        zones = [
            zone_record.zone
            for zone_record in sorted(
                chosen, key=lambda zone_record: self._remoteness(bid_request, zone_record)
            )
        ]
        first = len(zones) if bid_request.group.chooses_zone else 1
        bids = await self._ask(bid_request, [*question.also, *zones[:first]])
        if sum(len(bid.scores) for zone in bids for bid in zone.bids) < bid_request.slots:
            bids += await self._ask(bid_request, zones[first:])
        return ZoneBids(tuple(bids), len(others) - len(likely))

    def _choose(self, bid_request: BidRequest, zone_records: list[ZoneRecord]) -> list[ZoneRecord]:
        """Zones that have just refused go last, so that further bid requests widen to the whole fleet."""
        best = min(max(_BEST, bid_request.slots * bid_request.group.spreads), _MOST_ZONES)
        if len(zone_records) <= best + _AT_RANDOM:
            return zone_records

        def promise(zone_record: ZoneRecord) -> tuple[object, ...]:
            is_spent = (
                self._gateway.is_silent(zone_record.zone)
                or self._refused_at.get(zone_record.zone, -math.inf) > since
            )
            return is_spent, *self._remoteness(bid_request, zone_record)

        since, ranked = self._since, zone_records[:]
        ranked.sort(key=promise)
        return ranked[:best] + self._rng.sample(ranked[best:], _AT_RANDOM)

    def _remoteness(self, bid_request: BidRequest, zone_record: ZoneRecord) -> tuple[int, int, int, int]:
        """With no graph, an address that begins like an anchor's is the best hint that it is near."""
        address, anchors = zone_record.contacts[0].address, bid_request.anchors
        found = (
            self._distances.between_ms(address, anchors)
            if anchors
            else self._distances.round_trip_ms([address])
        )
        likeness = max((_likeness(address, anchor) for anchor in anchors), default=0)
        band = _band(_UNKNOWN_MS if found is None else found)
        return band, -likeness, summary.lowest_tier(zone_record), weight(bid_request.stack, zone_record.zone)

    def _may_fit(self, zone_record: ZoneRecord, group: Group) -> bool:
        largest = self._gateway.directory.room_of(zone_record.zone, self._since)
        return summary.may_suit(zone_record, group) and (
            largest is None or group.declared.fits_within(largest)
        )

    @property
    def _since(self) -> float:
        return self._clock.now() - _REMEMBERED * self._timing.retry_s

    async def _ask(self, bid_request: BidRequest, zones: Sequence[str]) -> list[ZoneBid]:
        replies, silent = await self._zone_client.ask_each(zones, calls.QUOTE, bid_request)
        bids = [ZoneBid(zone, reason="no answer") for zone in silent]
        for zone, reply in replies.items():
            zone_record = self._gateway.directory.zone_records.get(zone) if zone != self._zone else None
            found = self._distances.round_trip_ms([zone_record.contacts[0].address]) if zone_record else 0
            bids.append(
                ZoneBid(zone, reply.bids, reply.reason, reply.tier, _UNKNOWN_MS if found is None else found)
            )
            if not reply.bids:
                self._refused_at[zone] = self._clock.now()
        return bids


def share_out(group: Group, bids: ZoneBids, copies: Counter[str], home: str) -> Iterator[tuple[str, str]]:
    """A zone and its best node for each further slot, until the scores run out. `copies` are by zone.

    Spread work goes where it has the fewest copies, and near work to the best score. Beyond that the order is
    the home, the nearest, the lowest tier and the best score.
    """
    left = {
        zone.zone: sorted(_offers(zone), key=lambda offer: offer[0].rank) for zone in bids.bids if zone.bids
    }
    by_name, copies = {zone.zone: zone for zone in bids.bids}, copies.copy()

    def claim(zone: str) -> tuple[object, ...]:
        bid, score = by_name[zone], left[zone][-1][0]
        nearness = score.rank if group.near else ()
        return (
            -copies[zone] * group.spreads,
            nearness,
            zone == home,
            -_band(bid.round_trip_ms),
            -bid.tier,
            score.rank,
            zone,
        )

    while open_zones := [zone for zone in left if left[zone]]:
        zone = max(open_zones, key=claim)
        copies[zone] += 1
        yield zone, left[zone].pop()[1]


def explain(bids: ZoneBids, home: str) -> str:
    """Such as "zone fog: 2 nodes short of memory; 5 other zones without such room"."""
    refusals = [f"zone {bid.zone}: {bid.reason}" for bid in bids.bids if not bid.bids and bid.zone != home]
    if len(refusals) > _BEST:
        refusals[_BEST - 1 :] = [f"{len(refusals) - _BEST + 1} more zones refuse"]
    if bids.ruled_out:
        refusals.append(f"{bids.ruled_out} other {'zone' + 's' * (bids.ruled_out > 1)} without such room")
    return "; ".join(refusals)


def _offers(zone: ZoneBid) -> Iterator[tuple[Score, str]]:
    return ((score, bid.node) for bid in zone.bids for score in bid.scores)


def _likeness(address: str, other: str) -> int:
    pairs = zip(address.split("."), other.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _band(round_trip_ms: float) -> int:
    """Distances within a factor of two count as equal, so that noise does not decide."""
    return math.ceil(math.log2(max(1, round_trip_ms / _NEGLIGIBLE_MS)))
