"""Rendezvous hashing: nodes that know the same members agree on an order for any key, with no messages."""

import hashlib
from collections.abc import Iterable


def weight(key: str, node: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{key}\0{node}".encode(), digest_size=8).digest())


def rank(key: str, nodes: Iterable[str]) -> list[str]:
    return sorted(nodes, key=lambda node: weight(key, node), reverse=True)


def ranks_first(key: str, node: str, nodes: Iterable[str]) -> bool:
    """Stops at the first better node, which makes this cheap for all but the winner."""
    own = weight(key, node)
    return all(weight(key, other) <= own for other in nodes)
