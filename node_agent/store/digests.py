"""Lets two nodes see that they hold different records, even if someone has chosen records to hide that.

Hashes are sorted and hashed again. Their XOR would not do, since whoever authors a few hundred records can
give it any value.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from fogorch.security.signing import Verified
from node_agent.store.opaque import stated_key

BUCKETS = 32
SALT_BITS = 16
_CHECK_BITS = 64 - SALT_BITS


class HashTree:
    """A Merkle tree of two levels: the root, and a leaf for each bucket of keys."""

    def __init__(self) -> None:
        self._buckets: list[dict[str, Verified[Any]]] = [{} for _ in range(BUCKETS)]
        self._leaves = [b""] * BUCKETS
        self._root = b""
        """Hashes are worked out when they are asked for, and are empty until then."""

    @property
    def leaves(self) -> list[bytes]:
        for index, leaf in enumerate(self._leaves):
            self._leaves[index] = leaf or hash_of(entry.hash for entry in self._buckets[index].values())
        return self._leaves

    @property
    def root(self) -> bytes:
        self._root = self._root or hash_of(self.leaves)
        return self._root

    def add(self, entry: Verified[Any]) -> None:
        self._changing(entry)[entry.key] = entry

    def remove(self, entry: Verified[Any]) -> None:
        del self._changing(entry)[entry.key]

    def entries_in(self, buckets: Iterable[int]) -> Iterator[Verified[Any]]:
        wanted = set(buckets)
        return (e for index, bucket in enumerate(self._buckets) if index in wanted for e in bucket.values())

    def _changing(self, entry: Verified[Any]) -> dict[str, Verified[Any]]:
        index = zlib.crc32(stated_key(entry.key).encode()) % BUCKETS
        self._leaves[index] = self._root = b""
        return self._buckets[index]


def hash_of(hashes: Iterable[bytes]) -> bytes:
    """The same for any order."""
    return hashlib.sha256(b"".join(sorted(hashes))).digest()


def checksum(full: bytes, salt: int) -> int:
    """Shortens a hash to 64 bits that begin with their own salt.

    Two hashes can be made to collide under one salt, and the next salt tells them apart.
    """
    salt %= 1 << SALT_BITS
    check = hashlib.blake2b(full, digest_size=_CHECK_BITS // 8, salt=salt.to_bytes(SALT_BITS // 8))
    return salt << _CHECK_BITS | int.from_bytes(check.digest())


def is_checksum_of(full: bytes, stated: int) -> bool:
    return stated == checksum(full, stated >> _CHECK_BITS)
