"""When each node of this zone last gained room for good, unlike that which a lull in its load leaves.

Every node notes this from gossip, and keeps it in memory. One that has just started knows of no such gain.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fogorch.records.members import Liveness
from fogorch.records.taints import AUTOMATIC
from fogorch.records.tasks import Slot, TaskList
from fogorch.security.signing import Verified


@dataclass(eq=False, repr=False)
class Openings:
    _me: str
    _now: Callable[[], float]
    _starts_empty: bool

    def __post_init__(self) -> None:
        # An agent that finds its tasks has only been restarted. Any other may have been away.
        self._opened_at = {self._me: self._now()} if self._starts_empty else {}

    def age_s(self, nodes: Iterable[str]) -> float | None:
        """How long ago the last of these nodes gained room, if any has."""
        latest = max((self._opened_at.get(node, -math.inf) for node in nodes), default=-math.inf)
        return None if math.isinf(latest) else self._now() - latest

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if (before, state) == (Liveness.LOST, Liveness.ALIVE):
            self._opened_at[node] = self._now()

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if old and has_opened(old.record, new.record):
            self._opened_at[new.record.node] = self._now()


def has_opened(old: TaskList, new: TaskList) -> bool:
    """Whether a user's taint has gone, or work has. What a node sheds leaves no room that others may have."""
    lifted = {taint.name for taint in old.taints if taint not in new.taints} - {*AUTOMATIC}
    shed = {task.slot for task in old.tasks if task.shed and not task.destination}
    return bool(lifted) or len(_unfinished(old) - shed) > len(_unfinished(new) - shed)


def _unfinished(tasks: TaskList) -> set[Slot]:
    return {task.slot for task in tasks.tasks if not (task.is_finished or task.stopping)}
