"""The user's end of `logs` and `exec`."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

from fogorch.client.connection import Connection
from fogorch.codec import wire
from fogorch.errors import DeniedError, EngineError, FogorchError
from fogorch.rpc.pipes import CHUNK_BYTES, Opening
from fogorch.security.identity import Credentials, Role, new_key, to_point
from fogorch.security.sessions import Frame, Framer, Greeting, Session
from fogorch.security.signing import Signed


class Output(NamedTuple):
    data: bytes
    is_error: bool


class Process:
    """A command in a container. Iterate over it for its output, after which it has an `exit_code`.

    Other threads may write to it meanwhile. Close it, or use it in a `with` block.
    """

    def __init__(
        self,
        connection: Connection,
        credentials: Credentials,
        zone: str,
        session: Session,
        size: tuple[int, int] = (0, 0),
    ) -> None:
        self.exit_code: int | None = None
        trust, own = connection.trust, new_key()
        first = Frame(rows=size[0], columns=size[1], command=session.command, user=session.user)
        session = replace(
            session, public_key=to_point(own.public_key()), command=(), user="", executes=bool(first.command)
        )
        self._turn = threading.Lock()
        self._line = connection.open(Opening(zone, session.node, session=trust.sign(session, credentials)))
        try:
            greeting = trust.verify(Greeting, wire.decode(Signed, self._line.receive()))
            answered = (greeting.author.role, greeting.author.name, greeting.record.session_key)
            if answered != (Role.NODE, session.node, session.public_key):
                raise DeniedError(f"{greeting.author.name} answered in the place of {session.node}")
            self._framer = Framer(own, greeting.record.public_key, is_user=True)
            self._send(first)
        except FogorchError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        while self.exit_code is None:
            frame = self._framer.read(self._line.receive())
            if frame.failure:
                raise EngineError(frame.failure)
            if frame.is_last:
                self.exit_code = frame.exit_code
            else:
                yield Output(frame.data, frame.is_error)

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            self._send(Frame(data[start : start + CHUNK_BYTES]))

    def end_input(self) -> None:
        self._send(Frame(is_last=True))

    def resize(self, rows: int, columns: int) -> None:
        self._send(Frame(rows=rows, columns=columns))

    def close(self) -> None:
        self._line.close()

    def _send(self, frame: Frame) -> None:
        with self._turn:
            self._line.send(self._framer.write(frame))
