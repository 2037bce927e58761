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
        return next(iter(await self._holders.survey(query, widely=True)), BlobStatus(self._me))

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
        copies = await self._spread(upload, status.node) if status.is_complete else 0
        return replace(status, pause_s=pause_s, copies=copies)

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
        failure = None
        for node in dict.fromkeys(
            [*(status.node for status in found), *self._holders.in_turn(upload.audience)]
        ):
            try:
                return await self._peers.call(node, calls.STORE_CHUNKS, upload)
            except FogorchError as error:
                failure = failure or error
        raise StoreError(f"no node of zone {self._zone} could store the stack's files and secrets: {failure}")

    async def _spread(self, upload: ChunkUpload, holder: str) -> int:
        """Returns the number of copies. A further node is asked only in place of one that cannot keep one."""
        nodes, keepers = self._holders.in_turn(upload.audience), set[str]()
        while nodes and len(keepers) < BLOB_COPIES:
            wave, nodes = nodes[: BLOB_COPIES - len(keepers)], nodes[BLOB_COPIES - len(keepers) :]
            replies = await self._peers.try_each(
                wave, calls.FETCH_BLOB, BlobQuery(upload.audience, upload.name)
            )
            keepers |= {node for node, status in replies.items() if not status.is_stalled}
        return len(keepers | {holder})
