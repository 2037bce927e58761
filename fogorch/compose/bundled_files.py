"""The content of a bundle's blob, read from the files on this machine as it is needed."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from fogorch.errors import InputError
from fogorch.spec.bundles import Bundle

_PIECE_BYTES = 2**20


class BundledFiles:
    """`paths` has the place of each of the bundle's files."""

    def __init__(self, bundle: Bundle, paths: Sequence[Path]) -> None:
        self._header = bundle.header
        self.digest = hashlib.sha256(self._header).digest()
        self._files = [
            (file, path) for file, path in zip(bundle.files, paths, strict=True) if file.size_bytes
        ]
        self._starts = list(
            accumulate((file.size_bytes for file, _ in self._files), initial=len(self._header))
        )

    def pieces(self) -> Iterator[bytes]:
        yield self._header
        for file, path in self._files:
            digest = hashlib.sha256()
            with _opened(path) as content:
                while content.tell() <= file.size_bytes and (piece := content.read(_PIECE_BYTES)):
                    digest.update(piece)
                    yield piece
            if digest.digest() != file.digest:
                raise InputError(f"{path} has changed since the Compose file was read; deploy again")

    def read(self, offset: int, length: int) -> bytes:
        data = self._header[offset : offset + length]
        while len(data) < length:
            number = bisect_right(self._starts, position := offset + len(data)) - 1
            wanted = min(length - len(data), self._starts[number + 1] - position)
            with _opened(self._files[number][1]) as content:
                content.seek(position - self._starts[number])
                data += content.read(wanted).ljust(
                    wanted, b"\0"
                )  # The caller notices a file that has changed.
        return data


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as content:
            yield content
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
