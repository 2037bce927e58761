"""The seam between the blob store and its disk, and the real thing behind it: a file for each chunk."""

import asyncio
import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from fogorch.codec.files import sync
from fogorch.errors import StoreError
from fogorch.spec.names import check_name

T = TypeVar("T")

_MOST_SPARED_BYTES = 256 * 2**20
_ROOM_TO_GO_ON_BYTES = 2 * 2**20
_MOST_UNSYNCED, _MOST_SYNCED_SINGLY = 1000, 16
_MOST_SPARED_SHARE = 0.05


class ChunkDisk(Protocol):
    """Each stack has a space of its own. All methods but `run` block, and none checks a chunk's digest."""

    async def run(self, work: Callable[[], T]) -> T:
        """Runs work that waits for the disk. Such calls run one at a time, in order."""

    def spaces(self) -> list[str]: ...

    def chunks(self, space: str) -> Iterator[tuple[bytes, int]]:
        """Yields the digest and the size of each."""

    def size_of(self, space: str, digest: bytes) -> int:
        """0 if there is no such chunk."""

    def read(self, space: str, digest: bytes, offset: int, length: int) -> bytes:
        """Empty if the chunk cannot be read."""

    def write(self, space: str, chunks: Mapping[bytes, bytes], spare_bytes: int) -> None:
        """Writes them, or raises `StoreError`. It leaves up to `spare_bytes` of the disk to others.

        With no chunks, it raises unless there is room for a few.
        """

    def flush(self) -> None:
        """Makes all that was written durable, or raises `StoreError`."""

    def remove(self, space: str, digest: bytes) -> None: ...

    def remove_space(self, space: str) -> None: ...


class FileChunkDisk:
    """A write that is cut short leaves a file of the wrong size or digest, which counts as missing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsynced: list[Path] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="chunks")

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def spaces(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("[a-z0-9]*/"))

    def chunks(self, space: str) -> Iterator[tuple[bytes, int]]:
        for folder, _, names in os.walk(self._space(space)):
            for name in names:
                with suppress(OSError, ValueError):
                    yield bytes.fromhex(name), os.stat(f"{folder}/{name}").st_size  # noqa: PTH116

    def size_of(self, space: str, digest: bytes) -> int:
        try:
            return os.stat(self._path(space, digest)).st_size  # noqa: PTH116
        except OSError:
            return 0

    def read(self, space: str, digest: bytes, offset: int, length: int) -> bytes:
        try:
            with open(self._path(space, digest), "rb", buffering=0) as file:  # noqa: PTH123
                return os.pread(file.fileno(), min(length, os.fstat(file.fileno()).st_size), offset)
        except OSError:
            return b""

    def write(self, space: str, chunks: Mapping[bytes, bytes], spare_bytes: int) -> None:
        paths = {Path(self._path(space, digest)): chunk for digest, chunk in chunks.items()}
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            total, _, free = shutil.disk_usage(self._folder)
            spared = min(spare_bytes, _MOST_SPARED_BYTES, _MOST_SPARED_SHARE * total)
            if free <= spared + (sum(map(len, chunks.values())) or _ROOM_TO_GO_ON_BYTES):
                raise StoreError(f"the disk of {self._folder} is full")
            for path, chunk in paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(chunk)
                self._unsynced.append(path)
        except OSError as error:
            raise StoreError(f"cannot write in {self._folder}: {error.strerror}") from None
        if len(self._unsynced) > _MOST_UNSYNCED:
            self.flush()

    def flush(self) -> None:
        """Syncing the whole file system is ten times as fast for many files, but waits for others' writes."""
        paths, self._unsynced = self._unsynced, []
        try:
            if len(paths) > _MOST_SYNCED_SINGLY and sys.platform == "linux":
                return _sync_file_system(self._folder)
            for path in dict.fromkeys(each for file in paths for each in (file, *file.parents[:3])):
                with suppress(FileNotFoundError):
                    sync(path)
        except OSError as error:
            raise StoreError(f"cannot write in {self._folder}: {error.strerror}") from None
        return None

    def remove(self, space: str, digest: bytes) -> None:
        with suppress(OSError):
            Path(self._path(space, digest)).unlink()

    def remove_space(self, space: str) -> None:
        shutil.rmtree(self._space(space), ignore_errors=True)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _space(self, space: str) -> str:
        return f"{self._folder}/{check_name('stack', space)}"

    def _path(self, space: str, digest: bytes) -> str:
        """As text, since a `Path` costs more than the system call."""
        return f"{self._space(space)}/{digest.hex()[:2]}/{digest.hex()}"


def _sync_file_system(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
    finally:
        os.close(descriptor)
