"""Release 0.1.0 kept each blob whole in the node's state. Each becomes one chunk, under the same name."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.codec import wire
from fogorch.errors import ProtocolError, StoreError
from fogorch.records.blobs import Blob, ChunkPiece
from node_agent.blobs.key_store import BlobInfo, KeyStore
from node_agent.blobs.store import BlobStore
from node_agent.clock import sleep
from node_agent.routines import Routines
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer

OLD_KEYS = Table("dockets", BlobInfo)
OLD_BLOBS = Table("parcels", Blob)

_RETRY_S = 10.0

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class BlobMigration:
    """The old rows go only after the chunk is on disk, and with the write that adds the new ones."""

    _routines: Routines
    _buffer: WriteBuffer
    _blob_store: BlobStore
    _keys: KeyStore

    async def begin(self) -> None:
        """On a full disk, it goes on in the background."""
        old = StoredDict(self._buffer, OLD_KEYS)
        try:
            await self._move(old)
        except StoreError as error:
            log.warning("the files and secrets of stacks cannot be used until there is room: %s", error)
            self._routines.spawn(self._retry(old))

    async def _retry(self, old: StoredDict[BlobInfo]) -> None:
        while old:
            await sleep(_RETRY_S)
            with suppress(StoreError):
                await self._move(old)

    async def _move(self, old: StoredDict[BlobInfo]) -> None:
        for name, info in list(old.items()):
            if blob := await self._buffer.read(OLD_BLOBS, name):
                chunk = wire.encode(blob)
                with suppress(ProtocolError):  # A damaged one is fetched again.
                    piece = ChunkPiece(bytes.fromhex(name), 0, len(chunk), chunk)
                    await self._blob_store.put(info.audience.stack, [piece], 0)
                await self._blob_store.begin(info.audience, name)
            self._keys.index[f"{info.audience.stack}/{name}"] = replace(info, size_bytes=0)
            self._buffer.put(OLD_BLOBS, name, None)
            del old[name]
