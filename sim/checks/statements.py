"""What nodes have signed about their own work. It is evidence against them, and no source of expectations."""

from collections import defaultdict
from typing import NamedTuple

from fogorch.records.rollouts import GroupUpdate, Rollout
from fogorch.records.tasks import TaskList
from fogorch.spec.resources import Resources
from sim.checks.users import Version
from sim.world import World


class Decision(NamedTuple):
    at: float
    steward: str
    digest: int
    update: GroupUpdate


class Statements:
    def __init__(self, world: World) -> None:
        self.reserved: dict[str, Resources] = defaultdict(Resources)
        self.refused: set[tuple[str, str]] = set()
        """Each node with each revision that it has said that it could not change to."""
        self._decisions: dict[tuple[str, str], list[Decision]] = defaultdict(list)
        self._world = world
        world.trust.on_sign += (self._note,)

    def decisions(self, version: Version, group: str) -> list[Decision]:
        """Returns the decisions about the group's updates since the version was sent, oldest first."""
        return [each for each in self._decisions[version.stack.name, group] if each.at >= version.sent_at]

    def _note(self, record: object, author: str) -> None:
        if isinstance(record, TaskList):
            self.reserved[author] = record.reserved
            self.refused.update(
                (author, task.refused_revision) for task in record.tasks if task.refused_revision
            )
        elif isinstance(record, Rollout):
            for update in record.updates:
                decision = Decision(self._world.now, author, record.digest, update)
                self._decisions[record.stack, update.group].append(decision)
