"""The cluster's half of a token, against which a newcomer is checked."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author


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


def invitation_id(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def invitation_key(invitation: str) -> str:
    return f"invitation/{invitation}"
