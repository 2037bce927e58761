"""What planners decide. The steward, the host and `fogorch ps` carry these out or show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.records.bindings import Binding, Stage
from fogorch.records.tasks import Slot
from fogorch.security.signing import Verified
from fogorch.spec.resources import Resources
from node_agent.scheduler.copies import Copy


@dataclass(frozen=True, slots=True)
class Vacancy:
    """A slot that needs an auction."""

    slot: Slot
    attempt: int = 1
    is_refill: bool = False
    """Its last holder went silent, and may well be running it still."""
    only: str = ""
    avoid: frozenset[str] = frozenset()
    shed: Resources | None = None
    """Set if its holder only offers it, and will keep it otherwise."""
    moves: int = 0

    @property
    def terms(self) -> tuple[str, frozenset[str], Resources | None]:
        """Vacancies with the same terms share an auction."""
        return self.only, self.avoid, self.shed


class Stop(NamedTuple):
    reason: str


class Admit(NamedTuple):
    """This node takes a slot without an auction, or updates its task there."""

    slot: Slot
    attempt: int = 1
    needs_open_node: bool = False
    offers: Sequence[Verified[Binding]] = ()
    """If there are any, the node may still decline the slot, and then releases them."""


class Advance(NamedTuple):
    bindings: Sequence[Verified[Binding]]
    stage: Stage


class Running(NamedTuple):
    copy: Copy
    is_current: bool = False


class Waiting(NamedTuple):
    slot: Slot
    reason: str
    node: str = ""
    copies: Sequence[Copy] = ()
    """Those that do not fill it."""
