"""Parts work whose peaks have been seen to fall in the same hour, before that hour comes again."""

from dataclasses import dataclass

from node_agent.estimate.reservations import Reservations
from node_agent.handlers.shedding import Shedder
from node_agent.task_table.table import TaskTable


@dataclass(eq=False, repr=False)
class PeakRelief:
    _me: str
    _table: TaskTable
    _reservations: Reservations
    _shedder: Shedder

    def on_usage(self, *_: object) -> None:
        """Offers the smallest task that makes enough room, or else the largest."""
        excess, parts = self._reservations.foreseen_excess()
        if not excess or any(local.task.shed for local in self._table):
            return
        movable = [
            (local, part)
            for local in self._table
            if (part := parts[local.task.slot]) > local.group.declared.memory_bytes
            and not self._shedder.obstacle(local)
            and "memory" not in local.group.tolerates
        ]
        if movable:
            local, part = min(movable, key=lambda pair: (pair[1] < excess, abs(pair[1] - excess)))
            why = f"its peak and the others' come in the same hour, and are more than {self._me} has"
            self._shedder.move(local, why, peak_bytes=part)
