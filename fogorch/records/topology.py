"""The network, as a topology source sees it. It only improves placement, and nothing waits for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author

MAX_VERTICES = 5_000
MAX_LINKS = 20_000
PULSE_S = 60
"""How often a source says that its graph still holds."""
STALE_S = 5 * PULSE_S


@dataclass(frozen=True, slots=True)
class Position:
    """Longitude and latitude, or any plane."""

    x: float
    y: float


@dataclass(frozen=True, slots=True)
class Vertex:
    """`addresses` are the IP addresses, networks such as 10.1.0.0/16 and host names that are found here.

    A host forwards nothing, so no path leads through one.
    """

    name: str
    is_host: bool = False
    addresses: tuple[str, ...] = ()
    position: Position | None = None


@dataclass(frozen=True, slots=True)
class Link:
    """It carries both ways. `delay_ms` is for one way, and `load` is a share of its speed. 0 is unknown."""

    one: str
    other: str
    delay_ms: float = 0.0
    load: float = 0.0
    bytes_per_s: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.delay_ms <= 1e6 and 0 <= self.load <= 1):
            raise InputError(
                f"the link {self.one} - {self.other} needs a delay from 0, and a load from 0 to 1"
            )


@tagged("Topology", is_fleet_wide=True)
@dataclass(frozen=True)
class Topology:
    source: str
    number: int
    vertices: tuple[Vertex, ...] = ()
    links: tuple[Link, ...] = ()

    def __post_init__(self) -> None:
        if len(self.vertices) > MAX_VERTICES or len(self.links) > MAX_LINKS:
            raise InputError(f"a graph can have {MAX_VERTICES:,} vertices and {MAX_LINKS:,} links")
        names = {vertex.name for vertex in self.vertices}
        if len(names) < len(self.vertices) or any(not {k.one, k.other} <= names for k in self.links):
            raise InputError(
                "a graph needs a name of its own for each vertex, and a vertex at each link's ends"
            )

    @property
    def key(self) -> str:
        return f"topology/{self.source}"

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_own = (author.role, author.name) == (Role.SDN, self.source)
        require_author(author, is_own, f"{self.source}'s graph")


@tagged("Pulse", is_fleet_wide=True)
@dataclass(frozen=True, slots=True)
class Pulse:
    """Says that a source is alive, without sending its graph again."""

    source: str
    number: int

    @property
    def key(self) -> str:
        return f"pulse/{self.source}"

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        is_own = (author.role, author.name) == (Role.SDN, self.source)
        require_author(author, is_own, f"{self.source}'s pulse")


@dataclass(frozen=True, slots=True)
class PublishReply:
    """A listener's answer. `number` is the highest that it holds of the source's, in a graph or a pulse.

    `contacts` are nodes to publish to, and `hosts` those that the zone would like to find in the graph.
    """

    number: int
    contacts: tuple[str, ...]
    hosts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class GraphInfo:
    """`age_s` is the time since its source was last heard from."""

    topology: Topology
    age_s: float
    is_stale: bool


@dataclass(frozen=True, slots=True)
class TopologyReport:
    """`round_trips_ms` were measured by `node`, to each node of its zone and to other zones' gateways."""

    graphs: tuple[GraphInfo, ...]
    node: str
    round_trips_ms: Mapping[str, float]
