"""How far a stack's update has come, and the versions that came before it."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.records.requests import Request
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.stack import Stack

KEPT_VERSIONS = 10


class Direction(StrEnum):
    FORWARD = auto()
    PAUSED = auto()
    BACK = auto()


@dataclass(frozen=True, slots=True)
class GroupUpdate:
    """The copies in `cleared` may change now, and once it `is_over` all may. `reason` says what failed."""

    group: str
    direction: Direction = Direction.FORWARD
    is_over: bool = False
    cleared: tuple[str, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        if self.direction is Direction.FORWARD:
            return "updated" if self.is_over else "being updated"
        if self.direction is Direction.PAUSED:
            return f"update paused: {self.reason}"
        return f"{'rolled' if self.is_over else 'rolling'} back: {self.reason}"

    @property
    def is_moving(self) -> bool:
        return not self.is_over and self.direction is not Direction.PAUSED


@tagged("Rollout")
@dataclass(frozen=True, slots=True)
class Rollout:
    """Signed by a steward of the stack's home, for the request with that `counter` and `digest`.

    A steward decides only when, and which of two specs that a user signed. Of two that disagree, the one
    that saw more fail wins.
    """

    stack: str
    counter: int
    digest: int
    number: int = 0
    updates: tuple[GroupUpdate, ...] = ()

    @property
    def key(self) -> str:
        return rollout_key(self.stack)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter, self.digest, len(self.reverted), self.number)

    @property
    def reverted(self) -> set[str]:
        return {update.group for update in self.updates if update.direction is Direction.BACK}

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.NODE, f"the rollout of {self.stack}")


@tagged("Bygone")
@dataclass(frozen=True, slots=True)
class PastVersion:
    """A version as it was in effect when a user replaced it. The newest few share a ring of keys."""

    stack: Stack
    counter: int
    deleted: bool
    author: str
    note: str
    made_at: float
    updates: tuple[GroupUpdate, ...] = ()

    @property
    def key(self) -> str:
        return past_version_keys(self.stack.name)[self.counter % KEPT_VERSIONS]

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter,)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.may_change(self.stack.name), f"a past version of {self.stack.name}")


def updates_of(request: Request, digest: int, rollout: Rollout | None) -> tuple[GroupUpdate, ...]:
    """Returns one update for each group that has an earlier spec."""
    known = {u.group: u for u in rollout.updates} if rollout and rollout.digest == digest else {}
    return tuple(known.get(group.name, GroupUpdate(group.name)) for group in request.earlier)


def in_effect(request: Request, updates: tuple[GroupUpdate, ...]) -> Request:
    """Returns the request with the earlier spec of each group that is rolled back."""
    reverted = {u.group: request.earlier_of(u.group) for u in updates if u.direction is Direction.BACK}
    if not reverted:
        return request
    groups = tuple(reverted.get(group.name) or group for group in request.stack.groups)
    return replace(request, stack=replace(request.stack, groups=groups))


def copy_id(node: str, replica: int) -> str:
    return f"{node}/{replica}"


def rollout_key(stack: str) -> str:
    return f"rollout/{stack}"


def past_version_keys(stack: str) -> tuple[str, ...]:
    return tuple(f"bygone/{stack}/{place}" for place in range(KEPT_VERSIONS))
