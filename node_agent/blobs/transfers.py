"""Finds the nodes that are to hold a blob, uploads it to them, and fetches it from whoever has it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from fogorch.errors import FogorchError, NotFoundError
from fogorch.records.blobs import BLOB_COPIES, Audience, BlobReply, BlobRequest, BlobUpload
from fogorch.records.members import NodeRecord, node_key
from fogorch.records.node_view import check_facts
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Stored
from fogorch.spec.ranking import rank
from node_agent.blobs.store import BlobStore
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.records import RecordStore
from node_agent.transport.peers import Peers
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_ZONES_ASKED = 32


@dataclass(eq=False, repr=False)
class BlobTransfers:
    _me: str
    _zone: str
    _timing: Timing
    _rng: Random
    _routines: Routines
    _records: RecordStore
    _membership: Membership
    _peers: Peers
    blob_store: BlobStore
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self._fetching: dict[str, asyncio.Task[None]] = {}

    def eligible(self, audience: Audience) -> list[str]:
        """Returns this zone's live nodes of that audience. The first few are to hold its blobs."""
        members, constraints = self._membership.members, audience.constraints
        suited = (n for n in self._membership.alive if not check_facts(members[n].facts, constraints))
        return rank(audience.stack, suited)

    async def fetch(self, name: str, audience: Audience) -> None:
        """Returns once this node has the blob."""
        if name not in self.blob_store.index:
            if name not in self._fetching:
                self._fetching[name] = self._routines.spawn(self._search(name, audience))
                self._fetching[name].add_done_callback(lambda _: self._fetching.pop(name))
            await asyncio.shield(self._fetching[name])
        if name not in self.blob_store.index:
            raise NotFoundError(
                "no node that answers has its files or secrets; if those are gone, deploy it again"
            )

    async def on_download(self, caller: str, wanted: BlobRequest) -> BlobReply:
        slow_s = 2 * self._timing.call_timeout_s
        if wanted.zone != self._zone:
            size_query = replace(wanted, size_only=True)
            found = await self._zone_client.call(wanted.zone, calls.FETCH_BLOB, size_query, slow_s)
            slow_s += 2 * self._peers.timeout_s(found.size_bytes)
        return await self._zone_client.call(wanted.zone, calls.FETCH_BLOB, wanted, slow_s)

    async def on_fetch(self, caller: str, wanted: BlobRequest) -> BlobReply:
        """Nodes whose labels have changed are asked last, since they may once have been eligible."""
        nodes = self.eligible(wanted.audience)
        relabelled = [n for n in self._membership.present if n not in nodes and self._records.labels_of(n)]
        for wave in (nodes[:BLOB_COPIES], nodes[BLOB_COPIES:], relabelled):
            sizes, _ = await self._peers.ask_each(wave, calls.READ_BLOB, replace(wanted, size_only=True))
            holders = [node for node, found in sizes.items() if found.size_bytes]
            for node in self._rng.sample(holders, len(holders)):
                if wanted.size_only:
                    return sizes[node]
                timeout_s = self._peers.timeout_s(sizes[node].size_bytes)
                found = await self._peers.try_call(node, calls.READ_BLOB, wanted, timeout_s)
                if found and found.blob and found.blob.name == wanted.name:
                    return found
        raise NotFoundError(f"no node of zone {self._zone} has the blob {wanted.name[:12]}")

    async def on_find_anywhere(self, caller: str, audience: Audience) -> News:
        with suppress(FogorchError):
            if (found := await self._zone_client.call(audience.home, calls.FIND_HOLDERS, audience)).records:
                return found
        others = await self._zone_client.other_zones()
        suited = (zone for zone, record in others.items() if summary.may_meet(record, audience.constraints))
        zones = rank(audience.stack, [self._zone, *suited])
        while zones:
            wave, zones = zones[:_ZONES_ASKED], zones[_ZONES_ASKED:]
            replies, _ = await self._zone_client.ask_each(wave, calls.FIND_HOLDERS, audience)
            if any(news.records for news in replies.values()):
                return max(replies.values(), key=lambda news: sum(s.is_a(NodeRecord) for s in news.records))
        return News()

    async def on_find(self, caller: str, audience: Audience) -> News:
        """This node comes first if it is eligible: it is the one that is sure to answer about images."""
        nodes = self.eligible(audience)
        own = [self._me] if self._me in nodes else []
        chosen = dict.fromkeys(own + nodes[: 2 * BLOB_COPIES])
        entries = [self._records.get(NodeRecord, node_key(node)) for node in chosen]
        return News(tuple(each.signed for each in (*entries, *map(self._records.labels_of, chosen)) if each))

    async def on_upload(self, caller: str, upload: BlobUpload) -> Stored:
        """A further node is asked only in place of one that did not store the blob."""
        nodes, copies = [node for node in self.eligible(upload.audience) if node in upload.keys], 0
        timeout_s = self._peers.timeout_s(upload_bytes(upload))
        while nodes and copies < BLOB_COPIES:
            wave, nodes = nodes[: BLOB_COPIES - copies], nodes[BLOB_COPIES - copies :]
            replies, _ = await self._peers.ask_each(wave, calls.STORE_BLOB, upload, timeout_s)
            copies += sum(bool(reply.copies) for reply in replies.values())
        return Stored(copies, superseded=False)

    async def _search(self, name: str, audience: Audience) -> None:
        reader, labels = self._records.entries[node_key(self._me)], self._records.labels_of(self._me)
        wanted = BlobRequest(name, audience, reader.signed, node_labels=labels.signed if labels else None)
        instance = self._records.instances.get(audience.stack)
        blob_zones = instance.request.blob_zones if instance else ()
        for zone in dict.fromkeys([self._zone, *blob_zones, audience.home]):
            with suppress(FogorchError):
                found = await self.on_download(self._me, replace(wanted, zone=zone))
                if found.blob:
                    return await self.blob_store.put(name, found.blob, found.key)
        return None


def upload_bytes(upload: BlobUpload) -> int:
    """Returns how much a zone has to send to store all copies."""
    return BLOB_COPIES * len(upload.blob.data) if upload.blob else 0
