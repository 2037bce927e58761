"""Pipes, terminals and sockets on the event loop, with no buffer but the kernel's."""

import asyncio
import contextlib
import os
from collections.abc import Callable

CHUNK_BYTES = 2**16
END_OF_INPUT = b"\x04"
"""Ends the input of a terminal, which cannot be closed in one direction."""


class AsyncDescriptor:
    """Owns the descriptor. One task may read while another writes, and a third closes it.

    An asyncio stream would not do: when a write fails, it drops what the other side has already said.
    """

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self.is_open = True
        self._waiting: dict[Callable[[int], object], asyncio.Event] = {}

    async def read(self, most_bytes: int = CHUNK_BYTES) -> bytes:
        """Returns no bytes once the other side has closed, or the descriptor has failed."""
        loop = asyncio.get_running_loop()
        await asyncio.sleep(0)  # or a fast writer would keep the loop to itself
        while self.is_open:
            try:
                return os.read(self.descriptor, most_bytes)
            except BlockingIOError:
                await self._ready(loop.add_reader, loop.remove_reader)
            except OSError:
                break
        return b""

    async def write(self, data: bytes) -> None:
        """Drops what nobody will read."""
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        with contextlib.suppress(OSError):
            while rest and self.is_open:
                try:
                    rest = rest[os.write(self.descriptor, rest) :]
                except BlockingIOError:
                    await self._ready(loop.add_writer, loop.remove_writer)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for forget, ready in self._waiting.items():
                forget(self.descriptor)
                ready.set()
            os.close(self.descriptor)

    async def _ready(
        self, watch: Callable[[int, Callable[[], None]], object], forget: Callable[[int], object]
    ) -> None:
        ready = self._waiting[forget] = asyncio.Event()
        watch(self.descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            del self._waiting[forget]
            if self.is_open:
                forget(self.descriptor)
