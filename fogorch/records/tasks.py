"""What each host says that it runs."""

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from fogorch.codec.tags import tagged
from fogorch.records.taints import Taint
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Port


class State(StrEnum):
    """Where one service of one slot stands."""

    WAITING = auto()
    """No node has taken the slot."""
    STARTING = auto()
    STANDBY = auto()
    """It is fenced, and lacks only its lease."""
    CHECKING = auto()
    """It runs, and has yet to pass its health check."""
    RUNNING = auto()
    UNHEALTHY = auto()
    RESTARTING = auto()
    DONE = auto()
    """It exited with 0 and is not to be restarted."""
    FAILED = auto()
    """It exited with an error and is not to be restarted."""
    STOPPED = auto()
    """Someone stopped or paused it with Docker's own commands."""
    STOPPING = auto()
    UNKNOWN = auto()
    """Its node, or its node's engine, does not answer."""


FINAL = (State.DONE, State.FAILED)
SOUND = (State.RUNNING, State.DONE)
_STARTED = (State.CHECKING, State.RUNNING, State.UNHEALTHY, *FINAL)
_CRASHES_OF_A_LOOP = 3
OUT_OF_REACH_MS = 1e6


class UpdateHealth(StrEnum):
    """How a container has fared since it was made.

    Hosts judge that only for a service that is on trial.
    """

    PENDING = auto()
    PASSED = auto()
    FAILED = auto()
    UNSUPPLIED = auto()
    """Its node cannot get its image or its files."""


class UpdateStage(StrEnum):
    """What an outdated task waits for. It runs on in its old spec until it is due."""

    FETCHING = auto()
    UNSUPPLIED = auto()
    """Its node keeps failing to get the new images or files."""
    OUTSIDE_WINDOW = auto()
    HELD = auto()
    """A container of its stack on that node must not be interrupted."""
    READY = auto()
    """It lacks only its turn."""
    DUE = auto()
    REFUSED = auto()
    """At its turn, the new spec could not run on its node. It asks again once it can."""


@dataclass(frozen=True, slots=True)
class PendingUpdate:
    """A change to `revision`, which is empty if the task is to stop.

    The `ticket` is new each time that the host gets ready, and 0 for a change that needs no turn. `detail` is
    about the fetch for `service`, or else about a refusal.
    """

    revision: str
    stage: UpdateStage
    ticket: int = 0
    is_fetched: bool = False
    service: str = ""
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Failure:
    """A host's verdict on `revision`. `counter` is the version of the stack under which it went back."""

    revision: str
    service: str
    reason: str
    counter: int = 0


class MoveReason(StrEnum):
    """Why a task that runs would be better off elsewhere. The most pressing comes first."""

    LATENCY = auto()
    """Its `max_latency_ms` is broken."""
    RETURN = auto()
    """It has fled from a zone, or found no room there."""
    NEARER = auto()
    ZONE_SPREAD = auto()
    LOWER_TIER = auto()
    NODE_SPREAD = auto()


@dataclass(frozen=True, slots=True)
class Destination:
    """`node` binds only within the task's own zone. Another zone holds an auction."""

    zone: str
    node: str
    reason: MoveReason


class Slot(NamedTuple):
    stack: str
    group: str
    replica: int

    def __str__(self) -> str:
        return f"{self.stack}/{self.group}/{self.replica}"


