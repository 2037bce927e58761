"""Which changes to a node's tasks can only be made together, since one needs what another holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fogorch.records.tasks import Slot
from fogorch.spec.stack import Group
from node_agent.task_table.table import LocalTask


class Successor(NamedTuple):
    """One that `needs_binding` has data that its binder has yet to give to this node."""

    slot: Slot
    attempt: int
    group: Group
    needs_binding: bool = False


@dataclass(frozen=True, eq=False)
class Change:
    """The update of one task in its slot, or the succession of the tasks with one replica number."""

    old: tuple[LocalTask, ...]
    new: tuple[Successor, ...]
    is_succession: bool = False

    @property
    def needs_binding(self) -> bool:
        return any(successor.needs_binding for successor in self.new)

    @property
    def groups_with_data(self) -> tuple[str, ...]:
        return tuple(successor.group.name for successor in self.new if successor.group.claims)

    def needs(self, other: "Change") -> bool:
        """Whether it takes a port or a name from the other, or the two have a successor in common."""
        return any(
            any(mine.group.clashes_with(local.group) for local in other.old)
            or any(mine.slot == theirs.slot for theirs in other.new)
            for mine in self.new
        )


@dataclass(frozen=True)
class Swap:
    """Changes that are made in one step."""

    changes: tuple[Change, ...]

    @cached_property
    def old(self) -> list[LocalTask]:
        return [local for change in self.changes for local in change.old]

    @cached_property
    def new(self) -> dict[Slot, Successor]:
        return {successor.slot: successor for change in self.changes for successor in change.new}


def possible_swaps(changes: Sequence[Change]) -> Iterator[Swap]:
    """Each change with all that it needs, the smallest first. An update that needs no other is no swap."""
    needs = {one: [other for other in changes if one.needs(other)] for one in changes}
    found: dict[frozenset[Change], list[Change]] = {}
    for change in changes:
        members = [change]
        for member in members:  # It grows meanwhile.
            members += [other for other in needs[member] if other not in members]
        if len(members) > 1 or change.is_succession:
            found.setdefault(frozenset(members), members)
    return (Swap(tuple(members)) for members in sorted(found.values(), key=len))
