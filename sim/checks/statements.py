"""What nodes have signed about their own work. It is evidence against them, and no source of expectations."""

from collections import defaultdict

from fogorch.records.tasks import TaskList
from fogorch.spec.resources import Resources
from sim.world import World


class Statements:
    def __init__(self, world: World) -> None:
        self.reserved: dict[str, Resources] = defaultdict(Resources)
        world.trust.on_sign += (self._note,)

    def _note(self, record: object, author: str) -> None:
        if isinstance(record, TaskList):
            self.reserved[author] = record.reserved
