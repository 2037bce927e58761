"""Where a node listens."""

from __future__ import annotations

import re
from typing import NamedTuple

from fogorch.errors import InputError

_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]{2,45}\]|[a-zA-Z0-9._-]{1,253}):([0-9]{1,5})")


class Address(NamedTuple):
    """An IPv6 `host` keeps its brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _ADDRESS.fullmatch(text)
        if not match or not 0 < int(match[2]) <= 65535:
            raise InputError(
                f"{text[:80]!r} is not an address; write it like 10.0.0.5:7400, with a port from 1 to 65535"
            )
        return cls(match[1], int(match[2]))

    @property
    def join_endpoint(self) -> Address:
        """Where a signer at this address lets newcomers in."""
        return Address(self.host, self.port + 1)

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "[::1]") or self.host.startswith("127.")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"
