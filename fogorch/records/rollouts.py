"""What has become of a stack's update, and the versions that came before it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.records.requests import Request
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.stack import Stack

KEPT_VERSIONS = 10

_ABOVE_ANY_HASH = 2**64 - 1


class Direction(StrEnum):
    FORWARD = auto()
    PAUSED = auto()
    BACK = auto()


@dataclass(frozen=True, slots=True)
class FailedCopy:
    """A container that has failed in an update. Its node keeps its last lines."""

    group: str
    service: str
    replica: int
    node: str
    zone: str
    reason: str

    def __str__(self) -> str:
        return f"{self.service}/{self.replica} on {self.node}: {self.reason}"


@dataclass(frozen=True, slots=True)
class GroupUpdate:
    """It `is_over` once every host in reach has had its turn. From then on, a failure stays with its host.

    `witnesses` counts the hosts that its steward heard when it ended the update, paused it or turned it back.
    An end that `is_provisional` was declared by a minority of the zone. `reason` says what failed.
    """

    group: str
    direction: Direction = Direction.FORWARD
    is_over: bool = False
    reason: str = ""
    is_fetched: bool = False
    """Some host has got the new images and files."""
    witnesses: int = 0
    is_provisional: bool = False
    culprit: FailedCopy | None = None

    def __str__(self) -> str:
        if self.direction is Direction.FORWARD:
            return self.reason or ("updated" if self.is_over else "being updated")
        if self.direction is Direction.PAUSED:
            return f"update paused: {self.reason}"
        return f"{'rolled' if self.is_over else 'rolling'} back: {self.reason}"

    @property
    def is_moving(self) -> bool:
        return not self.is_over and self.direction is not Direction.PAUSED

    @property
    def weight(self) -> int:
        """Of two decisions from the sides of a partition, the one with more witnesses stands.

        On a tie that is the failure. A rollback for want of an image has none, and loses to any host's fetch.
        """
        if self.witnesses:
            return 1 + 2 * self.witnesses + (self.direction is not Direction.FORWARD)
        return 2 if self.is_fetched else int(self.direction is Direction.BACK)


@tagged("Rollout")
@dataclass(frozen=True, slots=True)
class Rollout:
    """Signed by a steward of the stack's home, for the request with that `counter` and `digest`.

    It only sums up what hosts have signed, and says which of two specs that a user signed is in effect. So if
    it loses to another steward's, the next review finds in the hosts' verdicts whatever that one has missed.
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
        return (self.counter, self.digest, sum(update.weight for update in self.updates), self.number)

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.NODE, f"the rollout of {self.stack}")


@dataclass(frozen=True, slots=True)
class Turn:
    """A steward's leave for one copy to change. `ticket` is the one that its host has published."""

    stack: str
    group: str
    replica: int
    node: str
    ticket: int


@tagged("Bygone")
@dataclass(frozen=True, slots=True)
class PastVersion:
    """A version as it was in effect when a user replaced it.

    Those that brought a new spec are numbered by `ordinal`, and share a ring of keys. The others, such as a
    restart or an update that was rolled back, share a second ring, so that they push no spec out.
    """

    stack: Stack
    counter: int
    deleted: bool
    author: str
    note: str
    made_at: float
    updates: tuple[GroupUpdate, ...] = ()
    ordinal: int = 0

    @property
    def key(self) -> str:
        ring, number = (1, self.ordinal) if self.ordinal else (0, self.counter)
        return past_version_keys(self.stack.name)[ring * KEPT_VERSIONS + number % KEPT_VERSIONS]

    @property
    def version(self) -> tuple[int, ...]:
        """One whose environment has been sealed since replaces the one that had it in the clear."""
        return (self.counter, _ABOVE_ANY_HASH) if self.stack.key_boxes else (self.counter,)

    def brought(self, group: str, revision: str) -> bool:
        """Whether this version asked for that spec, and did not merely fall back on it."""
        spec = self.stack.group(group)
        is_back = any((u.group, u.direction) == (group, Direction.BACK) for u in self.updates)
        return spec is not None and spec.revision == revision and not is_back

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.may_change(self.stack.name), f"a past version of {self.stack.name}")


def updates_of(request: Request, digest: int, rollout: Rollout | None) -> tuple[GroupUpdate, ...]:
    """Returns one update for each group that has an earlier spec."""
    known = {u.group: u for u in rollout.updates} if rollout and rollout.digest == digest else {}
    return tuple(known.get(group.name, GroupUpdate(group.name)) for group in request.earlier)


def with_late_failures(
    updates: Iterable[GroupUpdate], failures: Sequence[FailedCopy]
) -> tuple[GroupUpdate, ...]:
    """Notes the failures that have not stopped their group's update, for the history."""
    by_group = {update.group: update for update in updates}
    for group in dict.fromkeys(failure.group for failure in failures):
        first, *others = (failure for failure in failures if failure.group == group)
        update = by_group.get(group, GroupUpdate(group, is_over=True))
        reason = f"failed: {first}" + (f", and {len(others)} more" if others else "")
        by_group[group] = replace(update, reason=update.reason or reason)
    return tuple(by_group.values())


def in_effect(request: Request, updates: tuple[GroupUpdate, ...]) -> Request:
    """Returns the request with the earlier spec of each group that is rolled back."""
    reverted = {u.group: request.earlier_of(u.group) for u in updates if u.direction is Direction.BACK}
    if not reverted:
        return request
    groups = tuple(reverted.get(group.name) or group for group in request.stack.groups)
    return replace(request, stack=replace(request.stack, groups=groups))


def rollout_key(stack: str) -> str:
    return f"rollout/{stack}"


def past_version_keys(stack: str) -> tuple[str, ...]:
    return tuple(f"bygone/{stack}/{place}" for place in range(2 * KEPT_VERSIONS))
