"""Finds nodes to keep a blob, takes it to them, and fetches it from whoever has it."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from fogorch.errors import FogorchError, NotFoundError
from fogorch.records.blobs import KEEPERS, Audience, BlobReply, BlobRequest, BlobUpload
from fogorch.records.members import Liveness, NodeRecord, node_key
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Stored
from fogorch.spec.ranking import rank
from node_agent.blobs.store import BlobStore
from node_agent.gossip.broadcast import transfer_timeout_s
from node_agent.membership.knowledge import Knowledge
from node_agent.zones import summary
from node_agent.zones.client import ZoneClient

_ZONES_ASKED = 32


class BlobTransfers:
    def __init__(self, knowledge: Knowledge, blob_store: BlobStore, zone_client: ZoneClient) -> None:
        self.blob_store = blob_store
        self._k = knowledge
        self._zone_client = zone_client
        self._fetching: dict[str, asyncio.Task[None]] = {}
        knowledge.router.add(calls.FIND_KEEPERS, self._on_find_anywhere)
        knowledge.router.add(calls.DEPOSIT, self._on_deposit_anywhere)
        knowledge.router.add(calls.RETRIEVE, self._on_retrieve)
        knowledge.for_zone.add(calls.FIND_KEEPERS, self._on_find)
        knowledge.for_zone.add(calls.DEPOSIT, self._on_deposit)
        knowledge.for_zone.add(calls.COLLECT, self._on_collect)

    def eligible(self, audience: Audience) -> list[str]:
        """This zone's live nodes of that audience, its keepers first."""
        members = self._k.membership.members
        alive = (members[node] for node in self._k.membership.named(Liveness.ALIVE))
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
                self._fetching[name] = self._k.routines.spawn(self._search(name, audience))
                self._fetching[name].add_done_callback(lambda _: self._fetching.pop(name))
            await asyncio.shield(self._fetching[name])
        if name not in self.blob_store.index:
            raise NotFoundError(
                "no node that answers has its files or secrets; if those are gone, deploy it again"
            )

    async def _search(self, name: str, audience: Audience) -> None:
        k = self._k
        node_record, request = k.records.entries[node_key(k.me)], k.records.requests.get(audience.stack)
        node_labels = k.labels_of(k.me)
        wanted = BlobRequest(
            name, audience, node_record.signed, node_labels=node_labels.signed if node_labels else None
        )
        for zone in dict.fromkeys([k.zone, *(request.record.blob_zones if request else ()), audience.home]):
            with suppress(FogorchError):
                found = await self._on_retrieve(k.me, replace(wanted, zone=zone))
                if found.blob:
                    return await self.blob_store.put(name, found.blob, found.key)
        return None

    async def _on_retrieve(self, caller: str, wanted: BlobRequest) -> BlobReply:
        k, slow_s = self._k, 2 * self._k.timing.call_timeout_s
        if wanted.zone != k.zone:
            found = await self._zone_client.call(
                wanted.zone, calls.COLLECT, replace(wanted, peeks=True), slow_s
            )
            slow_s += 2 * transfer_timeout_s(k, found.size_bytes)
        return await self._zone_client.call(wanted.zone, calls.COLLECT, wanted, slow_s)

    async def _on_collect(self, caller: str, wanted: BlobRequest) -> BlobReply:
        """Last it asks the nodes that are not eligible, since one may have been until its labels changed."""
        k, nodes = self._k, self.eligible(wanted.audience)
        relabelled = [n for n in k.membership.present if n not in nodes and k.labels_of(n)]
        for wave in (nodes[:KEEPERS], nodes[KEEPERS:], relabelled):
            sizes, _ = await k.ask_each(wave, calls.SHARE, replace(wanted, peeks=True))
            holders = [node for node, found in sizes.items() if found.size_bytes]
            for node in k.rng.sample(holders, len(holders)):
                if wanted.peeks:
                    return sizes[node]
                found = await k.try_call(
                    node, calls.SHARE, wanted, transfer_timeout_s(k, sizes[node].size_bytes)
                )
                if found and found.blob and found.blob.name == wanted.name:
                    return found
        raise NotFoundError(f"no node of zone {k.zone} has the blob {wanted.name[:12]}")

    async def _on_find_anywhere(self, caller: str, audience: Audience) -> News:
        with suppress(FogorchError):
            if (found := await self._zone_client.call(audience.home, calls.FIND_KEEPERS, audience)).records:
                return found
        node_records = await self._zone_client.other_zones()
        zones = [
            self._k.zone,
            *(
                z
                for z, node_record in node_records.items()
                if summary.may_meet(node_record, audience.constraints)
            ),
        ]
        zones = rank(audience.stack, zones)
        while zones:
            wave, zones = zones[:_ZONES_ASKED], zones[_ZONES_ASKED:]
            replies, _ = await self._zone_client.ask_each(wave, calls.FIND_KEEPERS, audience)
            if any(news.records for news in replies.values()):
                return max(replies.values(), key=lambda news: sum(s.is_a(NodeRecord) for s in news.records))
        return News()

    async def _on_find(self, caller: str, audience: Audience) -> News:
        """This node comes first if it is eligible: it is the one that is sure to answer about images."""
        nodes = self.eligible(audience)
        chosen = dict.fromkeys([*[self._k.me] * (self._k.me in nodes), *nodes[: 2 * KEEPERS]])
        node_records = (self._k.records.get(NodeRecord, node_key(node)) for node in chosen)
        return News(tuple(each.signed for each in (*node_records, *map(self._k.labels_of, chosen)) if each))

    async def _on_deposit_anywhere(self, caller: str, upload: BlobUpload) -> Stored:
        slow_s = 2 * self._timeout_s(upload)
        return await self._zone_client.call(upload.zone, calls.DEPOSIT, upload, slow_s)

    async def _on_deposit(self, caller: str, upload: BlobUpload) -> Stored:
        """It turns to the spare nodes only if a keeper does not answer."""
        nodes, copies = [node for node in self.eligible(upload.audience) if node in upload.keys], 0
        while nodes and copies < KEEPERS:
            wave, nodes = nodes[: KEEPERS - copies], nodes[KEEPERS - copies :]
            replies, _ = await self._k.ask_each(wave, calls.HOLD, upload, self._timeout_s(upload))
            copies += sum(bool(reply.copies) for reply in replies.values())
        return Stored(copies, superseded=False)

    def _timeout_s(self, upload: BlobUpload) -> float:
        return transfer_timeout_s(self._k, KEEPERS * len(upload.blob.data) if upload.blob else 0)
