"""Reads a process's log, which its shim keeps in two parts: `log.1`, and then `log`."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import BinaryIO

from node_agent.runtime.descriptors import CHUNK_BYTES
from node_agent.runtime.interface import Output

_POLL_S = 0.1


def open_log(home: Path, since: os.stat_result | None) -> list[BinaryIO]:
    """Opens the log's parts, oldest first. With `since`, it skips what was there at that time."""
    parts: dict[int, BinaryIO] = {}
    for name in ("log", "log.1"):  # In this order none is missed, if the one becomes the other meanwhile.
        with contextlib.suppress(FileNotFoundError):
            part = (home / name).open("rb", buffering=0)
            status = os.fstat(part.fileno())
            if parts.setdefault(status.st_ino, part) is not part:
                part.close()
            elif since and since.st_ino == status.st_ino and since.st_size <= status.st_size:
                part.seek(since.st_size)
                break
    return list(reversed(parts.values()))


class Log:
    def __init__(self, home: Path, parts: list[BinaryIO]) -> None:
        self._home = home
        self._parts = parts

    async def read(
        self, tail: int | None, goes_on: Callable[[], Awaitable[bool]]
    ) -> AsyncGenerator[Output, None]:
        if tail is not None:
            await asyncio.to_thread(self._seek_tail, tail)
        while True:
            has_more = await goes_on()  # Asked first, or the last words could be missed.
            while data := await asyncio.to_thread(self._next):
                yield Output(data)
            if not has_more:
                return
            await asyncio.sleep(_POLL_S)

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()

    def _next(self) -> bytes:
        while len(self._parts) > 1:
            if data := self._parts[0].read(CHUNK_BYTES):
                return data
            self._parts.pop(0).close()
        status = os.fstat(self._parts[0].fileno()) if self._parts else None
        # A part is whole once a later one exists, so those are looked for before it is read to its end.
        for part in open_log(self._home, status):
            if status and os.path.samestat(status, os.fstat(part.fileno())):
                part.close()
            else:
                self._parts.append(part)
        if len(self._parts) > 1:
            return self._next()
        return self._parts[0].read(CHUNK_BYTES) if self._parts else b""

    def _seek_tail(self, lines: int) -> None:
        final_bytes = 1  # A final newline begins no line.
        for part in reversed(self._parts):
            first, end = part.tell(), part.seek(0, os.SEEK_END)
            if end > first:
                end, final_bytes = end - final_bytes, 0
            while lines and end > first:
                start = part.seek(max(first, end - CHUNK_BYTES))
                chunk = part.read(end - start)
                found = min(lines, chunk.count(b"\n"))
                if found == lines:
                    part.seek(start + len(chunk.rsplit(b"\n", lines)[0]) + 1)
                lines, end = lines - found, start
            if lines:
                part.seek(first)
