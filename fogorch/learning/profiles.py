"""What nodes tell each other about the services that they have run: a few rounded figures for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.records.estimates import Estimate
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.resources import Resources
from fogorch.spec.usage import Usage

MAX_PROFILES = 128
HOURS_A_DAY = 24
LARGEST = 1e16
_LONGEST_DIGEST = 64

About = tuple[str, str, str]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Profile:
    """Over up to a week. `protos/` says what each field means."""

    stack: str
    service: str
    basis: str
    samples: int = 0
    mean: Usage = field(default_factory=dict)
    spread: Usage = field(default_factory=dict)
    peak: Usage = field(default_factory=dict)
    floor: Usage = field(default_factory=dict)
    identity: str = ""
    version: str = ""
    hours: Mapping[str, bytes] = field(default_factory=dict)
    services: float = 0.0
    inherited_for: int = 0

    def __post_init__(self) -> None:
        parts = (self.mean, self.spread, self.peak, self.floor)
        if not all(0 <= x <= LARGEST for x in (self.services, *(x for part in parts for x in part.values()))):
            raise InputError("a profile holds an amount that no machine has")
        if max(map(len, (self.basis, self.identity, self.version))) > _LONGEST_DIGEST:
            raise InputError(f"a profile's digests have up to {_LONGEST_DIGEST} characters")
        if any(len(day) != HOURS_A_DAY for day in self.hours.values()):
            raise InputError(f"a profile's day has {HOURS_A_DAY} hours")

    @property
    def about(self) -> About:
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
    estimates: tuple[Estimate, ...] = ()
