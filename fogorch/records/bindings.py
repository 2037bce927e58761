"""Where data lives. A binding outlives tasks, updates and `rm`.

Promise: unless a user forces a move or deletes the data, two nodes never both believe that they may use one
claim. Each step has one possible author, who stores it before anyone hears of it, and carries the step before
it as proof. Silence is never a step: while an author is away, the binding stays as it is.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.records.requests import Mandate
from fogorch.security.identity import Identity, Role
from fogorch.security.signing import Signed, Trust, require_author
from fogorch.spec.stack import ClaimKind

MOVES_PER_PURGE = 1000


class Stage(StrEnum):
    OFFERED = auto()
    """The stack's binder chose the node."""
    RELEASED = auto()
    """The node declined for good before any data existed, or a user deleted the data.

    So the binder may offer again.
    """
    MOVING = auto()
    """A user chose the node, and the previous one has yet to stop."""
    HANDED = auto()
    """The previous node has stopped, or a user vouches that it is gone."""
    HELD = auto()
    """The data exists on the node. From here on, a missing volume is an error."""


_ORDER = {stage: rank for rank, stage in enumerate(Stage)}
_FOLLOWS = {
    Stage.RELEASED: {Stage.OFFERED},
    Stage.HANDED: {Stage.MOVING},
    Stage.HELD: {Stage.OFFERED, Stage.HANDED},
}


@tagged("Binding")
@dataclass(frozen=True, slots=True)
class Binding:
    """`basis` is the mandate for an offer, and otherwise the step before.

    The `previous` node may have an older copy of the data, and so may the `former` ones before it.
    """

    stack: str
    claim: str
    replica: int
    node: str
    stage: Stage
    moves: int = 0
    offers: int = 0
    previous: str = ""
    may_be_empty: bool = True
    basis: Signed | None = None
    zone: str = ""
    former: tuple[str, ...] = ()

    @property
    def protocol(self) -> int:
        """The lowest version that knows all of its fields."""
        return 1 if self.former else 0

    @property
    def key(self) -> str:
        return binding_key(self.stack, self.claim, self.replica)

    @property
    def version(self) -> tuple[int, ...]:
        # The node breaks ties, so that all claims of a slot fall the same way.
        return (self.moves, self.offers, _ORDER[self.stage], zlib.crc32(self.node.encode()))

    @property
    def older_copies(self) -> set[str]:
        """The nodes that may have one."""
        return {self.previous, *self.former} - {"", self.node}

    def usable_by(self, node: str) -> bool:
        return self.node == node and self.stage in (Stage.OFFERED, Stage.HANDED, Stage.HELD)

    def advance(self, stage: Stage, signed: Signed) -> Binding:
        """The next step, given this one's signed form."""
        return replace(self, stage=stage, basis=signed)

    def after(self, purge: int) -> Binding:
        """One from before the stack's last `rm --volumes` counts as released."""
        if self.moves >= purge:
            return self
        return replace(self, stage=Stage.RELEASED, moves=purge, offers=0, may_be_empty=True, basis=None)

    def is_disputed(self, purge: int) -> bool:
        """Released since an `rm --volumes` that has lost to another version. No offer would outrank it."""
        return self.stage is Stage.RELEASED and self.moves > purge

    def check_author(self, author: Identity, trust: Trust) -> None:
        if author.may_change(self.stack):
            allowed = self.stage in (Stage.MOVING, Stage.HANDED)
        elif self.basis is None or author.role is not Role.NODE:
            allowed = False
        elif self.stage is Stage.OFFERED:
            mandate = trust.verify(Mandate, self.basis)
            needed = Mandate(self.stack, author.name, self.moves)
            allowed = mandate.author.may_change(self.stack) and mandate.record == needed
        else:
            before = trust.verify(Binding, self.basis)
            allowed = (
                before.record.stage in _FOLLOWS.get(self.stage, ())
                and before.record.advance(self.stage, self.basis) == self
                and author.name == (self.previous if self.stage is Stage.HANDED else self.node)
            )
            if allowed:
                before.record.check_author(before.author, trust)
        require_author(author, allowed, f"that {self.key} is {self.stage}")


def is_bound_to(node: str, claims: Iterable[str], bindings: Iterable[Binding]) -> bool:
    """A path need not be bound yet: release 0.1.0 bound none, and its binder may be away."""
    known = {binding.claim: binding for binding in bindings if binding.stage is not Stage.RELEASED}
    return all(
        known[claim].usable_by(node) if claim in known else ClaimKind.PATH.name_in(claim) for claim in claims
    )


def next_purge(known: Iterable[int]) -> int:
    """It leaps past all `known` purge numbers and moves, and so past moves that were made unseen too.

    That number alone frees the bindings, so they hold again if its request loses to another.
    """
    return (max(known) // MOVES_PER_PURGE + 1) * MOVES_PER_PURGE


def binding_key(stack: str, claim: str, replica: int) -> str:
    return f"binding/{stack}/{replica}/{claim}"
