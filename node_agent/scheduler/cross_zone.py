"""Bids of whole zones: a gateway chooses zones by their summaries, and each of those asks its own nodes."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from random import Random

from fogorch.errors import FogorchError
from fogorch.records.assignments import ZoneBid, ZoneBidRequest, ZoneBids
from fogorch.records.bids import Bid, BidRequest, Caveat, Score, summarize_refusals
from fogorch.records.tasks import Slot
from fogorch.records.zones import ZoneRecord
from fogorch.rpc import calls
from fogorch.security.identity import TIERS
from fogorch.spec.ranking import weight
from fogorch.spec.stack import Group
from fogorch.text import counted
from node_agent.clock import Clock
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.openings import Openings
from node_agent.settings import Timing
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient
from node_agent.zones.distances import Distances
from node_agent.zones.gateway import Gateway

_BEST = _AT_RANDOM = 4
_MOST_ZONES = 32
_REMEMBERED = 30
"""How long a summary or a refusal counts, in multiples of `Timing.retry_s`."""
NEGLIGIBLE_MS = 4
_UNKNOWN_MS = 50


@dataclass(eq=False, repr=False)
class CrossZoneScheduler:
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
    _openings: Openings

    def __post_init__(self) -> None:
        self._refused_at: dict[str, float] = {}

    async def request_bids(self, question: ZoneBidRequest) -> ZoneBids:
        """Without a gateway, this zone still bids if it was to be asked."""
        asked, timeout_s = question.bid_request, 12 * self._timing.call_timeout_s
        for constraint in asked.group.constraints:
            if constraint.key in summary.NAMES and not constraint.negated:  # Summaries do not name nodes.
                found = await self._zone_client.find_node(constraint.canonical)
                question = ZoneBidRequest(asked, (found.author.zone,) if found else (), only=True)
        try:
            return await self._zone_client.ask_gateway(calls.REQUEST_ZONE_BIDS, question, timeout_s)
        except FogorchError:
            return ZoneBids((await self.on_ask_zone(self._me, asked),) if self._zone in question.also else ())

    async def on_ask_zone(self, caller: str, asked: BidRequest) -> ZoneBid:
        nodes = list(self._membership.members)
        first = self._bidders.shortlist(asked, nodes)
        bids = await self._bidders.ask(asked, first)
        if sum(len(bid.scores) for bid in bids) < asked.slots:
            bids += await self._bidders.ask(asked, [node for node in nodes if node not in first])
        ranked = agreement.ranked(Slot(asked.stack, asked.group.name, 0), bids)
        layout = self._layout(asked) if asked.shed else 0
        if best := tuple(bid for bid in ranked[: asked.slots] if bid.scores):
            winner = self._membership.members.get(best[0].node)
            tier = TIERS.index(winner.identity.tier) if winner else 0
            ago_s = self._openings.age_s(bid.node for bid in bids if bid.scores) if asked.shed else None
            return ZoneBid(self._zone, best, tier=tier, layout=layout, opened_ago_s=ago_s)
        return ZoneBid(self._zone, reason=summarize_refusals(bids), layout=layout)

    async def on_request_bids(self, caller: str, question: ZoneBidRequest) -> ZoneBids:
        """Work that would only spill over goes to the first zones that have room for it."""
        await self._gateway.synced_directory()
        asked, records = question.bid_request, self._gateway.directory.zone_records
        left_out = {self._zone, question.besides, *question.also}
        others = [records[zone] for zone in records if zone not in left_out]
        likely = [] if question.only else [record for record in others if self._may_fit(record, asked.group)]
        chosen = self._choose(asked, likely)
        named = [records[zone] for zone in question.also if zone in records and zone != self._zone]
        await self._distances.learn(record.contacts[0].address for record in (*named, *chosen))
        zones = [record.zone for record in sorted(chosen, key=lambda record: self._remoteness(asked, record))]
        first = len(zones) if asked.group.chooses_zone else 1
        bids = await self._ask(asked, [*question.also, *zones[:first]])
        if sum(len(bid.scores) for zone in bids for bid in zone.bids) < asked.slots:
            bids += await self._ask(asked, zones[first:])
        return ZoneBids(tuple(bids), len(others) - len(likely))

    def _layout(self, asked: BidRequest) -> int:
        """Changes with the zone's nodes and its distance from the anchors, but not with load or tasks."""
        trip_ms = self._distances.round_trip_ms(asked.anchors)
        distance = None if trip_ms is None or math.isinf(trip_ms) else band(trip_ms)
        members = (member for _, member in sorted(self._membership.members.items()))
        nodes = [(sorted(each.facts.items()), each.record.capacity.memory_bytes) for each in members]
        return zlib.crc32(repr((distance, nodes)).encode())

    def _choose(self, asked: BidRequest, records: list[ZoneRecord]) -> list[ZoneRecord]:
        """Zones that have just refused go last, so that further bid requests widen to the whole fleet."""
        best = min(max(_BEST, asked.slots), _MOST_ZONES) if asked.group.spreads else _BEST
        if len(records) <= best + _AT_RANDOM:
            return records

        def priority(record: ZoneRecord) -> tuple[object, ...]:
            has_refused = self._refused_at.get(record.zone, -math.inf) > since
            return self._gateway.is_silent(record.zone) or has_refused, *self._remoteness(asked, record)

        since = self._since
        ranked = sorted(records, key=priority)
        return ranked[:best] + self._rng.sample(ranked[best:], _AT_RANDOM)

    def _remoteness(self, asked: BidRequest, record: ZoneRecord) -> tuple[int, int, int, int]:
        """With no graph, an address that begins like an anchor's is the best hint that it is near."""
        address, anchors, distances = record.contacts[0].address, asked.anchors, self._distances
        found = distances.between_ms(address, anchors) if anchors else distances.round_trip_ms([address])
        likeness = max((_likeness(address, anchor) for anchor in anchors), default=0)
        distance = band(_UNKNOWN_MS if found is None else found)
        return distance, -likeness, summary.lowest_tier(record), weight(asked.stack, record.zone)

    def _may_fit(self, record: ZoneRecord, group: Group) -> bool:
        largest = self._gateway.directory.free_capacity_of(record.zone, self._since)
        return summary.may_suit(record, group) and (largest is None or group.declared.fits_within(largest))

    @property
    def _since(self) -> float:
        return self._clock.now() - _REMEMBERED * self._timing.retry_s

    async def _ask(self, asked: BidRequest, zones: Sequence[str]) -> list[ZoneBid]:
        replies, silent = await self._zone_client.ask_each(zones, calls.ASK_ZONE, asked)
        bids = [ZoneBid(zone, reason="no answer", is_silent=True) for zone in silent]
        for zone, reply in replies.items():
            record = self._gateway.directory.zone_records.get(zone) if zone != self._zone else None
            found = self._distances.round_trip_ms([record.contacts[0].address]) if record else 0
            round_trip_ms = _UNKNOWN_MS if found is None else found
            bids.append(replace(reply, zone=zone, round_trip_ms=round_trip_ms))
            if not reply.bids:
                self._refused_at[zone] = self._clock.now()
        return bids


