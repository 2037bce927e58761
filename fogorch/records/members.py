"""What nodes say about themselves and about each other."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.security.identity import Identity, Role, check_labels
from fogorch.security.signing import Trust, require_author
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.addresses import Address
from fogorch.spec.resources import Resources
from fogorch.spec.versions import PROTOCOL, RELEASE


class Liveness(StrEnum):
    ALIVE = auto()
    SUSPECT = auto()
    AWAY = auto()
    """It stopped cleanly, and its work is left alone for a while."""
    LOST = auto()
    """Dead or cut off: nobody can tell which. Each node reaches this verdict for itself."""


@tagged("Card")
@dataclass(frozen=True, slots=True)
class NodeRecord:
    """A node's signed description of itself. It signs a new one each time it starts."""

    node: str
    address: str
    capacity: Resources
    arch: str
    os: str
    runtime: str
    number: int = 0
    accelerators: tuple[Accelerator, ...] = ()
    release: str = RELEASE
    protocol: int = PROTOCOL
    variant: str = ""

    def __post_init__(self) -> None:
        Address.parse(self.address)

    @property
    def key(self) -> str:
        return node_key(self.node)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_own = (author.role, author.name) == (Role.NODE, self.node)
        require_author(author, is_own, f"{self.node}'s node record")


@tagged("Commission")
@dataclass(frozen=True, slots=True)
class NodeLabels:
    """The labels that an administrator gave the node whose key has the fingerprint `holder`.

    They replace those of the certificate. A `signer` may ask for the authority's key.
    """

    node: str
    holder: str
    zone: str
    counter: int
    labels: Mapping[str, str]
    signer: bool = False

    def __post_init__(self) -> None:
        check_labels(self.labels)

    @property
    def key(self) -> str:
        return labels_key(self.node)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "a node's labels")


@tagged("ControllerCard", is_fleet_wide=True)
@dataclass(frozen=True, slots=True)
class ControllerRecord:
    """Tells nodes where to dial. A controller is no member: nobody watches it, or gives it work."""

    name: str
    address: str
    number: int

    def __post_init__(self) -> None:
        Address.parse(self.address)

    @property
    def key(self) -> str:
        return controller_key(self.name)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_own = (author.role, author.name) == (Role.CONTROLLER, self.name)
        require_author(author, is_own, f"{self.name}'s controller record")


@dataclass(frozen=True, slots=True)
class Rumor:
    """Only the node itself overrules a suspicion, by raising its incarnation."""

    node: str
    incarnation: int = 0
    liveness: Liveness = Liveness.ALIVE


@dataclass(frozen=True, slots=True)
class Load:
    node: str
    used: Resources
    age_s: float = 0.0


def labels_key(node: str) -> str:
    return f"commission/{node}"


def with_labels(identity: Identity, *candidates: NodeLabels) -> Identity:
    """Returns the identity with the newest labels that are meant for its key."""
    meant = [each for each in candidates if each.holder == identity.key]
    return replace(identity, labels=max(meant, key=lambda c: c.counter).labels) if meant else identity


def node_key(node: str) -> str:
    return f"card/{node}"


def controller_key(name: str) -> str:
    return f"controller/{name}"
