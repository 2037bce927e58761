"""Moves a blob piece by piece."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fogorch.errors import StoreError
from fogorch.learning.federated.transfers import Offset, Piece
from fogorch.rpc.pipes import Chunk


def send(call: Callable[[Piece], Offset], first: Piece, read: Callable[[int], bytes]) -> None:
    """`read` gives the piece at an offset. The other end says which one it wants next."""
    offset = 0
    while offset < first.blob.size:
        offset = call(replace(first, offset=offset, data=read(offset))).wanted


def fetch(call: Callable[[Piece], Chunk], first: Piece) -> Iterator[bytes]:
    for offset in (offset for offset in first.blob.offsets if offset >= first.offset):
        data = call(replace(first, offset=offset)).data
        if len(data) != first.blob.piece_size(offset):
            raise StoreError(f"the stored copy of {first.name} is damaged")
        yield data
