"""A zone's part in a transfer: it takes users' uploads, and hands chunks to users and to other zones.

The node that is called keeps nothing by that. It passes each piece to or from the node that has the blob.
"""

from dataclasses import dataclass, replace

from fogorch.errors import FogorchError, StoreError
from fogorch.records.blobs import BLOB_COPIES, BlobQuery, BlobStatus, ChunkQuery, ChunkReply, ChunkUpload
from fogorch.rpc import calls
from node_agent.blobs.holders import Holders
from node_agent.blobs.store import BlobStore
from node_agent.blobs.uplink import Uplink
from node_agent.clock import Clock
from node_agent.store.write_buffer import WriteBuffer
from node_agent.transport.peers import Peers
from node_agent.zones.client import ZoneClient


@dataclass(eq=False, repr=False)
class BlobService:
    _me: str
    _zone: str
    _clock: Clock
    _buffer: WriteBuffer
    _peers: Peers
    _zone_client: ZoneClient
    _holders: Holders
    _uplink: Uplink
    _blob_store: BlobStore

    async def on_locate(self, caller: str, query: BlobQuery) -> BlobStatus:
        found = await self._holders.survey(query, widely=True)
        best = next(iter(found), BlobStatus(self._me))
        return replace(best, is_stalled=any(status.is_stalled for status in found))

    async def on_download(self, caller: str, query: ChunkQuery) -> ChunkReply:
        asked_at = self._clock.now()
        reply = await self._peers.call(query.node, calls.READ_CHUNKS, query)
        return replace(reply, pause_s=self._uplink.pause_s(sum(map(len, reply.data)), asked_at))

    async def on_upload_anywhere(self, caller: str, upload: ChunkUpload) -> BlobStatus:
        """On its way to the stack's home, an upload counts against this zone's limit too."""
        home = upload.audience.home
        pause_s = self._pause_s(upload) if home != self._zone else 0.0
        status = await self._zone_client.call_slow(home, calls.UPLOAD_CHUNKS, upload)
        return replace(status, pause_s=max(pause_s, status.pause_s))

    async def on_upload(self, caller: str, upload: ChunkUpload) -> BlobStatus:
        pause_s = self._pause_s(upload)
        if upload.node:
            status = await self._peers.call(upload.node, calls.STORE_CHUNKS, upload)
        else:
            status = await self._store_anywhere(upload)
        kept = await self._spread(upload, status) if status.is_complete else []
        copying = tuple(each.done_bytes for each in kept if not each.is_complete)
        return replace(status, pause_s=pause_s, copies=len(kept) - len(copying), copying=copying)

    async def on_store(self, caller: str, upload: ChunkUpload) -> BlobStatus:
        audience, blob_store = upload.audience, self._blob_store
        status = await blob_store.begin(audience, upload.name)
        if not status.is_complete:
            await blob_store.put(audience.stack, upload.pieces, status.total_bytes)
            if not upload.is_last:
                return replace(status, missing=())
            status = await blob_store.begin(audience, upload.name)
        if status.is_complete:
            await self._buffer.flush()
        return status

    def _pause_s(self, upload: ChunkUpload) -> float:
        return self._uplink.pause_s(sum(len(piece.data) for piece in upload.pieces), self._clock.now())

    async def _store_anywhere(self, upload: ChunkUpload) -> BlobStatus:
        """Prefers the node that has most of the blob or of an earlier version, and then this one."""
        found = await self._holders.survey(BlobQuery(upload.audience, upload.name), widely=False)
        found.sort(key=lambda s: (s.done_bytes, s.has_others, s.node == self._me), reverse=True)
        nodes = dict.fromkeys([*(status.node for status in found), *self._holders.in_turn(upload.audience)])
        failure = None
        for node in (node for node in nodes if node not in upload.failed):
            try:
                return await self._peers.call(node, calls.STORE_CHUNKS, upload)
            except FogorchError as error:
                failure = failure or error
        cause = f": {failure}" if failure else ""
        raise StoreError(f"no node of zone {self._zone} could store the stack's files and secrets{cause}")

    async def _spread(self, upload: ChunkUpload, first: BlobStatus) -> list[BlobStatus]:
        """Returns the status of each copy. A further node is asked only in place of one that keeps none."""
        nodes = [node for node in self._holders.in_turn(upload.audience) if node not in upload.failed]
        query, kept = BlobQuery(upload.audience, upload.name), dict[str, BlobStatus]()
        while nodes and (lacking := BLOB_COPIES - len(kept)):
            wave, nodes = nodes[:lacking], nodes[lacking:]
            replies = await self._peers.try_each(wave, calls.FETCH_BLOB, query)
            kept |= {node: status for node, status in replies.items() if not status.is_stalled}
        return [*(kept | {first.node: first}).values()]
