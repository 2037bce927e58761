"""The token that a newcomer shows to be let in."""

from __future__ import annotations

import base64
import zlib
from dataclasses import dataclass

from fogorch.codec import wire
from fogorch.errors import InputError, ProtocolError

_PREFIX = "fog1-"
_MAX_LENGTH = 8192


@dataclass(frozen=True, slots=True)
class Token:
    join_endpoints: tuple[str, ...]
    authority: bytes
    secret: bytes
    root: bytes = b""
    """The certificate of the authority's newest key, if that is not its first."""

    def to_text(self) -> str:
        data = wire.encode(self)
        return _PREFIX + base64.urlsafe_b64encode(data + _checksum(data)).decode().rstrip("=")

    @classmethod
    def from_text(cls, text: str) -> Token:
        text = "".join(text.split())  # Mail and terminals fold long lines.
        if not text.startswith(_PREFIX) or len(text) > _MAX_LENGTH:
            raise InputError(f"that is not a token; `fogorch token` prints one, which starts with {_PREFIX}")
        damaged = InputError(
            "the token is damaged or cut short; copy the whole line that `fogorch token` prints"
        )
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
            token = wire.decode(cls, data[:-4])
        except (ValueError, ProtocolError):
            raise damaged from None
        if data[-4:] != _checksum(data[:-4]) or not token.join_endpoints:
            raise damaged
        return token


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
