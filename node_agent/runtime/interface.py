"""The seam between the agent and whatever runs its containers.

A runtime does what it is told and reports what it sees; when to restart is the supervisor's business. It is
made for one owner, and never lists as its own, starts, stops or removes what another owner made. Containers
outlive the agent: a new runtime for the same owner finds them again. Every failure is an `EngineError`.
Calls for different keys may overlap, calls for one key never do, and any call may be cancelled.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple, Protocol

from fogorch.spec.accelerators import Accelerator
from fogorch.spec.platforms import Platform
from fogorch.spec.stack import Network, Options, Pin, Port, Service

MIN_LEASE_S = 3.0
"""A fenced launch is not started with less than this left."""
LAST_CALL_S = 2.0
"""This long before its lease ends, a container is asked to stop, and the lease can no longer be extended."""


class ContainerKey(NamedTuple):
    """A node has at most one container for each key."""

    stack: str
    service: str
    replica: int

    def __str__(self) -> str:
        return f"{self.stack}/{self.service}/{self.replica}"


@dataclass(frozen=True, slots=True)
class Launch:
    """All that it takes to make one container. The service's volume mounts carry the engine's names.

    Containers with the same `scope` share their stack's networks, and reach each other there by name.
    `networks` are the group's. `hosts` are further names with their addresses, all from the node's own /16.
    `blobs` has the secrets that the mounts name, and `bundles` the rest, in pieces that block as they are
    read. `devices` are those for each of the service's demands. A fenced launch may run only until
    `lease_until`. `writable` are the sources of the bundles that any service of the group can write to.
    """

    key: ContainerKey
    name: str
    revision: str
    scope: str
    service: Service
    networks: tuple[Network, ...] = ()
    devices: tuple[tuple[Accelerator, ...], ...] = ()
    hosts: Mapping[str, str] = field(default_factory=dict)
    blobs: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    lease_until: float | None = None
    """By the event loop's clock."""
    writable: tuple[str, ...] = ()
    bundles: Mapping[str, Iterable[bytes]] = field(default_factory=dict, repr=False)

    @property
    def device_ids(self) -> tuple[str, ...]:
        return tuple(device.id for devices in self.devices for device in devices)


class Health(StrEnum):
    STARTING = auto()
    HEALTHY = auto()
    UNHEALTHY = auto()


class Ending(StrEnum):
    """Who ended a container."""

    OWN = auto()
    KILLED = auto()
    """Someone else did, by force."""
    STOPPED = auto()
    """Someone else asked it to stop, as `docker stop` does."""


class OomCause(StrEnum):
    """What a container had run out of, when the kernel killed it."""

    LIMIT = auto()
    """Its own limit on memory. That would have happened on any node."""
    HOST = auto()
    """The memory of the whole host."""


@dataclass(frozen=True, slots=True)
class Container:
    """`exit_code` is None while it runs, and if it was created and never started.

    `ports` are those that it holds now, with the numbers that the engine picked. A plain process has no `id`.
    `health` is None without a check. `addresses` has, for each of its own, the node's on that network. It
    has none if the node is on none of them, as with a rootless engine. One that `is_orphaned` runs in the
    namespaces of a container that has since been started again, or with the volumes of one that has been
    replaced. `stop` and `start` mend that. `volumes` has the name of each by its path in the container.
    """

    revision: str
    name: str
    running: bool
    exit_code: int | None = None
    oom_killed: bool = False
    pid: int = 0
    ports: tuple[Port, ...] = ()
    id: str = ""
    health: Health | None = None
    addresses: Mapping[str, str] = field(default_factory=dict)
    is_orphaned: bool = False
    ending: Ending = Ending.OWN
    paused: bool = False
    image_id: str = ""
    volumes: Mapping[str, str] = field(default_factory=dict)
    device_ids: tuple[str, ...] = ()
    has_hit_limit: bool = False
    """Whether it was its own limit, and not the host, for which it was `oom_killed`."""


class ComposeContainer(NamedTuple):
    """One of Docker Compose's, running or not. `unnamed` are the paths of its volumes that have no name."""

    project: str
    service: str
    unnamed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Survey:
    """What an engine holds: the owner's containers, and what others' containers keep from us.

    `images` has the id for each name of an image. `boot` changes whenever the engine or its machine starts.
    `platform` is the engine's, which need not be the kernel's.
    """

    containers: Mapping[ContainerKey, Container] = field(default_factory=dict)
    foreign_names: frozenset[str] = frozenset()
    foreign_ports: tuple[Port, ...] = ()
    images: Mapping[str, str] = field(default_factory=dict)
    volumes: frozenset[str] = frozenset()
    boot: str = ""
    platform: Platform | None = None
    of_compose: tuple[ComposeContainer, ...] = ()


class Output(NamedTuple):
    data: bytes
    is_error: bool = False