@dataclass(frozen=True, slots=True)
class ServiceStatus:
    """`crashes` count from its last stop from outside. One that failed, or was stopped by hand, notes the
    version of its stack that it `ended_under`, and any later deploy starts it again.
    """

    service: str
    state: State = State.STARTING
    detail: str = ""
    restarts: int = 0
    ports: tuple[Port, ...] = ()
    update_health: UpdateHealth = UpdateHealth.PENDING
    crashes: int = 0
    ended_under: int = 0
    is_image_outdated: bool = False
    found_volumes: tuple[str, ...] = ()
    """The paths of those that its image declares, and that the request does not know of."""
    is_old_serving: bool = False
    """The container that it is to replace still runs, and is healthy."""

    @property
    def has_started(self) -> bool:
        """One that keeps crashing has, though it may never be seen to run."""
        return self._is_looping or self.state in _STARTED

    @property
    def is_broken(self) -> bool:
        """Unlike one that is merely not healthy yet, as after a reboot."""
        return self._is_looping or self.state in (State.UNHEALTHY, State.FAILED)

    @property
    def _is_looping(self) -> bool:
        return self.state is State.RESTARTING and self.crashes >= _CRASHES_OF_A_LOOP


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Task:
    """One attempt to fill a slot. `trouble` says why its host would rather another node took over.

    `shed` is set while a sound task is offered to nodes that have that much to spare. `moves` counts how
    often in a row that has moved the slot. One that `yields` waits for its update to start on another node
    first.
    """

    stack: str
    group: str
    replica: int
    attempt: int
    revision: str
    services: tuple[ServiceStatus, ...]
    stopping: bool = False
    trouble: str = ""
    shed: Resources | None = None
    moves: int = 0
    yields: bool = False
    refused_revision: str = ""
    """The revision that it could not change to where it is."""
    destination: Destination | None = None
    """With `shed`, the only place that it is offered to."""
    round_trip_ms: float = 0.0
    """Roughly, to what it wants to be near. It is `OUT_OF_REACH_MS` if that does not answer."""
    room_for: tuple[str, ...] = ()
    """The groups that succeed it and may have its room, once their new data is bound to its node."""
    pending: PendingUpdate | None = None
    on_trial: tuple[str, ...] = ()
    """The services by which its present spec is judged."""
    undone: Failure | None = None
    """The update that it has gone back from."""

    @property
    def slot(self) -> Slot:
        return Slot(self.stack, self.group, self.replica)

    @property
    def keeps_data(self) -> bool:
        """For a volume that the request does not know of, it stays with its node as if it were bound."""
        return any(status.found_volumes for status in self.services)

    @property
    def is_healthy(self) -> bool:
        return all(status.state in SOUND for status in self.services)

    @property
    def is_finished(self) -> bool:
        return all(status.state in FINAL for status in self.services)

    @property
    def is_inert(self) -> bool:
        """Whether it awaits a person or its engine, so that nothing can be learned from it."""
        return any(status.state in (State.STOPPED, State.UNKNOWN) for status in self.services)

    @property
    def trials(self) -> list[ServiceStatus]:
        return [status for status in self.services if status.service in self.on_trial]

    @property
    def is_sound(self) -> bool:
        """Whether all is well with the services on trial, so far."""
        return bool(self.on_trial) and all(status.state in SOUND for status in self.trials)

    @property
    def has_passed(self) -> bool:
        return bool(self.on_trial) and all(each.update_health is UpdateHealth.PASSED for each in self.trials)

    @property
    def failure(self) -> Failure | None:
        """That of its present spec."""
        if not (status := self.verdict(UpdateHealth.FAILED)):
            return None
        return Failure(self.revision, status.service, status.detail or "it keeps crashing")

    def verdict(self, *kinds: UpdateHealth) -> ServiceStatus | None:
        return next((status for status in self.trials if status.update_health in kinds), None)

    def is_due(self, revision: str) -> bool:
        """Whether its time to change to that revision has come."""
        return bool(
            self.pending and (self.pending.revision, self.pending.stage) == (revision, UpdateStage.DUE)
        )


@dataclass(frozen=True, slots=True)
class Delay:
    """Why a group's slots wait: on this node itself if `local`, or else in the auctions that it runs."""

    stack: str
    group: str
    local: bool
    reason: str
    is_refused: bool = False
    """By every node of the zone."""


@tagged("TaskList")
@dataclass(frozen=True, slots=True)
class TaskList:
    node: str
    number: int
    tasks: tuple[Task, ...] = ()
    delays: tuple[Delay, ...] = ()
    taints: tuple[Taint, ...] = ()
    reserved: Resources = field(default_factory=Resources)

    @property
    def key(self) -> str:
        return f"tasks/{self.node}"

    @property
    def version(self) -> tuple[int, ...]:
        return (self.number,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, (author.role, author.name) == (Role.NODE, self.node), f"{self.node}'s tasks")
