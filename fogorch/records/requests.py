"""What a user has signed for one stack. The cluster acts only on its newest version."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from enum import StrEnum
from typing import Self

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.records.tasks import Failure, ServiceStatus, State, Task
from fogorch.security.identity import DEFAULT_ZONE, Identity, Role
from fogorch.security.signing import Signed, Trust, require_author
from fogorch.spec.stack import Group, Stack
from fogorch.spec.versions import PROTOCOL

MAX_REQUEST_BYTES = 512 * 1024
VERSION_FLOOR_KEY = "floor"
_DAY_S = 86400


@tagged("Mandate")
@dataclass(frozen=True, slots=True)
class Mandate:
    """Names the one node that may bind a stack's data. Every later request carries it on.

    Offers count as `moves` moves, so that they outrank the bindings of data that has been deleted.
    """

    stack: str
    binder: str
    moves: int = 0


class ChangeKind(StrEnum):
    """The commands that nodes treat specially. A request stores its own as its note, in these words."""

    DEPLOY = "deploy"
    """With it, an administrator vouches for all that the file asks for."""
    PURGE = "rm --volumes"
    OTHER = ""

    @classmethod
    def of(cls, note: str) -> Self:
        return next((command for command in cls if command.value == note), cls(""))


@dataclass(frozen=True, slots=True)
class Move:
    """Copies of this `replace` slot from before `attempt` make way for one on `node`, or on any other."""

    group: str
    replica: int
    attempt: int
    node: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Origin:
    """Where the data of a slot is that has no bindings. New ones are offered to that node alone."""

    group: str
    replica: int
    node: str
    zone: str


@dataclass(frozen=True, slots=True)
class FreshStart:
    """On `node`, a group that has no bindings may make anew what was missing at version `counter`."""

    group: str
    node: str
    counter: int


@tagged("Request")
@dataclass(frozen=True, slots=True)
class Request:
    """`parent` is the digest of the version that its author saw. A deleted stack has no groups.

    `earlier` has the spec that each changed group goes back to, everywhere, if its update fails.
    `voters` grant the leases of fenced services. `blob_zones` are the zones that keep the stack's blobs.
    `purge` is the mandate's `moves`: it rises whenever the stack's data is to be deleted. `note` says which
    command made it, and `made_at` is for display.

    `protocol` is the lowest version that can run it. A node of a lower one sees only a part of each group, so
    it goes by `revisions`. Any other works them out, and so need not trust the author on that.
    """

    stack: Stack
    counter: int
    deleted: bool = False
    parent: int = 0
    binder: str = ""
    mandate: Signed | None = None
    moves: tuple[Move, ...] = ()
    home: str = DEFAULT_ZONE
    home_record: Signed | None = None
    earlier: tuple[Group, ...] = ()
    voters: tuple[str, ...] = ()
    blob_zones: tuple[str, ...] = ()
    purge: int = 0
    note: str = ""
    made_at: float = 0.0
    protocol: int = 0
    revisions: tuple[str, ...] = ()
    is_home_named: bool = False
    origins: tuple[Origin, ...] = ()
    fresh_starts: tuple[FreshStart, ...] = ()
    last_deploy: int = 0
    spared: tuple[str, ...] = ()
    """The volumes that were external at the last `rm --volumes`."""
    unpaced: tuple[str, ...] = ()
    """The groups whose last change was one to be made all at once."""
    urgent: tuple[str, ...] = ()
    """The groups whose last change waits for neither the window nor a hold. "" stands for removed ones."""
    added_at: Mapping[str, float] = field(default_factory=dict)
    """When groups were added to a running stack with a window. They start once that has opened."""
    kept_specs: int = 0
    """How many past versions have brought a new spec."""
    kept_digest: str = ""
    """That of the last such spec."""

    def __post_init__(self) -> None:
        if self.deleted and (self.stack.groups or self.earlier):
            raise InputError(f"a request that removes {self.stack.name} can have no services")
        if self.protocol > PROTOCOL and len(self.revisions) == len(self.specs):
            stated, count = tuple(map(Group.known_as, self.specs, self.revisions)), len(self.stack.groups)
            object.__setattr__(self, "stack", replace(self.stack, groups=stated[:count]))
            object.__setattr__(self, "earlier", stated[count:])

    @property
    def specs(self) -> tuple[Group, ...]:
        return (*self.stack.groups, *self.earlier)

    def stamped(self) -> Self:
        """With the `protocol` and the `revisions` of what it now says."""
        return replace(self, protocol=PROTOCOL, revisions=tuple(group.revision for group in self.specs))

    @property
    def key(self) -> str:
        return request_key(self.stack.name)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter, int(self.deleted))

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.may_change(self.stack.name), f"a request for {self.stack.name}")

    def move_of(self, group: str, replica: int) -> Move | None:
        return next((move for move in self.moves if (move.group, move.replica) == (group, replica)), None)

    def is_resumable(self, status: ServiceStatus) -> bool:
        """A deploy starts what was stopped by hand, and what has failed unless that is a job."""
        service = self.stack.services.get(status.service) if status.ended_under else None
        return service is not None and (status.state is State.STOPPED or not service.is_job)

    def resumes(self, status: ServiceStatus) -> bool:
        return self.is_resumable(status) and status.ended_under < self.last_deploy

    def awaits_deploy(self, status: ServiceStatus) -> bool:
        return self.is_resumable(status) and not self.resumes(status)

    def is_urgent(self, group: str) -> bool:
        return (group if self.stack.group(group) else "") in self.urgent

    def awaits_window(self, group: str, wall: float, local: tzinfo | None) -> bool:
        """Whether the group is new to the stack, and the window has not been open since."""
        window, added_at = self.stack.window, self.added_at.get(group)
        if not window or added_at is None or self.is_urgent(group):
            return False
        opens_at = window.next_open(added_at, local)
        # A box that has booted with no clock is far behind, and must not keep work from starting.
        return opens_at > added_at and added_at - _DAY_S < wall < opens_at

    def failure_of(self, task: Task) -> Failure | None:
        """How the wanted spec has failed on the task's node. The next deploy has it tried again."""
        group, undone = self.stack.group(task.group), task.undone
        failures = (task.failure, undone if undone and undone.counter >= self.last_deploy else None)
        return next((each for each in failures if each and group and each.revision == group.revision), None)

    def origin_of(self, group: str, replica: int) -> Origin | None:
        return next((each for each in self.origins if (each.group, each.replica) == (group, replica)), None)

    def earlier_of(self, group: str) -> Group | None:
        return next((earlier for earlier in self.earlier if earlier.name == group), None)


@tagged("VersionFloor", is_fleet_wide=True)
@dataclass(frozen=True, slots=True)
class VersionFloor:
    """After a restore, new versions of all stacks are numbered above `counter`.

    A node that returns may hold versions that the backup lacks, and those must not outrank a later deploy.
    """

    counter: int

    @property
    def key(self) -> str:
        return VERSION_FLOOR_KEY

    @property
    def protocol(self) -> int:
        return 1

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "the floor of version numbers")


def request_key(stack: str) -> str:
    return f"request/{stack}"
