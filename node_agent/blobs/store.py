"""The blobs on this node's disk. One is given out only to a node of its audience, with its key sealed."""

from dataclasses import dataclass

from fogorch.errors import DeniedError, NotFoundError, ProtocolError, StoreError
from fogorch.records.backups import BackupOrder
from fogorch.records.blobs import (
    Audience,
    Blob,
    BlobReply,
    BlobRequest,
    BlobUpload,
    seal_key,
    unpack,
    unseal_key,
)
from fogorch.records.members import NodeLabels, NodeRecord, with_labels
from fogorch.records.node_view import check_facts, facts_of
from fogorch.rpc.messages import Stored
from fogorch.spec.names import owner_of
from fogorch.spec.resources import format_size
from node_agent.clock import Clock
from node_agent.signals import Signal
from node_agent.store.keyring import Keyring
from node_agent.store.records import RecordStore
from node_agent.store.tables import Table
from node_agent.store.write_buffer import WriteBuffer

MAX_BYTES = 512 * 2**20


@dataclass(frozen=True, slots=True)
class BlobInfo:
    audience: Audience
    key: bytes
    size_bytes: int


BLOB_INDEX = Table("dockets", BlobInfo)
BLOBS = Table("parcels", Blob)


@dataclass(eq=False, repr=False)
class BlobStore:
    _me: str
    _keyring: Keyring
    _clock: Clock
    _buffer: WriteBuffer
    _records: RecordStore

    def __post_init__(self) -> None:
        self.index = self._buffer.load(BLOB_INDEX)
        self.wanted_at: dict[str, float] = {}
        """When each blob was last sent here, or found to be needed."""
        self.stored: Signal[[str]] = Signal()
        """Emitted with the stack of each blob that has been stored."""

    async def put(self, name: str, blob: Blob, key: bytes) -> None:
        """`key` is sealed for this node."""
        if blob.name != name:
            raise ProtocolError(f"that is not the blob {name[:12]}")
        unpack(blob, unseal_key(key, name, self._keyring.credentials.key))
        self._check_room(blob)
        info = BlobInfo(blob.audience, key, len(blob.data))
        self._buffer.put(BLOBS, name, blob)
        self._buffer.put(BLOB_INDEX, name, info)
        await self._buffer.flush()
        self.index[name], self.wanted_at[name] = info, self._clock.now()
        self.stored.emit(blob.audience.stack)

    async def open(self, name: str, stack: str) -> bytes:
        """A request can name any hash, so a blob is given only to the stack that it was made for."""
        blob, key = await self._read(name)
        if blob.audience.stack != stack:
            raise DeniedError(f"the blob {name[:12]} is another stack's")
        return unpack(blob, key)

    def drop(self, name: str) -> None:
        del self.index[name]
        self.wanted_at.pop(name, None)
        self._buffer.put(BLOB_INDEX, name, None)
        self._buffer.put(BLOBS, name, None)

    async def on_store(self, caller: str, upload: BlobUpload) -> Stored:
        name = upload.name
        if name in self.index:
            self.wanted_at[name] = self._clock.now()
        elif upload.blob:
            await self.put(name, upload.blob, upload.keys.get(self._me, b""))
        return Stored(int(name in self.index), superseded=False)

    async def on_read(self, caller: str, wanted: BlobRequest) -> BlobReply:
        info = self.index.get(wanted.name)
        if not info or wanted.size_only:
            return BlobReply(info.size_bytes if info else 0)
        if wanted.reader.is_a(BackupOrder):
            order = self._records.vouch(BackupOrder, wanted.reader)
            order.record.check_author(order.author, self._keyring.trust)
        else:
            self._check_reader(wanted, info.audience)
        blob, key = await self._read(wanted.name)
        sealed = seal_key(key, wanted.name, self._keyring.trust.key_of(wanted.reader))
        return BlobReply(info.size_bytes, blob, sealed)

    async def _read(self, name: str) -> tuple[Blob, bytes]:
        info, blob = self.index.get(name), await self._buffer.read(BLOBS, name)
        if not info or not blob or blob.name != name:
            if name in self.index:
                self.drop(name)  # It is damaged, and will be fetched again.
            raise NotFoundError(f"{self._me} has no blob {name[:12]}")
        return blob, unseal_key(info.key, name, self._keyring.credentials.key)

    def _check_reader(self, wanted: BlobRequest, audience: Audience) -> None:
        """Judges by the labels that the reader shows or by those that this zone has, whichever are newer."""
        reader = self._records.verify_as(NodeRecord, wanted.reader)
        name, shown = reader.author.name, wanted.node_labels
        entries = (self._records.labels_of(name), shown and self._records.verify(shown))
        labels = (each.record for each in entries if each and isinstance(each.record, NodeLabels))
        facts = facts_of(reader.record, with_labels(reader.author, *labels))
        if refusal := check_facts(facts, audience.constraints):
            raise DeniedError(f"{name} may not read that of {audience.stack}: it is a node {refusal}")

    def _check_room(self, blob: Blob) -> None:
        """A provider may use only a quarter of the space, so that it cannot keep the others out."""
        owner, index = owner_of(blob.audience.stack), self.index.values()
        if len(blob.data) + sum(info.size_bytes for info in index) > MAX_BYTES:
            raise StoreError(f"{self._me} keeps {format_size(MAX_BYTES)} of stacks' files already")
        account = self._records.provider(owner)
        own = sum(info.size_bytes for info in index if owner_of(info.audience.stack) == owner)
        if account and len(blob.data) + own > MAX_BYTES / 4:
            raise StoreError(f"{self._me} keeps {format_size(MAX_BYTES / 4)} of {owner}'s files already")
