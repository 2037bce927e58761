"""What makes a machine a member."""

from collections.abc import Sequence
from dataclasses import dataclass

from fogorch.security.identity import Authority, Credentials
from fogorch.security.signing import Signed


@dataclass(frozen=True, slots=True)
class Enrolment:
    """Only a signer has the `authority`. `join_endpoints` are the signers' last known addresses."""

    credentials: Credentials
    first_contacts: Sequence[Signed] = ()
    authority: Authority | None = None
    join_endpoints: tuple[str, ...] = ()
