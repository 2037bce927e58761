"""Models of any size cross the network in pieces, so a transfer that breaks off goes on where it was."""

import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fogorch.codec.tags import tagged
from fogorch.errors import DeniedError, InputError, NotFoundError, ProtocolError, StoreError
from fogorch.learning.aggregation import Rule
from fogorch.learning.reasons import DropReason, InvalidModelError
from fogorch.rpc.pipes import Chunk
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed, Trust, require_author

PIECE_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class BlobRef:
    """Names some bytes. If they fit into one piece, they may come along as `data`."""

    sha512: str
    size: int
    data: bytes = b""

    def __post_init__(self) -> None:
        if not re.fullmatch("[0-9a-f]{128}", self.sha512):
            raise InputError("a checksum is a SHA-512 in lower-case hex")

    @property
    def offsets(self) -> range:
        return range(0, self.size, PIECE_BYTES)

    def without_data(self) -> Self:
        return replace(self, data=b"")

    def piece_size(self, offset: int) -> int:
        if offset not in self.offsets:
            raise ProtocolError(f"no piece begins at {offset}")
        return min(PIECE_BYTES, self.size - offset)


class Payload(NamedTuple):
    """Bytes in memory, with their checksum."""

    sha512: str
    data: bytes

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(hashlib.sha512(data).hexdigest(), data)

    def piece(self, offset: int) -> bytes:
        return self.data[offset : offset + PIECE_BYTES]

    def blob(self, *, inline: bool = False) -> BlobRef:
        return BlobRef(
            self.sha512, len(self.data), self.data if inline and len(self.data) <= PIECE_BYTES else b""
        )


@dataclass(frozen=True, slots=True)
class Piece:
    """One piece of a blob that belongs to the model or federation `name`.

    With no `data`, it asks for the piece in a download, and for the next offset in an upload.
    """

    name: str
    blob: BlobRef
    offset: int = 0
    data: bytes = b""
    seat: str = ""
    ticket: Signed | None = None


@dataclass(frozen=True, slots=True)
class Offset:
    wanted: int


@tagged("Ticket")
@dataclass(frozen=True, slots=True)
class Ticket:
    """A controller lets the nodes of `zone` relay `blobs` for `user`, who holds the key `holder`.

    In a federation it has a `member`. With a `rule`, the node also merges the zone's answers to `item`.
    """

    user: str
    holder: str
    zone: str
    name: str
    blobs: tuple[BlobRef, ...]
    member: str = ""
    item: int = 0
    rule: Rule | None = None
    faulty: float = 0

    def check(self, piece: Piece) -> None:
        if piece.name != self.name or piece.blob not in self.blobs:
            raise DeniedError("the ticket is for something else")


def read_ticket(trust: Trust, signed: Signed | None, zone: str) -> tuple[Ticket, Identity]:
    """Also returns the controller that signed it."""
    if not signed:
        raise DeniedError("that takes a ticket")
    entry = trust.verify(Ticket, signed)
    require_author(entry.author, entry.author.role is Role.CONTROLLER, "a ticket")
    if entry.record.zone != zone:
        raise DeniedError(f"the ticket is not for the zone {zone}")
    return entry.record, entry.author


def upload(call: Callable[[Piece], Offset], first: Piece, read: Callable[[int], bytes]) -> None:
    """`read` gives the piece at an offset. The other end says which one it wants next."""
    offset = 0
    while offset < first.blob.size:
        offset = call(replace(first, offset=offset, data=read(offset))).wanted


def download(call: Callable[[Piece], Chunk], first: Piece) -> Iterator[bytes]:
    for offset in range(first.offset, first.blob.size, PIECE_BYTES):
        data = call(replace(first, offset=offset)).data
        if len(data) != first.blob.piece_size(offset):
            raise StoreError(f"the stored copy of {first.name} is damaged")
        yield data


class Inbox:
    """Takes in one blob at a time."""

    def __init__(self) -> None:
        self._begin(None)

    def add(self, piece: Piece) -> Offset:
        if piece.blob != self._blob:
            self._begin(piece.blob)
        if piece.data and piece.offset == self._offset:
            if len(piece.data) != piece.blob.piece_size(piece.offset):
                raise ProtocolError("a piece has the wrong size")
            self._file.write(piece.data)
            self._hash.update(piece.data)
            self._offset += len(piece.data)
        return Offset(self._offset)

    def take(self, blob: BlobRef) -> bytes:
        """Raises `NotFoundError` if it has not all come, and `InvalidModelError` if it is damaged."""
        if blob.data:
            found, data = Payload.of(blob.data)
        elif blob == self._blob and self._offset == blob.size:
            found, data = self._hash.hexdigest(), self._file.getvalue()
        else:
            raise NotFoundError("the update has not all arrived")
        self._begin(None)
        if (found, len(data)) != (blob.sha512, blob.size):
            raise InvalidModelError(DropReason.WRONG_CHECKSUM)
        return data

    def _begin(self, blob: BlobRef | None) -> None:
        self._blob, self._offset, self._hash = blob, 0, hashlib.sha512()
        self._file = io.BytesIO()  # It hands its bytes over with no copy.
