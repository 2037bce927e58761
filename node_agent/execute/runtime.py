"""The seam between the agent and whatever runs its containers.

A runtime does what it is told and reports what it sees; when to restart is the supervisor's business. It is
made for one owner, and never lists as its own, starts, stops or removes what another owner made. Containers
outlive the agent: a new runtime for the same owner finds them again. Every failure is an `EngineError`.
Calls for different keys may overlap, calls for one key never do, and any call may be cancelled.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from fogorch.core.stack import Port, Service


class ContainerKey(NamedTuple):
    """A node has at most one container for each key."""

    stack: str
    service: str
    replica: int


@dataclass(frozen=True, slots=True)
class Launch:
    """All that it takes to make one container. The service's volume mounts carry the engine's names.

    Containers with the same `network` reach each other by their services' names.
    """

    key: ContainerKey
    name: str
    revision: str
    network: str
    service: Service


@dataclass(frozen=True, slots=True)
class Container:
    """`exit_code` is None while it runs, and if it was created and never started.

    `ports` are those that it holds now, with the numbers that the engine picked. A plain process has no `id`.
    """

    revision: str
    name: str
    running: bool
    exit_code: int | None = None
    oom_killed: bool = False
    pid: int = 0
    ports: tuple[Port, ...] = ()
    id: str = ""


@dataclass(frozen=True, slots=True)
class Survey:
    """What an engine holds: the owner's containers, and what others' containers keep from us."""

    containers: Mapping[ContainerKey, Container] = field(default_factory=dict)
    foreign_names: frozenset[str] = frozenset()
    foreign_ports: tuple[Port, ...] = ()
    images: frozenset[str] = frozenset()
    volumes: frozenset[str] = frozenset()


class Runtime(Protocol):
    kind: str

    def objection(self, service: Service) -> str | None:
        """Why this runtime can never run the service, if that is so."""

    def has_image(self, survey: Survey, image: str) -> bool:
        """Whether the image needs no pull, however its name is spelt."""

    async def survey(self) -> Survey: ...

    async def watch(self, changed: Callable[[], None]) -> None:
        """Calls `changed` once it is watching, and after anything that may alter a survey.

        Ends only by raising, when the engine goes away.
        """

    async def pull(self, image: str, progress: Callable[[str], None]) -> None:
        """Takes as long as it makes progress, and fails if it stalls."""

    async def create_volume(self, name: str) -> None:
        """Leaves an existing volume as it is."""

    async def start(self, launch: Launch) -> Container:
        """Creates the key's container if there is none, and starts it unless it runs.

        Never pulls an image or makes a named volume: a missing one is an error.
        """

    async def stop(self, key: ContainerKey) -> None:
        """Stops the key's container, politely at first, and keeps it for `start`."""

    async def remove(self, key: ContainerKey, *, for_update: bool = False) -> None:
        """Stops the key's container, politely at first, and removes it, but not its named volumes.

        With `for_update`, the key's next container gets the volumes that the image declared, too.
        """

    async def disk_usage(self) -> Mapping[ContainerKey, int]:
        """The bytes that each container has written to itself and its volumes. This may take long."""

    async def close(self) -> None:
        """Lets go of connections and threads. Containers keep running."""
