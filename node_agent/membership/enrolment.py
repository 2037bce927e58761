"""What makes a machine a member."""

from collections.abc import Sequence
from dataclasses import dataclass

from fogorch.security.identity import Authority, Credentials
from fogorch.security.signing import Signed


@dataclass(frozen=True, slots=True)
class Admittance:
    """Only a signer has the `authority`. `doors` are the signers', as last heard of."""

    credentials: Credentials
    first_contacts: Sequence[Signed] = ()
    authority: Authority | None = None
    doors: tuple[str, ...] = ()
