"""Marks that keep new work off a node."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

from fogorch.codec.tags import tagged
from fogorch.errors import InputError
from fogorch.security.identity import DEFAULT_ZONE, Identity, Role
from fogorch.security.signing import Trust, require_author
from fogorch.spec.names import check_name

LOAD_TAINTS = ("cpu", "memory", "disk")
FLAPPING = "flapping"
AUTOMATIC = (*LOAD_TAINTS, "anomaly", FLAPPING)
"""The taints that a node gives itself."""
CORDON = "cordon"


class Effect(StrEnum):
    AVOID = auto()
    """The node wins only when no node with fewer such taints fits."""
    REFUSE = auto()
    FULL = auto()
    """It refuses even work that tolerates the taint."""
    CLOSED = auto()
    """The same, by an operator's wish."""
    DRAIN = auto()
    """As `CLOSED`, and its work moves away if it can."""


@dataclass(frozen=True, slots=True)
class Taint:
    name: str
    effect: Effect

    def __str__(self) -> str:
        return f"{self.name}:{self.effect}"


@tagged("TaintOrder")
@dataclass(frozen=True, slots=True)
class TaintOrder:
    """An operator's order to set or lift one taint of one node."""

    node: str
    taint: Taint
    counter: int
    lifted: bool = False
    zone: str = DEFAULT_ZONE

    @property
    def key(self) -> str:
        return order_key(self.node, self.taint.name)

    @property
    def version(self) -> tuple[int, ...]:
        return (self.counter, int(not self.lifted))

    def check_author(self, author: Identity, trust: Trust) -> None:
        require_author(author, author.role is Role.ADMIN, "a taint")


def order_key(node: str, name: str) -> str:
    return f"taint/{node}/{name}"


def parse_taint(text: str) -> Taint:
    """An operator's: `NAME`, `NAME:refuse` or `NAME:avoid`."""
    name, _, effect = text.partition(":")
    if check_name("taint", name) in AUTOMATIC:
        raise InputError(f"nodes set and clear the taint {name!r} themselves; choose another name")
    if name == CORDON:
        raise InputError(
            "the taint 'cordon' is set with `fogorch cordon` or `drain`, and lifted with `uncordon`"
        )
    if effect not in ("", Effect.AVOID, Effect.REFUSE):
        raise InputError(f"a taint's effect is 'refuse' or 'avoid', not {effect[:40]!r}")
    return Taint(name, Effect(effect or Effect.REFUSE))


def untolerated(taints: Iterable[Taint], tolerated: Collection[str]) -> list[Taint]:
    return [
        taint
        for taint in taints
        if taint.effect not in (Effect.AVOID, Effect.REFUSE) or taint.name not in tolerated
    ]
