"""What nodes tell each other about the services that they have run: a few rounded figures for each."""

from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.resources import Resources
from fogorch.spec.usage import Usage

MAX_PROFILES = 128
_LARGEST = 1e16


@dataclass(frozen=True, slots=True)
class Profile:
    """Over up to a week. `basis` names what the service was then. `floor` follows a kill or throttling."""

    stack: str
    service: str
    basis: str
    samples: int = 0
    mean: Usage = field(default_factory=dict)
    spread: Usage = field(default_factory=dict)
    peak: Usage = field(default_factory=dict)
    floor: Usage = field(default_factory=dict)

    def __post_init__(self) -> None:
        parts = (self.mean, self.spread, self.peak, self.floor)
        if not all(0 <= amount <= _LARGEST for part in parts for amount in part.values()):
            raise InputError("a profile holds an amount that no machine has")

    @property
    def about(self) -> tuple[str, str, str]:
        return self.stack, self.service, self.basis


@tagged("Experience")
@dataclass(frozen=True, slots=True)
class NodeProfiles:
    """One node's profiles, those of running services first."""

    node: str
    number: int
    profiles: tuple[Profile, ...]

    def __post_init__(self) -> None:
        if len(self.profiles) > MAX_PROFILES:
            raise InputError(f"a node can publish {MAX_PROFILES} profiles")

    @property
    def key(self) -> str:
        return f"experience/{self.node}"

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(
            author, (author.role, author.name) == (Role.NODE, self.node), f"{self.node}'s profiles"
        )


@dataclass(frozen=True, slots=True)
class Measured:
    """Profiles up to the latest sample. `reserved` has, in the same order, what one replica is given."""

    profiles: tuple[Profile, ...]
    reserved: tuple[Resources, ...]
