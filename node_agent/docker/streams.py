"""Logs and `exec` sessions, read straight from the engine's socket so that no thread waits on them."""

import asyncio
import contextlib
import json
import socket
import struct
from collections.abc import AsyncGenerator, AsyncIterator

from fogorch.errors import EngineError
from node_agent.docker.api import Api
from node_agent.docker.client import CALL_TIMEOUT_S, Endpoint, error_message_in
from node_agent.docker.options import Json
from node_agent.runtime.descriptors import CHUNK_BYTES, END_OF_INPUT, AsyncDescriptor
from node_agent.runtime.interface import Output

_FRAME = struct.Struct(">BxxxL")
_STDOUT = 1
_ENGINES_OWN = 3
"""The kind of frame that holds an error of the engine's own, with which it ends the stream."""


class Stream:
    """One request's connection. Without a terminal, the engine frames what it sends."""

    def __init__(self, connection: AsyncDescriptor, *, tty: bool) -> None:
        self.connection = connection
        self._tty = tty
        self._unread = b""

    @classmethod
    async def open(
        cls, endpoint: Endpoint, goal: str, path: str, body: Json | None = None, *, tty: bool
    ) -> "Stream":
        """With a `body`, it is a POST that takes over the connection."""
        # An answer to HTTP/1.0 is never chunked.
        request = f"GET {endpoint.prefix}/{path} HTTP/1.0\r\n\r\n"
        if body is not None:
            text = json.dumps(body)
            request = (
                f"POST {endpoint.prefix}/{path} HTTP/1.1\r\nHost: docker\r\n"
                "Connection: Upgrade\r\nUpgrade: tcp\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
            )
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                with socket.socket(socket.AF_UNIX) as engine, contextlib.ExitStack() as undo:
                    engine.setblocking(False)
                    await asyncio.get_running_loop().sock_connect(engine, endpoint.socket_path)
                    stream = cls(AsyncDescriptor(engine.detach()), tty=tty)
                    undo.callback(stream.connection.close)
                    await stream.connection.write(request.encode())
                    if complaint := await stream._read_head():
                        raise EngineError(f"cannot {goal}: {complaint}")
                    undo.pop_all()
                    return stream
        except OSError as error:
            raise EngineError(f"cannot {goal}: the Docker engine does not answer ({error!r})") from error

    async def output(self) -> AsyncGenerator[Output, None]:
        while self._tty and (data := await self._read(CHUNK_BYTES)):
            yield Output(data)
        header = b""
        while not self._tty and (more := await self._read(_FRAME.size - len(header))):
            header += more
            if len(header) == _FRAME.size:
                (kind, left), header = _FRAME.unpack(header), b""
                if kind == _ENGINES_OWN:
                    raise EngineError(" ".join((await self._read(left)).decode(errors="replace").split()))
                while left and (data := await self._read(left)):
                    left -= len(data)
                    yield Output(data, is_error=kind != _STDOUT)

    async def _read(self, most_bytes: int) -> bytes:
        self._unread = self._unread or await self.connection.read()
        data, self._unread = self._unread[:most_bytes], self._unread[most_bytes:]
        return data

    async def _read_head(self) -> str:
        """Reads the answer's headers, and returns the engine's error message if there is one."""
        answer = b""
        while b"\r\n\r\n" not in answer:
            if len(answer) > CHUNK_BYTES or not (more := await self.connection.read()):
                return "the Docker engine hung up"
            answer += more
        head, _, self._unread = answer.partition(b"\r\n\r\n")
        if head.split()[1] in (b"101", b"200"):
            return ""
        return error_message_in((await self._read(CHUNK_BYTES) or head).decode(errors="replace"))


class DockerExecution:
    def __init__(self, api: Api, exec_id: str, stream: Stream, *, tty: bool, stdin: bool) -> None:
        self._api = api
        self._id = exec_id
        self._stream = stream
        self._tty = tty
        self._stdin = stdin

    def output(self) -> AsyncIterator[Output]:
        return self._stream.output()

    async def write(self, data: bytes) -> None:
        connection = self._stream.connection
        if self._stdin and (data or self._tty):
            await connection.write(data or END_OF_INPUT)
        elif self._stdin and connection.is_open:
            with (
                contextlib.suppress(OSError),
                socket.fromfd(connection.descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as engine,
            ):
                engine.shutdown(socket.SHUT_WR)

    async def resize(self, rows: int, columns: int) -> None:
        if self._tty:
            with contextlib.suppress(EngineError):  # It has just ended.
                await self._api.call(
                    "resize a terminal", lambda api: api.post(f"exec/{self._id}/resize", h=rows, w=columns)
                )

    async def exit_code(self) -> int:
        while True:
            found = await self._api.call("get an exit code", lambda api: api.get(f"exec/{self._id}/json"))
            if not found["Running"] and found["ExitCode"] is not None:
                return int(found["ExitCode"])
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        self._stream.connection.close()
