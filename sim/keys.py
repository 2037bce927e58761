"""Real keys and signatures, made repeatable and cheap."""

from collections.abc import Callable
from functools import cache
from random import Random
from typing import Any, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.security.identity import CURVE, Credentials, Key, is_issued_by
from fogorch.security.signing import Signed, Trust, Verified

R = TypeVar("R")


def seeded_key(rng: Random) -> Key:
    return ec.derive_private_key(1 + rng.getrandbits(255), CURVE)


class SharedTrust(Trust):
    """All simulated nodes lean on this, so each signature is checked once and its record is shared."""

    on_sign: tuple[Callable[[object, str], None], ...] = ()
    """Each is called with every record that is signed, and with its author's name."""

    def __init__(self, authority: x509.Certificate) -> None:
        super().__init__(authority)
        self._verified: dict[tuple[type, Signed], Verified[Any]] = {}
        self.is_issued_by = cache(is_issued_by)
        """A large fleet has more certificates than one node remembers."""

    def forget(self) -> None:
        self._verified.clear()

    def sign(self, record: object, credentials: Credentials) -> Signed:
        for listener in self.on_sign:
            listener(record, credentials.identity.name)
        return super().sign(record, credentials)

    def _read(self, kind: type[R], signed: Signed) -> Verified[R]:
        entry = self._verified.get((kind, signed))
        if entry is None:
            entry = self._verified[kind, signed] = super()._read(kind, signed)
        return entry

    def is_current(self, certificate: bytes) -> bool:
        return self.is_issued_by(certificate, self._roots[-1])


class NodeTrust(Trust):
    """One agent's own, which leaves the arithmetic to the one that all share."""

    def __init__(self, shared: SharedTrust, credentials: Credentials) -> None:
        super().__init__(credentials.authority)
        self._shared = shared

    def sign(self, record: object, credentials: Credentials) -> Signed:
        for listener in self._shared.on_sign:
            listener(record, credentials.identity.name)
        return super().sign(record, credentials)

    def is_current(self, certificate: bytes) -> bool:
        return self._shared.is_issued_by(certificate, self._roots[-1])

    def _read(self, kind: type[R], signed: Signed) -> Verified[R]:
        return self._shared._read(kind, signed)
