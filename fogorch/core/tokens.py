"""How a newcomer is let in: a token that it shows, and the invitation that the cluster checks it against."""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.core import wire
from fogorch.core.errors import InputError, ProtocolError
from fogorch.core.identity import Identity, Role
from fogorch.core.signing import Trust, require_author
from fogorch.core.tags import tagged

_PREFIX = "fog1-"
_MAX_LENGTH = 8192


@tagged("Invitation")
@dataclass(frozen=True, slots=True)
class Invitation:
    """Holds only a hash of the token's secret. A zone or labels stated here bind whoever joins with it."""

    id: str
    expires_at: float = 0.0
    zone: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    withdrawn: bool = False
    role: Role = Role.NODE

    @property
    def key(self) -> str:
        return invitation_key(self.id)

    @property
    def version(self) -> tuple[int, ...]:
        return (int(self.withdrawn),)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "an invitation")


@dataclass(frozen=True, slots=True)
class Token:
    doors: tuple[str, ...]
    authority: bytes
    secret: bytes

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
        if data[-4:] != _checksum(data[:-4]) or not token.doors:
            raise damaged
        return token


def invitation_id(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def invitation_key(invitation: str) -> str:
    return f"invitation/{invitation}"


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
