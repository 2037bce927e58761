"""The blobs on this node's disk. They are ciphertext, so any node may keep them and pass them on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fogorch.blobs.chunks import MAX_CHUNK_BYTES, content_of, digest_of
from fogorch.blobs.keys import is_checked, root_of
from fogorch.blobs.pacing import MAX_PIECE_BYTES
from fogorch.errors import InputError, NotFoundError, ProtocolError, StoreError
from fogorch.records.blobs import (
    Audience,
    BlobQuery,
    BlobStatus,
    ChunkPiece,
    ChunkQuery,
    ChunkRange,
    ChunkReply,
)
from fogorch.spec.bundles import MAX_SECRET_BYTES, MAX_STACK_BYTES
from fogorch.spec.names import check_name, owner_of
from fogorch.spec.resources import format_size
from node_agent.blobs.chunk_space import ChunkSpace
from node_agent.blobs.disk import ChunkDisk
from node_agent.blobs.key_store import KeyStore
from node_agent.signals import Signal
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer

MAX_PROVIDER_BYTES = 4 * MAX_STACK_BYTES

_MAX_UNFINISHED_BYTES = 2 * MAX_CHUNK_BYTES
_MAX_UNFINISHED = 256


@dataclass(frozen=True, slots=True)
class StoredBlob:
    audience: Audience
    is_complete: bool = False


BLOBS = Table("blobs", StoredBlob)
"""By `STACK/NAME`."""


@dataclass(frozen=True, slots=True)
class OpenBlob:
    """Each loop over it reads the content anew, and blocks."""

    space: ChunkSpace
    root: bytes
    key: bytes

    def __iter__(self) -> Iterator[bytes]:
        return content_of(self.root, self.key, self.space.read)

    def whole(self) -> bytes:
        content = bytearray()
        for piece in self:
            content += piece
            if len(content) > MAX_SECRET_BYTES:
                raise ProtocolError(f"a secret is over {format_size(MAX_SECRET_BYTES)}")
        return bytes(content)


@dataclass(eq=False, repr=False)
class BlobStore:
    _me: str
    _queue_s: float
    _buffer: WriteBuffer
    _disk: ChunkDisk
    _keys: KeyStore
    _is_provider: Callable[[str], object]

    def __post_init__(self) -> None:
        self.index = StoredDict(self._buffer, BLOBS)
        self.wanted: Signal[[str, str]] = Signal()
        """Emitted with the stack and the name of a blob, whenever something is done to get it."""
        self.damaged: Signal[[str]] = Signal()
        """Emitted with a stack whose blobs have turned out to lack chunks."""
        self._spaces: dict[str, ChunkSpace] = {}
        self._unfinished: dict[bytes, bytearray] = {}
        """The starts of chunks that are on their way, the oldest first."""

    def has(self, stack: str, name: str) -> bool:
        stored = self.index.get(f"{stack}/{name}")
        return stored is not None and stored.is_complete

    def of(self, stack: str) -> dict[str, StoredBlob]:
        prefix = f"{stack}/"
        return {key.removeprefix(prefix): self.index[key] for key in self.index if key.startswith(prefix)}

    async def unclaimed(self) -> list[str]:
        """Returns the stacks that have chunks here and no blobs, as after a loss of state."""
        return [stack for stack in await self._disk.run(self._disk.spaces) if not self.of(stack)]

    async def status(self, stack: str, name: str) -> BlobStatus:
        """What is `missing` has a length of 0 if that is the root, whose size only its holders know."""
        root, space = root_of(name), self._space(stack)
        found = await self._disk.run(partial(space.survey, root))
        lacking, missing = (
            {ref.digest: ref.size_bytes for ref in found.missing} if found.root else {root: 0},
            [],
        )
        for digest, size_bytes in lacking.items():
            if (offset := len(self._unfinished.get(digest, b""))) >= size_bytes > 0:
                del self._unfinished[digest]  # Its sender lied about the size.
                offset = 0
            missing.append(ChunkRange(digest, offset, max(0, size_bytes - offset)))
        sizes = (found.root.size_bytes, found.done_bytes, found.root.tree_bytes) if found.root else (0, 0, 0)
        has_others = any(stored.is_complete and other != name for other, stored in self.of(stack).items())
        return BlobStatus(
            self._me, *sizes, found.is_complete, has_others, queue_s=self._queue_s, missing=tuple(missing)
        )

    async def begin(self, audience: Audience, name: str) -> BlobStatus:
        """Notes that the blob is wanted, and that it is complete once that is so. Returns its status."""
        key = f"{check_name('stack', audience.stack)}/{name}"
        if not root_of(name):
            raise ProtocolError(f"{name[:80]!r} has no chunks")
        self.index.setdefault(key, StoredBlob(audience))
        self.wanted.emit(audience.stack, name)
        status = await self.status(audience.stack, name)
        if status.is_complete and not self.has(audience.stack, name):
            await self._disk.run(self._disk.flush)
        if key in self.index and status.is_complete != self.index[key].is_complete:
            self.index[key] = StoredBlob(audience, status.is_complete)
        return status

    async def put(self, stack: str, pieces: Sequence[ChunkPiece], blob_bytes: int) -> None:
        """Stores each chunk that these pieces complete. A large blob leaves more of the disk free."""
        chunks = {piece.digest: chunk for piece in pieces if (chunk := self._join(piece))}
        owner, space = owner_of(stack), self._space(stack)
        stacks = {each.audience.stack for each in self.index.values()} if self._is_provider(owner) else ()
        owned = [self._space(each) for each in stacks if owner_of(each) == owner]

        def write() -> None:
            if sum(each.size_bytes for each in owned) > MAX_PROVIDER_BYTES:
                raise StoreError(
                    f"{self._me} keeps {format_size(MAX_PROVIDER_BYTES)} of {owner}'s files already"
                )
            sound = {digest: chunk for digest, chunk in chunks.items() if digest_of(chunk) == digest}
            space.write(sound, blob_bytes)
            if len(sound) < len(chunks):
                raise ProtocolError("a chunk is damaged or forged")

        await self._disk.run(write)

    async def open(self, name: str, stack: str) -> OpenBlob:
        """A request can name any blob, so each stack has chunks and keys of its own."""
        if not self.has(stack, name) or not (key := self._keys.get(stack, name)):
            raise NotFoundError(f"{self._me} has no blob {name[:12]}")
        blob = OpenBlob(self._space(stack), root_of(name), key)
        if not is_checked(name):
            try:
                await self._disk.run(lambda: next(iter(blob)))
            except ProtocolError:
                self._keys.drop(stack, name)
                raise NotFoundError(f"{self._me} was given a wrong key for the blob {name[:12]}") from None
        return blob

    async def read(self, name: str, stack: str) -> bytes:
        """For a secret or a login, which fits in memory."""
        return await self._disk.run((await self.open(name, stack)).whole)

    async def note_damage(self, stack: str) -> bool:
        """Returns whether reading has shown chunks to be lost. Their blobs are then to be fetched again."""
        space = self._space(stack)
        if not space.has_lost_chunks:
            return False
        space.has_lost_chunks = False
        await self._disk.run(space.scrub)
        for name, stored in self.of(stack).items():
            if stored.is_complete:
                found = await self._disk.run(partial(space.survey, root_of(name)))
                if not found.is_complete and self.has(stack, name):
                    self.index[f"{stack}/{name}"] = replace(stored, is_complete=False)
        self.damaged.emit(stack)
        return True

    async def drop(self, stack: str, names: Sequence[str]) -> None:
        """Also deletes all of the stack's chunks that no other of its blobs has."""
        for name in names:
            self.index.pop(f"{stack}/{name}", None)
        await self._disk.run(partial(self._space(stack).keep_only, list(map(root_of, self.of(stack)))))

    async def on_status(self, caller: str, query: BlobQuery) -> BlobStatus:
        return replace(await self.status(query.audience.stack, query.name), missing=())

    async def on_read(self, caller: str, query: ChunkQuery) -> ChunkReply:
        if (
            sum(wanted.length for wanted in query.ranges) > MAX_PIECE_BYTES
            or len(query.ranges) > _MAX_UNFINISHED
        ):
            raise InputError(f"one call carries at most {format_size(MAX_PIECE_BYTES)} of chunks")
        space = self._space(query.stack)
        data = await self._disk.run(lambda: tuple(map(space.read_range, query.ranges)))
        await self.note_damage(query.stack)
        return ChunkReply(data)

    def _space(self, stack: str) -> ChunkSpace:
        """What is known of a space is remembered only while it has blobs."""
        space = self._spaces.get(stack) or ChunkSpace(self._disk, check_name("stack", stack))
        if any(key.startswith(f"{stack}/") for key in self.index):
            self._spaces[stack] = space
        else:
            self._spaces.pop(stack, None)
        return space

    def _join(self, piece: ChunkPiece) -> bytes:
        """Returns the chunk if this piece is its last. A piece that comes twice does no harm."""
        if not piece.offset + len(piece.data) <= piece.size_bytes <= MAX_CHUNK_BYTES:
            raise ProtocolError("a piece does not fit its chunk")
        unfinished = self._unfinished
        start = unfinished.pop(piece.digest, bytearray())
        if piece.offset <= len(start):
            start[piece.offset : piece.offset + len(piece.data)] = piece.data
        if len(start) >= piece.size_bytes:
            return bytes(start)
        unfinished[piece.digest] = start
        while len(unfinished) > _MAX_UNFINISHED or sum(map(len, unfinished.values())) > _MAX_UNFINISHED_BYTES:
            del unfinished[next(iter(unfinished))]
        return b""
