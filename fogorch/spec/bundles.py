"""Files that travel with a request."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from fogorch.codec import wire
from fogorch.errors import InputError, ProtocolError

MAX_STACK_BYTES = 2**30
MAX_SECRET_BYTES = 6 * 2**20
"""A node keeps secrets in memory."""
MAX_FILES = 5000

_SIZE_BYTES = 4
_PIECE_BYTES = 2**16
_MAX_TABLE_BYTES = 8 * 2**20


class Content(Protocol):
    """What a blob is made from. It need not fit in memory."""

    @property
    def digest(self) -> bytes:
        """Equal content has an equal SHA-256 here."""

    def pieces(self) -> Iterator[bytes]: ...

    def read(self, offset: int, length: int) -> bytes: ...


@dataclass(frozen=True, slots=True)
class InMemory:
    data: bytes = field(repr=False)

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def pieces(self) -> Iterator[bytes]:
        yield self.data

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


@dataclass(frozen=True, slots=True)
class File:
    """`path` is from the mount's source, and is `.` for that itself.

    Only release 0.1.0 put the `content` here. Now it follows the bundle, which has its size and SHA-256.
    """

    path: str
    is_folder: bool = False
    content: bytes = b""
    mode: int = 0o644
    uid: int = 0
    gid: int = 0
    size_bytes: int = 0
    digest: bytes = b""

    def __post_init__(self) -> None:
        check_relative(self.path)


@dataclass(frozen=True, slots=True)
class Bundle:
    """A folder comes before what is in it. There are no links."""

    files: tuple[File, ...]

    @property
    def header(self) -> bytes:
        """What comes before the files' content in a blob."""
        table = wire.encode(self)
        return len(table).to_bytes(_SIZE_BYTES) + table


class BundleReader:
    """Reads a bundle's blob from its start to its end, once."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces: Iterator[bytes] = filter(None, pieces)
        self._piece, self._position = io.BytesIO(), 0
        start = b"".join(self._take(_SIZE_BYTES))
        if (size_bytes := int.from_bytes(start)) <= _MAX_TABLE_BYTES:
            self.files = wire.decode(Bundle, b"".join(self._take(size_bytes))).files
        else:  # No size begins as the Bundle of release 0.1.0 does, which came in one piece.
            whole = wire.decode(Bundle, start + self._piece.read()).files
            self.files, self._pieces = tuple(map(_described, whole)), (f.content for f in whole if f.content)
        self._offsets, offset = {}, self._position
        for file in self.files:
            self._offsets[file.path], offset = offset, offset + file.size_bytes
        if offset - self._position > MAX_STACK_BYTES or len(self._offsets) < len(self.files):
            raise ProtocolError("malformed Bundle: it is too large, or has a path twice")

    def content_of(self, file: File) -> Iterator[bytes]:
        """Files must be asked for in their order, but any may be left out."""
        for _ in self._take(self._offsets[file.path] - self._position):
            pass
        return self._take(file.size_bytes)

    def _take(self, count: int) -> Iterator[bytes]:
        while count:
            if data := self._piece.read(min(count, _PIECE_BYTES)):
                count, self._position = count - len(data), self._position + len(data)
                yield data
            elif piece := next(self._pieces, b""):
                self._piece = io.BytesIO(piece)
            else:
                raise ProtocolError("malformed Bundle: it ends too early")


def _described(file: File) -> File:
    digest = b"" if file.is_folder else hashlib.sha256(file.content).digest()
    return replace(file, content=b"", size_bytes=len(file.content), digest=digest)


def check_relative(path: str) -> None:
    if path != "." and ("\0" in path or {"", ".", ".."} & {*path.split("/")}):
        raise InputError(f"{path[:80]!r} is not a plain path inside the stack's folder")
