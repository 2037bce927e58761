"""Calls and answers that other nodes pass on, and can neither read nor alter."""

import hashlib
from collections.abc import Awaitable
from dataclasses import dataclass

from fogorch import errors
from fogorch.codec import wire
from fogorch.codec.tags import tagged
from fogorch.errors import FogorchError
from fogorch.security.handshake import Hello
from fogorch.security.signing import Signed

_ERRORS = {
    "input": errors.InputError,
    "not found": errors.NotFoundError,
    "denied": errors.DeniedError,
    "revoked": errors.RevokedError,
    "busy": errors.BusyError,
    "unreachable": errors.UnreachableError,
    "protocol": errors.ProtocolError,
    "store": errors.StoreError,
    "engine": errors.EngineError,
}
_CODES: dict[type, str] = {kind: code for code, kind in _ERRORS.items()}


@dataclass(frozen=True, slots=True)
class Envelope:
    """On its way to another zone. Any node there answers a `hello`, and begins a session by that.

    Otherwise `data` is an encrypted `NodeCall`, for the `node` that has the `session`.
    """

    zone: str
    timeout_s: float
    hello: Hello | None = None
    node: str = ""
    session: bytes = b""
    data: bytes = b""


@dataclass(frozen=True, slots=True)
class Reply:
    """`data` is an encrypted `Outcome`, or `silence` says why not. With neither, the session is over."""

    data: bytes = b""
    silence: str = ""
    hello: Hello | None = None


@dataclass(frozen=True, slots=True)
class NodeCall:
    """`made_after_s` counts from the start of the session, so that no relay can hold it back for long."""

    call: str
    argument: bytes
    made_after_s: int


@dataclass(frozen=True, slots=True)
class Outcome:
    """A handler's reply, or the code and the message of its error."""

    reply: bytes = b""
    error: str = ""
    message: str = ""

    @classmethod
    async def of(cls, handling: Awaitable[object]) -> "Outcome":
        try:
            return cls(wire.encode(await handling))
        except FogorchError as error:
            code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), "other")
            return cls(error=code, message=str(error))

    def result(self) -> bytes:
        if self.error:
            raise _ERRORS.get(self.error, FogorchError)(self.message)
        return self.reply


@tagged("UserCall")
@dataclass(frozen=True, slots=True)
class UserCall:
    """Signed by a user. `made_at` only keeps an old answer from passing for a new one."""

    call: str
    argument: bytes
    made_at: float


@dataclass(frozen=True, slots=True)
class UserAnswer:
    """One zone's `Outcome`, encrypted for the user."""

    hello: Hello
    data: bytes


@dataclass(frozen=True, slots=True)
class UserAnswers:
    answers: tuple[UserAnswer, ...]
    silent: tuple[str, ...] = ()


def session_id(answer: Hello) -> bytes:
    return hashlib.sha256(answer.public_key).digest()[:8]


def purpose_of(user_call: Signed) -> bytes:
    return b"answer " + hashlib.sha256(user_call.payload).digest()
