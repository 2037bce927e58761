"""The interface through which the proxy uses the machine's network, and its real implementation."""

import asyncio
import resource
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from typing import NamedTuple, Protocol

from fogorch.errors import EngineError, NotFoundError, UnreachableError
from fogorch.rpc.pipes import CHUNK_BYTES, Pipe

LOCAL = "127.0.0.1"
_SO_ORIGINAL_DST = 80
_RESET = struct.pack("ii", 1, 0)
_BACKLOG = 1024
_DESCRIPTORS = 16384


class Caught(NamedTuple):
    """A connection from `source`, which is `LOCAL` for the machine's own network."""

    source: str
    address: str
    port: int
    pipe: Pipe


class Sockets(Protocol):
    async def catch(self, addresses: IPv4Network, on_caught: Callable[[Caught], None]) -> None:
        """Takes every TCP connection to those addresses from now on. Raises `EngineError` if it cannot."""

    async def release(self, addresses: IPv4Network) -> None:
        """Undoes `catch`, also an earlier agent's."""

    async def connect(self, address: str, port: int) -> Pipe: ...


class HostSockets:
    """The addresses are routed to the loopback device, where iptables sends all their ports to one."""

    def __init__(self) -> None:
        self._server: asyncio.Server | None = None
        # With the usual 1,024, a busy service would leave none for the engine or for a lease.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _DESCRIPTORS:
            most = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))

    async def catch(self, addresses: IPv4Network, on_caught: Callable[[Caught], None]) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            pipe = _SocketPipe(reader, writer)
            try:
                original = writer.get_extra_info("socket").getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
            except OSError:
                return pipe.close()
            port, address = struct.unpack_from("!2xH4s", original)
            source = writer.get_extra_info("peername")[0]
            is_local = source.startswith(prefix)
            return on_caught(Caught(LOCAL if is_local else source, socket.inet_ntoa(address), port, pipe))

        prefix, chain = str(addresses[0]).removesuffix("0.0"), _chain(addresses)
        await _run(f"ip route replace local {addresses} dev lo")
        if not self._server:
            self._server = await asyncio.start_server(
                accept, str(addresses[1]), 0, limit=CHUNK_BYTES, backlog=_BACKLOG
            )
        port = self._server.sockets[0].getsockname()[1]
        with suppress(EngineError):  # It may be there already.
            await _nat(f"-N {chain}")
        await _nat(f"-F {chain}")
        await _nat(f"-A {chain} -p tcp -j DNAT --to-destination {addresses[1]}:{port}")
        for jump in _jumps(addresses):
            try:
                await _nat(f"-C {jump}")
            except EngineError:
                await _nat(f"-I {jump}")

    async def release(self, addresses: IPv4Network) -> None:
        if self._server:
            self._server.close()
            self._server = None
        # Any part may be gone already: a firewall that reloads drops rules, and leaves routes.
        with suppress(EngineError):
            await _run(f"ip route delete local {addresses} dev lo")
        chain = _chain(addresses)
        for change in (*(f"-D {jump}" for jump in _jumps(addresses)), f"-F {chain}", f"-X {chain}"):
            with suppress(EngineError):
                await _nat(change)

    async def connect(self, address: str, port: int) -> Pipe:
        try:
            return _SocketPipe(*await asyncio.open_connection(address, port, limit=CHUNK_BYTES))
        except (OSError, OverflowError):
            raise NotFoundError(f"nothing listens on port {port}") from None


class _SocketPipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._has_sent_all = False

    async def send(self, data: bytes) -> None:
        with _translated():
            if data:
                self._writer.write(data)
            else:
                self._writer.write_eof()
            await self._writer.drain()
        self._has_sent_all = not data

    async def receive(self) -> bytes:
        with _translated():
            return await self._reader.read(CHUNK_BYTES)

    def close(self) -> None:
        if self._has_sent_all:
            return self._writer.close()
        with suppress(OSError):  # What was cut short must not look complete.
            self._writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        return self._writer.transport.abort()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreachableError(str(error)) from None


def _chain(addresses: IPv4Network) -> str:
    return f"FOGORCH-{addresses[0]}"


def _jumps(addresses: IPv4Network) -> list[str]:
    return [f"{hook} -d {addresses} -j {_chain(addresses)}" for hook in ("PREROUTING", "OUTPUT")]


async def _nat(change: str) -> None:
    await _run(f"iptables --wait 5 -t nat {change}")


async def _run(command: str) -> None:
    program, *arguments = command.split()
    try:
        process = await asyncio.create_subprocess_exec(
            program, *arguments, stdout=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
        )
    except OSError as error:
        raise EngineError(f"cannot run {program}: {error.strerror}") from None
    _, complaint = await process.communicate()
    if process.returncode:
        raise EngineError(f"{program} failed: {' '.join(complaint.decode(errors='replace').split())}")
