"""`logs` and `exec`: a user and one node, talking through nodes that neither has to trust.

The user signs the session, with a new public key in it. The node answers with a signed greeting that has its
own, and from then on both send encrypted frames. The node does nothing before the user's first frame, so a
session that is replayed does nothing.
"""

from dataclasses import dataclass

from fogorch.codec import wire
from fogorch.codec.tags import tagged
from fogorch.security.encryption import agree
from fogorch.security.identity import Key


@tagged("Session")
@dataclass(frozen=True, slots=True)
class Session:
    """It runs `command` or, with none, reads the last `tail` lines of the log: all, if that is negative.

    Relays see it with `executes` in place of the `command` and the `user`, which come in the first frame.
    """

    node: str
    stack: str
    service: str
    replica: int
    public_key: bytes = b""
    command: tuple[str, ...] = ()
    has_terminal: bool = False
    has_input: bool = False
    user: str = ""
    tail: int = -1
    follows: bool = False
    is_of_failure: bool = False
    """It reads what has been kept of the container that last failed an update."""
    executes: bool = False


@tagged("Greeting")
@dataclass(frozen=True, slots=True)
class Greeting:
    session_key: bytes
    public_key: bytes


@dataclass(frozen=True, slots=True)
class Frame:
    """The user's frames have input, or the terminal's size, or end the input.

    The node's `is_last` says how it ended.
    """

    data: bytes = b""
    is_error: bool = False
    rows: int = 0
    columns: int = 0
    is_last: bool = False
    exit_code: int = 0
    failure: str = ""
    command: tuple[str, ...] = ()
    user: str = ""


class Framer:
    def __init__(self, own: Key, point: bytes, *, is_user: bool) -> None:
        up, down = (agree(own, point, f"session {direction}") for direction in ("up", "down"))
        self._outgoing, self._incoming = (up, down) if is_user else (down, up)

    def write(self, frame: Frame) -> bytes:
        return self._outgoing.encrypt(wire.encode(frame))

    def read(self, data: bytes) -> Frame:
        return wire.decode(Frame, self._incoming.decrypt(data))
