"""A connection between zones, encrypted from the caller's node to the callee's.

The caller's hello rides on the opening, and the callee's follows its acceptance, so this costs no round trip.
The end of each direction is an encrypted message too, so that no relay can pass a part off as the whole.
"""

import asyncio
from contextlib import ExitStack

from fogorch.codec import wire
from fogorch.errors import ProtocolError, UnreachableError
from fogorch.rpc.pipes import Dial, Opening, Pipe
from fogorch.security.encryption import Cipher
from fogorch.security.handshake import Hello, Keys
from node_agent.zones.handshakes import Handshakes
from node_agent.zones.streams import StreamRelay

_HELLO_S = 10.0


async def open_encrypted(streams: StreamRelay, handshakes: Handshakes, zone: str, dial: Dial) -> Pipe:
    begun = handshakes.begin()
    pipe = await streams.open(Opening(zone, "", dial, hello=begun.hello))
    with ExitStack() as failing:
        failing.callback(pipe.close)
        try:
            async with asyncio.timeout(_HELLO_S):
                answer = wire.decode(Hello, await pipe.receive())
        except TimeoutError:
            raise UnreachableError(f"zone {zone} did not finish the handshake") from None
        _, keys = handshakes.finish(begun, answer, purpose_of(dial), zone)
        failing.pop_all()
    return _CallerEnd(pipe, keys)


def purpose_of(dial: Dial) -> bytes:
    return b"dial " + wire.encode(dial)


class _CallerEnd:
    """It is given the container's bytes, and `pipe` carries them encrypted."""

    def __init__(self, pipe: Pipe, keys: Keys) -> None:
        self._pipe, self.close = pipe, pipe.close
        self._outgoing, self._incoming = map(Cipher, keys)

    async def send(self, data: bytes) -> None:
        await self._pipe.send(self._outgoing.encrypt(data))
        if not data:
            await self._pipe.send(b"")

    async def receive(self) -> bytes:
        if not (data := self._incoming.decrypt(await self._pipe.receive())):
            await self._pipe.receive()
        return data


class CalleeEnd:
    """It is given encrypted bytes, and `pipe` leads to the container."""

    def __init__(self, pipe: Pipe, hello: Hello, keys: Keys) -> None:
        self._pipe, self.close = pipe, pipe.close
        self._outgoing, self._incoming = map(Cipher, keys)
        self._next: bytes | None = wire.encode(hello)
        self._has_ended = False

    async def send(self, data: bytes) -> None:
        if not self._has_ended:
            data = self._incoming.decrypt(data)
            self._has_ended = not data
            await self._pipe.send(data)
        elif data:
            raise ProtocolError("data came after the end of a stream")

    async def receive(self) -> bytes:
        if self._next is not None:
            data, self._next = self._next, None
            return data
        if not (data := await self._pipe.receive()):
            self._next = b""
        return self._outgoing.encrypt(data)
