"""Finds nodes to keep a blob, takes it to them, and fetches it from whoever has it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from fogorch.errors import FogorchError, NotFoundError
from fogorch.records.blobs import BLOB_COPIES, Audience, BlobReply, BlobRequest, BlobUpload
from fogorch.records.members import Liveness, NodeRecord, node_key
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Stored
from fogorch.spec.ranking import rank
from node_agent.blobs.store import BlobStore
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.settings import Timing
from node_agent.store.instances import Instances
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
    _instances: Instances
    _membership: Membership
    _peers: Peers
    blob_store: BlobStore
    _zone_client: ZoneClient

    def __post_init__(self) -> None:
        self._fetching: dict[str, asyncio.Task[None]] = {}

    def eligible(self, audience: Audience) -> list[str]:
        """This zone's live nodes of that audience, its keepers first."""
        members = self._membership.members
        alive = (members[node] for node in self._membership.named(Liveness.ALIVE))
        suited = (
            m.record.node
            for m in alive
            if not check_facts(facts_of(m.record, m.identity), audience.constraints)
        )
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

    async def _search(self, name: str, audience: Audience) -> None:
        node_record = self._records.entries[node_key(self._me)]
        instance = self._instances.get(audience.stack)
        node_labels = self._records.labels_of(self._me)
        wanted = BlobRequest(
            name, audience, node_record.signed, node_labels=node_labels.signed if node_labels else None
        )
        for zone in dict.fromkeys(
            [self._zone, *(instance.request.blob_zones if instance else ()), audience.home]
        ):
            with suppress(FogorchError):
                found = await self.on_retrieve(self._me, replace(wanted, zone=zone))
                if found.blob:
                    return await self.blob_store.put(name, found.blob, found.key)
        return None

    async def on_retrieve(self, caller: str, wanted: BlobRequest) -> BlobReply:
        slow_s = 2 * self._timing.call_timeout_s
        if wanted.zone != self._zone:
            found = await self._zone_client.call(
                wanted.zone, calls.COLLECT, replace(wanted, size_only=True), slow_s
            )
            slow_s += 2 * self._peers.timeout_s(found.size_bytes)
        return await self._zone_client.call(wanted.zone, calls.COLLECT, wanted, slow_s)

    async def on_collect(self, caller: str, wanted: BlobRequest) -> BlobReply:
        """Last it asks the nodes that are not eligible, since one may have been until its labels changed."""
        nodes = self.eligible(wanted.audience)
        relabelled = [n for n in self._membership.present if n not in nodes and self._records.labels_of(n)]
        for wave in (nodes[:BLOB_COPIES], nodes[BLOB_COPIES:], relabelled):
            sizes, _ = await self._peers.ask_each(wave, calls.SHARE, replace(wanted, size_only=True))
            holders = [node for node, found in sizes.items() if found.size_bytes]
            for node in self._rng.sample(holders, len(holders)):
                if wanted.size_only:
                    return sizes[node]
                found = await self._peers.try_call(
                    node, calls.SHARE, wanted, self._peers.timeout_s(sizes[node].size_bytes)
                )
                if found and found.blob and found.blob.name == wanted.name:
                    return found
        raise NotFoundError(f"no node of zone {self._zone} has the blob {wanted.name[:12]}")

    async def on_find_anywhere(self, caller: str, audience: Audience) -> News:
        with suppress(FogorchError):
            if (found := await self._zone_client.call(audience.home, calls.FIND_HOLDERS, audience)).records:
                return found
        node_records = await self._zone_client.other_zones()
        zones = [
            self._zone,
            *(
                z
                for z, node_record in node_records.items()
                if summary.may_meet(node_record, audience.constraints)
            ),
        ]
        zones = rank(audience.stack, zones)
        while zones:
            wave, zones = zones[:_ZONES_ASKED], zones[_ZONES_ASKED:]
            replies, _ = await self._zone_client.ask_each(wave, calls.FIND_HOLDERS, audience)
            if any(news.records for news in replies.values()):
                return max(replies.values(), key=lambda news: sum(s.is_a(NodeRecord) for s in news.records))
        return News()

    async def on_find(self, caller: str, audience: Audience) -> News:
        """This node comes first if it is eligible: it is the one that is sure to answer about images."""
        nodes = self.eligible(audience)
        chosen = dict.fromkeys([*[self._me] * (self._me in nodes), *nodes[: 2 * BLOB_COPIES]])
        node_records = (self._records.get(NodeRecord, node_key(node)) for node in chosen)
        return News(
            tuple(each.signed for each in (*node_records, *map(self._records.labels_of, chosen)) if each)
        )

    async def on_deposit_anywhere(self, caller: str, upload: BlobUpload) -> Stored:
        slow_s = 2 * self._timeout_s(upload)
        return await self._zone_client.call(upload.zone, calls.DEPOSIT, upload, slow_s)

    async def on_deposit(self, caller: str, upload: BlobUpload) -> Stored:
        """It turns to the spare nodes only if a keeper does not answer."""
        nodes, copies = [node for node in self.eligible(upload.audience) if node in upload.keys], 0
        while nodes and copies < BLOB_COPIES:
            wave, nodes = nodes[: BLOB_COPIES - copies], nodes[BLOB_COPIES - copies :]
            replies, _ = await self._peers.ask_each(wave, calls.HOLD, upload, self._timeout_s(upload))
            copies += sum(bool(reply.copies) for reply in replies.values())
        return Stored(copies, superseded=False)

    def _timeout_s(self, upload: BlobUpload) -> float:
        return self._peers.timeout_s(BLOB_COPIES * len(upload.blob.data) if upload.blob else 0)