def share_out(group: Group, bids: ZoneBids, copies: Counter[str], home: str) -> Iterator[tuple[str, str]]:
    """A zone and its best node for each further slot, until the scores run out. `copies` are by zone.

    Spread work goes where it has the fewest copies, and near work to the best score. Beyond that the order is
    the home, the nearest, the lowest tier and the best score.
    """
    left = {z.zone: sorted(_offers(z), key=lambda offer: offer[0].rank) for z in bids.bids if z.bids}
    by_name, copies = {zone.zone: zone for zone in bids.bids}, copies.copy()

    def preference(zone: str) -> tuple[object, ...]:
        bid, score = by_name[zone], left[zone][-1][0]
        nearness = score.rank if group.near else ()
        spread = -copies[zone] if group.spreads else 0
        return spread, nearness, zone == home, -band(bid.round_trip_ms), -bid.tier, score.rank, zone

    while open_zones := [zone for zone in left if left[zone]]:
        zone = max(open_zones, key=preference)
        copies[zone] += 1
        yield zone, left[zone].pop()[1]


def without_first_copies(bids: ZoneBids) -> ZoneBids:
    """Leaves out the bids that hold only while no copy runs. A zone that is new to a stack cannot know."""

    def checked(zone: ZoneBid) -> ZoneBid:
        caveats = {Caveat.LAST_COPY, Caveat.TRIAL}
        kept = tuple(bid for bid in zone.bids if all(caveats.isdisjoint(s.taints) for s in bid.scores))
        reason = summarize_refusals(Bid(bid.node, refusal=bid.refusal) for bid in zone.bids if bid.refusal)
        return replace(zone, bids=kept, reason=reason if zone.bids and not kept else zone.reason)

    return replace(bids, bids=tuple(map(checked, bids.bids)))


def explain(bids: ZoneBids, home: str) -> str:
    """Says why zones refuse, such as "zone fog: 2 nodes short of memory"."""
    refusals = [f"zone {bid.zone}: {bid.reason}" for bid in bids.bids if not bid.bids and bid.zone != home]
    if len(refusals) > _BEST:
        refusals[_BEST - 1 :] = [f"{len(refusals) - _BEST + 1} more zones refuse"]
    if bids.ruled_out:
        refusals.append(f"{counted(bids.ruled_out, 'other zone')} without such room")
    return "; ".join(refusals)


def _offers(zone: ZoneBid) -> Iterator[tuple[Score, str]]:
    return ((score, bid.node) for bid in zone.bids for score in bid.scores)


def _likeness(address: str, other: str) -> int:
    pairs = zip(address.split("."), other.split("."), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def band(round_trip_ms: float) -> int:
    """Distances within a factor of two count as equal, so that noise does not decide."""
    return math.ceil(math.log2(max(1, round_trip_ms / NEGLIGIBLE_MS)))