class Execution(Protocol):
    """A further process in a container."""

    def output(self) -> AsyncIterator[Output]:
        """Ends when the process does."""

    async def write(self, data: bytes) -> None:
        """To its standard input. Empty data ends that."""

    async def resize(self, rows: int, columns: int) -> None: ...

    async def exit_code(self) -> int:
        """For when its output has ended."""

    async def close(self) -> None:
        """Hangs up, whether or not it has ended."""


class Runtime(Protocol):
    kind: str

    def objection(self, service: Service) -> str | None:
        """Why this runtime can never run the service, if that is so."""

    def has_image(self, survey: Survey, image: str) -> bool:
        """Whether the image needs no pull, however its name is spelt."""

    async def has_platform(self, image: str, platform: str) -> bool:
        """Whether what is here under the image's name was built for that platform."""

    async def ping(self) -> None:
        """Asks for nothing that needs a disk or a lock, so only an engine that has hung keeps it waiting."""

    async def survey(self, *, anew: bool = False) -> Survey:
        """With `anew`, it does not count on having heard of every change of an image yet."""

    async def watch(self, changed: Callable[[], None]) -> None:
        """Calls `changed` once it is watching, and after anything that may alter a survey.

        Ends only by raising, when the engine goes away.
        """

    async def resolve(self, image: str, credentials: bytes = b"") -> Pin | None:
        """Asks the image's registry, within seconds. None if the runtime has no registries, or if the
        registry does not know an image that was built or loaded on this node.
        """

    async def declared_volumes(
        self, image: str, credentials: bytes = b"", *, is_local: bool = False
    ) -> tuple[str, ...] | None:
        """The paths that an image declares as volumes, or None if that cannot be learned within seconds.

        It reads the image if that is here. Otherwise it asks the registry, unless `is_local`. It never pulls.
        """

    async def image_volumes(self, launch: Launch) -> list[str]:
        """The paths at which the launch's container would get a volume only because its image says so."""

    def image_volume_name(self, key: ContainerKey, path: str) -> str:
        """It outlives the key's containers, and each of them gets it."""

    async def pull(
        self, image: str, progress: Callable[[str], None], credentials: bytes = b"", platform: str = ""
    ) -> None:
        """Takes as long as it makes progress, and fails if it stalls.

        If the registry refuses `credentials`, it tries the node's own, as `resolve` does.
        """

    async def remove_image(self, image_id: str) -> None:
        """With all its names. Fails while anyone's container has it, even a stopped one."""

    async def create_volume(self, name: str, stack: str = "", options: Options | None = None) -> None:
        """Leaves an existing volume as it is, but fails if its driver or its options are others."""

    async def remove_volume(self, name: str) -> None:
        """If it exists. Fails while anyone's container has it."""

    async def has_volume(self, name: str) -> bool:
        """As of now, which a survey need not be."""

    async def has_path(self, path: str) -> bool:
        """On the node. One that the agent may not look at counts as there."""

    async def has_hold(self, container: Container) -> bool:
        """Whether the container, which runs, has the file that keeps updates waiting."""

    async def has_files(self, stack: str, replica: int, source: str) -> bool:
        """Whether that bundle's place exists."""

    async def place_files(self, launch: Launch) -> list[str]:
        """Brings the launch's bundles up to date. Returns the paths that it left alone, since they have been
        written here. A missing source is made as a folder. Nothing is deleted from what is `writable`.
        """

    async def remove_data(self, stack: str, keep: Collection[str]) -> None:
        """Deletes the volumes that it made for the stack, but for `keep`, and the bundles' places."""

    async def start(self, launch: Launch) -> Container:
        """Creates the key's container if there is none, and starts it unless it runs.

        Never pulls an image, or makes a named volume or a bundle: a missing one is an error. A fenced launch
        is dead by `lease_until`, whatever becomes of this process, and is not started near it.
        """

    async def extend_lease(self, key: ContainerKey, until: float) -> None:
        """Fails unless the key's container is being started, or runs under a lease that can be extended.

        It never revives a container or shortens a lease. It may overlap another call for the same key.
        """

    async def set_hosts(self, key: ContainerKey, hosts: Mapping[str, str]) -> None:
        """Replaces those of its launch, in a container that runs."""

    def logs(
        self, key: ContainerKey, *, tail: int | None, follow: bool, since_start: bool = False
    ) -> AsyncGenerator[Output, None]:
        """The last `tail` lines, of all or of those since its latest start.

        `follow` goes on until it stops.
        """

    async def execute(
        self, key: ContainerKey, argv: Sequence[str], *, tty: bool, stdin: bool, user: str = ""
    ) -> Execution: ...

    async def stop(self, key: ContainerKey) -> None:
        """Stops the key's container, politely at first, and keeps it for `start`."""

    async def remove(self, key: ContainerKey) -> None:
        """Stops the key's container, politely at first, and removes it, but none of its volumes."""

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        """The bytes that each container has written to itself and its volumes. This may take long."""

    async def close(self) -> None:
        """Lets go of connections and threads. Containers keep running."""
