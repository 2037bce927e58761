"""Streams of bytes between nodes, and from a user to a node."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from fogorch.codec.tags import tagged
from fogorch.errors import FogorchError, UnreachableError
from fogorch.security.handshake import Hello
from fogorch.security.signing import Signed

CHUNK_BYTES = 128 * 1024


@dataclass(frozen=True, slots=True)
class Dial:
    """A container of `source` connects to a TCP port of `service`."""

    stack: str
    source: str
    service: str
    port: int


@dataclass(frozen=True, slots=True)
class Opening:
    """It has a `dial` or a user's `session`. A dial with no `node` leaves the choice to the zone.

    A dial from another zone has a `hello`, with which its encryption begins.
    """

    zone: str
    node: str
    dial: Dial | None = None
    session: Signed | None = None
    hops: int = 0
    hello: Hello | None = None


@tagged("Chunk")
@dataclass(frozen=True, slots=True)
class Chunk:
    """The caller's first has the opening, and the callee's accepts it. Then an empty one ends it."""

    data: bytes = b""
    opening: Opening | None = None


class Pipe(Protocol):
    """Empty data ends one direction. A pipe that breaks raises `FogorchError`."""

    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    def close(self) -> None:
        """Breaks it, unless both directions have ended."""


async def splice(one: Pipe, other: Pipe) -> None:
    """Copies data both ways until both directions have ended or a pipe breaks, and then closes both."""

    async def pump(source: Pipe, sink: Pipe) -> None:
        while data := await source.receive():
            await sink.send(data)
        await sink.send(b"")

    pumps = [asyncio.create_task(pump(*ends)) for ends in ((one, other), (other, one))]
    try:
        with suppress(FogorchError):
            await asyncio.gather(*pumps)
    finally:
        for each in pumps:
            each.cancel()
        one.close()
        other.close()


class LocalPipe:
    """One end of a pipe within this process. A sender waits until its last message has been taken."""

    def __init__(self, other: "LocalPipe | None" = None) -> None:
        self._changed: asyncio.Event = other._changed if other else asyncio.Event()
        self.other: LocalPipe = other or LocalPipe(self)
        self._waiting: bytes | None = None
        self._is_closed = False

    async def send(self, data: bytes) -> None:
        while self.other._waiting is not None or self._is_closed:
            await self._wait()
        self.other._waiting = data
        self._changed.set()

    async def receive(self) -> bytes:
        while self._waiting is None:
            await self._wait()
        data, self._waiting = self._waiting, None
        self._changed.set()
        return data

    def close(self) -> None:
        self._is_closed = self.other._is_closed = True
        self._changed.set()

    async def watch(self) -> None:
        """Raises once either end is closed, whatever is still unread."""
        while True:
            await self._wait()

    async def _wait(self) -> None:
        if self._is_closed:
            raise UnreachableError("the other end has hung up")
        self._changed.clear()
        await self._changed.wait()
