"""What is inside simulated containers: bundled files, logs and `exec` sessions."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from fogorch.errors import EngineError
from fogorch.spec.bundles import BundleReader
from fogorch.spec.stack import Mount
from node_agent.runtime.interface import Launch, Output


class BundleLocation(NamedTuple):
    stack: str
    replica: int
    source: str


class SimFiles(dict[BundleLocation, dict[str, bytes]]):
    """The files of each bundle, by their paths. A test writes to them as a container would."""

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[BundleLocation, dict[str, bytes]] = {}

    def place(self, launch: Launch, mount: Mount) -> list[str]:
        if mount.blob and mount.blob not in launch.bundles:
            raise EngineError(f"cannot place the files of {launch.name}: ./{mount.source} has not arrived")
        wanted = {}
        if mount.blob:
            reader = BundleReader(launch.bundles[mount.blob])
            wanted = {f.path: b"".join(reader.content_of(f)) for f in reader.files if not f.is_folder}
        place = BundleLocation(launch.key.stack, launch.key.replica, mount.source)
        found, written, left = self.setdefault(place, {}), self._written.setdefault(place, {}), []
        for path in sorted({*wanted, *written}):
            if path not in wanted and mount.source in launch.writable:
                continue
            if found.get(path) not in (None, written.get(path), wanted.get(path)):
                left.append(posixpath.normpath(f"{mount.source}/{path}"))
            elif path in wanted:
                found[path] = written[path] = wanted[path]
            else:
                found.pop(path, None)
                del written[path]
        return left

    def remove(self, stack: str) -> None:
        for place in list(self):
            if place.stack == stack:
                del self[place]
                self._written.pop(place, None)


class SimLog:
    def __init__(self) -> None:
        self._lines: list[Output] = []
        self._start = 0
        self._news = asyncio.Event()

    def add(self, line: Output) -> None:
        self._lines.append(line)
        self.wake()

    def note_start(self) -> None:
        self._start = len(self._lines)

    def wake(self) -> None:
        self._news.set()
        self._news.clear()

    async def read(
        self, tail: int | None, goes_on: Callable[[], bool], *, since_start: bool = False
    ) -> AsyncIterator[Output]:
        position = max(self._start if since_start else 0, 0 if tail is None else len(self._lines) - tail)
        while position < len(self._lines) or goes_on():
            if position < len(self._lines):
                yield self._lines[position]
                position += 1
            else:
                await self._news.wait()


class EchoExecution:
    """Any command prints its arguments, if it has some, and then copies its input. Only `false` fails."""

    def __init__(self, argv: Sequence[str], *, stdin: bool) -> None:
        self._code = int(list(argv) == ["false"])
        self._is_open = stdin
        self._log = SimLog()
        if argv[1:]:
            self._log.add(Output(f"{' '.join(argv[1:])}\n".encode()))

    def output(self) -> AsyncIterator[Output]:
        return self._log.read(None, lambda: self._is_open)

    async def write(self, data: bytes) -> None:
        if not data:
            await self.close()
        elif self._is_open:
            self._log.add(Output(data))

    async def resize(self, rows: int, columns: int) -> None:
        """It has no screen."""

    async def exit_code(self) -> int:
        return self._code

    async def close(self) -> None:
        self._is_open = False
        self._log.wake()
