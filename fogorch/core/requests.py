"""A user's signed wish for one stack. Its newest version is all that the cluster acts on."""

from dataclasses import dataclass

from fogorch.core.errors import InputError
from fogorch.core.identity import DEFAULT_ZONE, Identity
from fogorch.core.signing import Signed, Trust, require_author
from fogorch.core.stack import Group, Stack

MAX_REQUEST_BYTES = 512 * 1024


@dataclass(frozen=True, slots=True)
class Mandate:
    """Names the one node that may bind a stack's data. Every later request carries it on.

    Offers count as `moves` moves, so that they outrank the bindings of data that has been deleted.
    """

    stack: str
    binder: str
    moves: int = 0


DEPLOY, PURGE = "deploy", "rm --volumes"
"""The notes that nodes act on. With the first, an administrator vouches for all that the file asks for."""


@dataclass(frozen=True, slots=True)
class Move:
    """Copies of this `replace` slot from before `attempt` make way for one on `node`, or on any other."""

    group: str
    replica: int
    attempt: int
    node: str = ""
    zone: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    """`parent` is the digest of the version that its author saw. A deleted stack has no groups.

    A group is updated step by step if `earlier` has a shape for it to go back to, and otherwise all at once.
    `voters` grant the leases of fenced services. `depots` are the zones that keep the stack's parcels.
    `purge` is the mandate's `moves`: it rises whenever the stack's data is to be deleted. `note` says which
    command made it, and `made_at` is for display.
    """

    stack: Stack
    counter: int
    deleted: bool = False
    parent: int = 0
    binder: str = ""
    mandate: Signed | None = None
    moves: tuple[Move, ...] = ()
    home: str = DEFAULT_ZONE
    charter: Signed | None = None
    earlier: tuple[Group, ...] = ()
    voters: tuple[str, ...] = ()
    depots: tuple[str, ...] = ()
    purge: int = 0
    note: str = ""
    made_at: float = 0.0

    def __post_init__(self) -> None:
        if self.deleted and (self.stack.groups or self.earlier):
            raise InputError(f"a request that removes {self.stack.name} can have no services")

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

    def earlier_of(self, group: str) -> Group | None:
        return next((earlier for earlier in self.earlier if earlier.name == group), None)


def request_key(stack: str) -> str:
    return f"request/{stack}"
