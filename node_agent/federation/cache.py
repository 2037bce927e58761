"""Pieces of users' models on this node's disk. Any of them may be lost at any time."""

import shutil
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 4 * 2**30


class Cache:
    """Its calls block. It takes at most half of the free disk, and evicts the least recently used first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] | None = None

    def read(self, name: str) -> bytes:
        with suppress(OSError, KeyError):
            data, sizes = (self._folder / name).read_bytes(), self._index()
            sizes[name] = sizes.pop(name)
            return data
        return b""

    def write(self, name: str, data: bytes) -> None:
        with suppress(OSError):
            sizes = self._index()
            sizes.pop(name, None)
            held = sum(sizes.values())
            room = min(MAX_BYTES, (held + shutil.disk_usage(self._folder).free) // 2) - len(data)
            while sizes and held > room:
                held -= sizes.pop(oldest := next(iter(sizes)))
                (self._folder / oldest).unlink(missing_ok=True)
            if held <= room:
                sizes[name] = len(data)
                (self._folder / name).write_bytes(data)

    def _index(self) -> dict[str, int]:
        if self._sizes is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            found = sorted(
                (file.stat().st_mtime, file.name, file.stat().st_size) for file in self._folder.iterdir()
            )
            self._sizes = {name: size for _, name, size in found}
        return self._sizes
