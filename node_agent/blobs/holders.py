"""Which nodes of a zone are to keep a blob, which have it, and which may be given its key."""

from contextlib import suppress
from dataclasses import dataclass
from random import Random

from fogorch.blobs.readers import may_change, readers_in
from fogorch.errors import FogorchError
from fogorch.records.blobs import BLOB_COPIES, Audience, BlobQuery, BlobStatus
from fogorch.records.members import NodeRecord, node_key
from fogorch.records.node_view import check_facts
from fogorch.records.users import Account
from fogorch.records.zones import ZoneRecord
from fogorch.rpc import calls
from fogorch.rpc.messages import News
from fogorch.spec.ranking import rank
from node_agent.membership.members import Membership
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_ZONES_ASKED = 32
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

    async def on_find_anywhere(self, caller: str, audience: Audience) -> News:
        """Other zones are asked only if the home has no live node that may run the work."""
        found = News()
        with suppress(FogorchError):
            found = await self._zone_client.call(audience.home, calls.FIND_HOLDERS, audience)
        if self._count_alive(found, audience):
            return found
        others = await self._zone_client.other_zones()
        suited = (zone for zone, record in others.items() if summary.may_meet(record, audience.constraints))
        zones = rank(audience.stack, {self._zone, *suited} - {audience.home})
        while zones:
            wave, zones = zones[:_ZONES_ASKED], zones[_ZONES_ASKED:]
            replies, _ = await self._zone_client.ask_each(wave, calls.FIND_HOLDERS, audience)
            best = max(replies.values(), key=lambda news: self._count_alive(news, audience), default=News())
            if self._count_alive(best, audience):
                return _joined(found, best)
        signing = [self._zone, *[zone for zone, record in others.items() if record.has_signer][:2]]
        replies, _ = await self._zone_client.ask_each(signing, calls.FIND_HOLDERS, audience)
        gateways = News(tuple(entry.signed for entry in self._records.all(ZoneRecord)))
        return _joined(found, *replies.values(), gateways)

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


def _joined(*parts: News) -> News:
    records = dict.fromkeys(signed for news in parts for signed in news.records)
    return News(tuple(records), rumors=tuple(rumor for news in parts for rumor in news.rumors))
