"""A blob is a tree of chunks, each filed under the SHA-256 of its bytes.

A leaf holds a piece of the content, compressed and then encrypted. An index lists its children in the clear,
and their keys encrypted. So any node can check, store and pass on a whole blob, and the key of the root opens
that blob and no other. A blob of release 0.1.0 is one chunk, with its content encrypted whole.
"""

import hashlib
from collections.abc import Callable, Iterator

import zstandard

from fogorch.codec import wire
from fogorch.errors import ProtocolError
from fogorch.records.blobs import Blob, ChunkIndex, ChunkRef
from fogorch.security.encryption import Cipher

LEAF, INDEX = b"\0", b"\1"
"""A chunk's first byte. With any other, it is an encoded `Blob`."""

KEY_BYTES = 32
MAX_LEAF_BYTES = 64 * 1024
MAX_CHUNK_BYTES = 8 * 2**20
MAX_DEPTH = 12

_PADDING_BYTES = 64

Read = Callable[[bytes], bytes]
"""Returns the chunk with that digest, or raises."""


def digest_of(chunk: bytes) -> bytes:
    return hashlib.sha256(chunk).digest()


def padded(data: bytes) -> bytes:
    """So that the size of a ciphertext says little about a password."""
    return data + bytes(-len(data) % _PADDING_BYTES)


def children_of(chunk: bytes) -> tuple[ChunkRef, ...]:
    return wire.decode(ChunkIndex, chunk[1:]).children if chunk.startswith(INDEX) else ()


def ref_of(chunk: bytes) -> ChunkRef:
    below = sum(child.tree_bytes for child in children_of(chunk))
    return ChunkRef(digest_of(chunk), len(chunk), len(chunk) + below)


def content_of(digest: bytes, key: bytes, read: Read, depth: int = 0) -> Iterator[bytes]:
    """Yields the content under a chunk, a leaf at a time."""
    chunk, cipher = read(digest), Cipher(key[:KEY_BYTES])
    if chunk.startswith(LEAF):
        yield _decompress(cipher.decrypt(chunk[1:]))
    elif chunk.startswith(INDEX):
        check_depth(depth)
        index = wire.decode(ChunkIndex, chunk[1:])
        keys = cipher.decrypt(index.keys)
        for number, child in enumerate(index.children):
            yield from content_of(child.digest, keys[number * KEY_BYTES :], read, depth + 1)
    else:
        yield cipher.decrypt(wire.decode(Blob, chunk).data)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ProtocolError(f"a blob's tree is more than {MAX_DEPTH} levels deep")


def _decompress(frame: bytes) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= MAX_LEAF_BYTES:
            raise ProtocolError("a chunk holds more than a chunk may")
        return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=True)
    except zstandard.ZstdError as error:
        raise ProtocolError(f"a chunk cannot be unpacked: {error}") from None
