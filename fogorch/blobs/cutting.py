"""Cuts content into a tree of chunks, at places that the content itself chooses.

An index, too, ends after a child whose digest says so. So a small change makes a leaf or two anew, and one
index on each level. A chunk's key is an HMAC of what it holds, under a secret that no node has: equal pieces
give equal chunks, and nobody without the secret can test a guess.
"""

import hmac
import io
from collections.abc import Iterator
from typing import NamedTuple

import zstandard
from pyfastcdc import FastCDC

from fogorch.blobs.chunks import INDEX, LEAF, MAX_LEAF_BYTES, digest_of, padded, ref_of
from fogorch.codec import wire
from fogorch.errors import InputError, ProtocolError
from fogorch.records.blobs import ChunkIndex, ChunkRef
from fogorch.security.encryption import Cipher
from fogorch.spec.bundles import Content

_USUAL_LEAF_BYTES = 16 * 1024
_FEWEST_CHILDREN, _USUAL_CHILDREN, _MOST_CHILDREN = 16, 32, 128


class _Node(NamedTuple):
    ref: ChunkRef
    key: bytes


class ChunkTree:
    """Holds only the indexes. A leaf is made again from the content whenever it is read."""

    def __init__(self, content: Content, secret: bytes) -> None:
        self._content, self._secret = content, secret
        self._compressor = zstandard.ZstdCompressor()
        self._indexes: dict[bytes, bytes] = {}
        self._spans: dict[bytes, tuple[int, int]] = {}
        level = list(self._leaves())
        while len(level) > 1:
            level = list(map(self._index, _runs(level)))
        self.root, self.key = level[0]

    def read(self, digest: bytes) -> bytes:
        if digest in self._indexes:
            return self._indexes[digest]
        if digest not in self._spans:
            raise ProtocolError("a node has asked for a chunk that the blob does not have")
        chunk, _ = self._leaf(self._content.read(*self._spans[digest]))
        if digest_of(chunk) != digest:
            raise InputError("a file has changed while it was being sent; deploy again")
        return chunk

    def _leaves(self) -> Iterator[_Node]:
        # With a public seed, the sizes of the chunks would give a known file away.
        seed = int.from_bytes(hmac.digest(self._secret, b"seed", "sha256")[:4])
        cutter = FastCDC(_USUAL_LEAF_BYTES, max_size=MAX_LEAF_BYTES, normalized_chunking=2, seed=seed)
        for piece in cutter.cut_stream(_Reader(self._content.pieces())):
            yield self._note_leaf(bytes(piece.data), piece.offset)
        if not self._spans:
            yield self._note_leaf(b"", 0)

    def _note_leaf(self, data: bytes, offset: int) -> _Node:
        chunk, key = self._leaf(data)
        ref = ref_of(chunk)
        self._spans[ref.digest] = (offset, len(data))
        return _Node(ref, key)

    def _leaf(self, data: bytes) -> tuple[bytes, bytes]:
        packed = padded(self._compressor.compress(data))
        key = hmac.digest(self._secret, LEAF + packed, "sha256")
        return LEAF + Cipher(key).encrypt(packed), key

    def _index(self, children: list[_Node]) -> _Node:
        keys = b"".join(child.key for child in children)
        key = hmac.digest(self._secret, INDEX + keys, "sha256")
        index = ChunkIndex(tuple(child.ref for child in children), Cipher(key).encrypt(keys))
        ref = ref_of(chunk := INDEX + wire.encode(index))
        self._indexes[ref.digest] = chunk
        return _Node(ref, key)


def _runs(level: list[_Node]) -> Iterator[list[_Node]]:
    run: list[_Node] = []
    for node in level:
        run.append(node)
        is_end = len(run) >= _FEWEST_CHILDREN and node.ref.digest[0] % _USUAL_CHILDREN == 0
        if is_end or len(run) == _MOST_CHILDREN or node is level[-1]:
            yield run
            run = []


class _Reader:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._piece = filter(None, pieces), io.BytesIO()

    def read(self, n: int) -> bytes:
        if not (data := self._piece.read(n)):
            self._piece = io.BytesIO(next(self._pieces, b""))
        return data or self._piece.read(n)
