"""What nodes have signed about their own work. It is evidence against them, and no source of expectations."""

import math
from collections import defaultdict

from fogorch.records.tasks import TaskList, UpdateStage
from fogorch.spec.resources import Resources
from sim.world import World

_WAITS = (UpdateStage.HELD, UpdateStage.OUTSIDE_WINDOW, UpdateStage.REFUSED)


class Statements:
    def __init__(self, world: World) -> None:
        self.reserved: dict[str, Resources] = defaultdict(Resources)
        self.waited_at: dict[str, float] = defaultdict(lambda: -math.inf)
        """When each node last said that an update waits there for something other than its turn."""
        self._world = world
        world.trust.on_sign += (self._note,)

    def _note(self, record: object, author: str) -> None:
        if isinstance(record, TaskList):
            self.reserved[author] = record.reserved
            if any(task.pending and task.pending.stage in _WAITS for task in record.tasks):
                self.waited_at[author] = self._world.now
