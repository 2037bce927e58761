"""Decides whether this release can act on a signed record, can only hold it, or must refuse it."""

from typing import Any

from fogorch.codec import wire
from fogorch.errors import DeniedError, ProtocolError
from fogorch.records.requests import Request
from fogorch.security.identity import Role
from fogorch.security.signing import Signed, Trust, Verified
from fogorch.spec.versions import PROTOCOL
from node_agent.store.opaque import Opaque


def read(signed: Signed, kind: type | None, trust: Trust) -> Verified[Any]:
    """A later release's request is read as far as possible, so that hosts leave its containers alone."""
    if kind:
        try:
            entry: Verified[Any] = trust.verify(kind, signed)
            if entry.protocol <= PROTOCOL or isinstance(entry.record, Request):
                _check(entry, trust)
                return entry
        except (DeniedError, ProtocolError):
            if not (header := signed.header) or header.protocol <= PROTOCOL:
                raise
    headed = trust.verify_header(signed)
    opaque = Opaque.of(headed.record)
    opaque.check_author(headed.author, trust)
    return Verified(opaque, headed.author, signed, headed.digest)


def _check(entry: Verified[Any], trust: Trust) -> None:
    record, header = entry.record, entry.header
    record.check_author(entry.author, trust)
    if header and (header.key, header.version) != (entry.key, record.version):
        raise ProtocolError(f"the header of {entry.key[:80]} states another key or version")
    if entry.author.role is Role.PROVIDER and getattr(record, "protocol", 0) <= PROTOCOL:
        wire.require_known(record)  # Nobody could tell which grants it takes.
