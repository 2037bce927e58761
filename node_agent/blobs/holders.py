"""Which nodes of a zone are to keep a blob, which have it, and which may be given its key."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from fogorch.blobs.readers import may_change, readers_in
from fogorch.errors import FogorchError
from fogorch.records.blobs import BLOB_COPIES, Audience, BlobQuery, BlobStatus
from fogorch.records.members import NodeLabels, NodeRecord, node_key
from fogorch.records.node_view import check_facts
from fogorch.records.users import Account
from fogorch.records.zones import ZoneRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News
from fogorch.security.signing import Signed
from fogorch.spec.ranking import rank
from node_agent.membership.members import Membership
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_ZONES_ASKED, _ZONES_PROPOSED = 32, 4
_READERS = 2 * BLOB_COPIES


@dataclass(eq=False, repr=False)
class Holders:
    _me: str
    _zone: str
    _rng: Random
    _keyring: Keyring
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    _zone_client: ZoneClient

    def is_eligible(self, node: str, audience: Audience) -> bool:
        member = self._membership.members.get(node)
        return member is not None and not check_facts(member.facts, audience.constraints)

    def in_turn(self, audience: Audience) -> list[str]:
        """Returns the live nodes in the order in which they are to keep blobs: the eligible come first."""
        nodes = rank(audience.stack, self._membership.alive)
        return sorted(nodes, key=lambda node: not self.is_eligible(node, audience))

    def is_keeper(self, audience: Audience) -> bool:
        """The home keeps copies for all zones, even if it may not run the work itself."""
        is_concerned = audience.home == self._zone or self.is_eligible(self._me, audience)
        return is_concerned and self._me in self.in_turn(audience)[:BLOB_COPIES]

    async def survey(self, query: BlobQuery, *, widely: bool) -> list[BlobStatus]:
        """Returns what the likely nodes have of a blob, the most first.

        `widely`, it may ask the rest too, and then each node that is silent counts as stalled.
        """
        likely = {self._me, *self.in_turn(query.audience)[:BLOB_COPIES], *self._membership.gateways[:2]}
        found, _ = await self._peers.ask_each(likely, calls.READ_BLOB_STATUS, query)
        if widely and not any(status.is_complete for status in found.values()):
            rest = self._membership.members.keys() - found.keys()
            more, silent = await self._peers.ask_each(rest, calls.READ_BLOB_STATUS, query)
            found |= more | {node: BlobStatus(node, is_stalled=True) for node in silent}
        statuses = [status for node, status in found.items() if status.node == node]
        self._rng.shuffle(statuses)  # So that a node which sends forgeries is not asked every time.
        return sorted(statuses, key=lambda s: (s.is_complete, s.done_bytes, s.has_others), reverse=True)

    async def on_find_anywhere(self, caller: str, query: Audience) -> News:
        """It looks for a live node that may run the group: in the home, in the group's zones, and in all."""
        found = News()
        for zones in ([query.home], rank(query.stack, query.zones)[:_ZONES_PROPOSED]):
            replies, _ = await self._zone_client.ask_each(zones, calls.FIND_HOLDERS, query)
            found = self._joined(found, *replies.values())
            if self._count_alive(found, query):
                return self._joined(found, self._gateways(lambda zone: zone in query.zones))
        others, best = await self._zone_client.other_zones(), list[News]()
        suited = (zone for zone, record in others.items() if summary.may_meet(record, query.constraints))
        zones = rank(query.stack, {self._zone, *suited} - {query.home})
        while zones and not best:
            wave, zones = zones[:_ZONES_ASKED], zones[_ZONES_ASKED:]
            replies, _ = await self._zone_client.ask_each(wave, calls.FIND_HOLDERS, query)
            counts = {zone: self._count_alive(self._joined(news), query) for zone, news in replies.items()}
            best = [replies[zone] for zone, count in Counter(counts).most_common(_ZONES_PROPOSED) if count]
        signing = [self._zone, *[zone for zone, record in others.items() if record.has_signer][:2]]
        replies, _ = await self._zone_client.ask_each(signing, calls.FIND_HOLDERS, query)
        gateways = self._gateways(lambda zone: not best or zone in query.zones)
        return self._joined(found, *best, *replies.values(), gateways)

    async def on_find(self, caller: str, audience: Audience) -> News:
        """This node comes first if it is eligible: it is the one that is sure to answer about images."""
        members, records = self._membership.members, self._records
        nodes = self._membership.alive_first(rank(audience.stack, members))
        eligible = [node for node in nodes if self.is_eligible(node, audience)]
        chosen = dict.fromkeys([self._me] if self._me in eligible else []) | dict.fromkeys(
            eligible[:_READERS]
        )
        if len(eligible) < BLOB_COPIES:
            others = sorted(
                (n for n in nodes if n not in chosen), key=lambda n: not members[n].identity.signer
            )
            chosen |= dict.fromkeys(others[:_READERS])
        entries = [records.get(NodeRecord, node_key(node)) for node in chosen]
        accounts = (entry for entry in records.all(Account) if may_change(entry.record, audience.stack))
        users = (entry for entry in accounts if entry.record.fingerprint not in records.revoked)
        return News(
            tuple(each.signed for each in (*entries, *map(records.labels_of, chosen), *users) if each),
            rumors=tuple(members[node].rumor for node in chosen if not self._membership.is_alive(node)),
        )

    def _count_alive(self, found: News, audience: Audience) -> int:
        with suppress(FogorchError):
            return len(readers_in(found, audience, self._keyring.trust).alive)
        return 0

    def _gateways(self, is_wanted: Callable[[str], bool]) -> News:
        """Of a zone that is silent, nothing else is known."""
        return News(tuple(e.signed for e in self._records.all(ZoneRecord) if is_wanted(e.record.zone)))

    def _joined(self, *parts: News) -> News:
        """Leaves out whoever is revoked, since a zone may not have heard of that."""
        records = dict.fromkeys(signed for news in parts for signed in news.records)
        rumors = tuple(rumor for news in parts for rumor in news.rumors)
        return News(tuple(filter(self._is_in_good_standing, records)), rumors=rumors)

    def _is_in_good_standing(self, signed: Signed) -> bool:
        trust, revoked = self._keyring.trust, self._records.revoked
        with suppress(FogorchError):
            if signed.is_a(Account):
                return trust.verify(Account, signed).record.fingerprint not in revoked
            return signed.is_a(NodeLabels) or trust.holder_of(signed.certificate).key not in revoked
        return False
