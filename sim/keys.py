"""Real keys and signatures, made repeatable and cheap."""

from random import Random
from typing import Any, TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fogorch.security.identity import CURVE, Key
from fogorch.security.signing import Signed, Trust, Verified

R = TypeVar("R")


def seeded_key(rng: Random) -> Key:
    return ec.derive_private_key(1 + rng.getrandbits(255), CURVE)


class SharedTrust(Trust):
    """For all simulated nodes together: each signature is checked once, and its record is shared."""

    def __init__(self, authority: x509.Certificate) -> None:
        super().__init__(authority)
        self._verified: dict[tuple[type, Signed], Verified[Any]] = {}

    def forget(self) -> None:
        self._verified.clear()

    def verify(self, kind: type[R], signed: Signed) -> Verified[R]:
        entry = self._verified.get((kind, signed))
        if entry is None:
            entry = self._verified[kind, signed] = super().verify(kind, signed)
        return entry
