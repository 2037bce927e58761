"""The chunks of one stack, as trees. All of this blocks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from fogorch.blobs.chunks import MAX_CHUNK_BYTES, check_depth, children_of, digest_of, ref_of
from fogorch.errors import NotFoundError, ProtocolError
from fogorch.records.blobs import ChunkRange, ChunkRef
from node_agent.blobs.disk import ChunkDisk

_MISSING_AT_ONCE = 64


@dataclass(slots=True)
class TreeSurvey:
    """`missing` are the first few chunks that a tree lacks, and `done_bytes` counts those before them.

    With no `root`, that is what is missing.
    """

    root: ChunkRef | None
    done_bytes: int = 0
    missing: list[ChunkRef] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return self.root is not None and not self.missing


class ChunkSpace:
    def __init__(self, disk: ChunkDisk, name: str) -> None:
        self.has_lost_chunks = False
        """Set when a chunk that was to be read is gone or damaged."""
        self._disk, self._name = disk, name
        self._whole: set[bytes] = set()
        """Indexes that were found to have all their chunks."""
        self._size_bytes: int | None = None

    @property
    def size_bytes(self) -> int:
        if self._size_bytes is None:
            self._size_bytes = sum(size for _, size in self._disk.chunks(self._name))
        return self._size_bytes

    def read(self, digest: bytes) -> bytes:
        if not (chunk := self._sound(digest)):
            self.has_lost_chunks = True
            raise NotFoundError(f"a chunk of the files of {self._name} is damaged")
        return chunk

    def read_range(self, wanted: ChunkRange) -> bytes:
        """Empty if the chunk is missing. It is checked when its start is asked for."""
        if wanted.offset:
            return self._disk.read(self._name, wanted.digest, wanted.offset, wanted.length)
        return self._sound(wanted.digest)[: wanted.length]

    def write(self, chunks: Mapping[bytes, bytes], spare_bytes: int) -> None:
        self._disk.write(self._name, chunks, spare_bytes)
        if self._size_bytes is not None:
            self._size_bytes += sum(map(len, chunks.values()))

    def scrub(self) -> None:
        """Deletes every damaged chunk, since a disk seldom spoils only one."""
        for digest, _ in list(self._disk.chunks(self._name)):
            self._sound(digest)
        self._whole, self._size_bytes, self.has_lost_chunks = set(), None, False

    def survey(self, root: bytes) -> TreeSurvey:
        if self.has_lost_chunks:
            self._whole = set()
        chunk = self._sound(root)
        found = TreeSurvey(ref_of(chunk) if chunk else None)
        if found.root:
            self._visit(found.root, found, depth=0)
        return found

    def keep_only(self, roots: Collection[bytes]) -> None:
        """Deletes every chunk that is in none of these trees."""
        self._whole, self._size_bytes = set(), None
        if not roots:
            return self._disk.remove_space(self._name)
        kept = set(self._under(roots))
        for digest in [digest for digest, _ in self._disk.chunks(self._name) if digest not in kept]:
            self._disk.remove(self._name, digest)
        return None

    def _visit(self, ref: ChunkRef, found: TreeSurvey, depth: int) -> bool:
        """Returns whether all under `ref` is here."""
        check_depth(depth)
        if ref.digest in self._whole or (
            ref.is_leaf and self._disk.size_of(self._name, ref.digest) == ref.size_bytes > 0
        ):
            found.done_bytes += ref.tree_bytes
            return True
        if not (chunk := self._sound(ref.digest)):
            found.missing.append(ref)
            return False
        if len(chunk) != ref.size_bytes:
            raise ProtocolError("an index has the wrong size for a chunk")
        found.done_bytes, is_whole = found.done_bytes + len(chunk), True
        for child in children_of(chunk):
            if len(found.missing) == _MISSING_AT_ONCE:
                return False
            is_whole &= self._visit(child, found, depth + 1)
        if is_whole:
            self._whole.add(ref.digest)
        return is_whole

    def _under(self, roots: Iterable[bytes]) -> Iterator[bytes]:
        waiting = list(seen := set(roots))
        while waiting:
            yield (digest := waiting.pop())
            with suppress(ProtocolError):
                for child in children_of(self._sound(digest)):
                    if child.is_leaf:
                        yield child.digest
                    elif child.digest not in seen:
                        seen.add(child.digest)
                        waiting.append(child.digest)

    def _sound(self, digest: bytes) -> bytes:
        """Returns the chunk if it has that digest. A damaged one is deleted, to be fetched again."""
        chunk = self._disk.read(self._name, digest, 0, MAX_CHUNK_BYTES)
        if chunk and digest_of(chunk) != digest:
            self._disk.remove(self._name, digest)
            self.has_lost_chunks = True
            return b""
        return chunk
