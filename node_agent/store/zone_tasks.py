"""The tasks of the zone's nodes, as each node last published them."""

from collections.abc import Iterable, Mapping

from fogorch.records.tasks import Delay, Task, TaskList
from fogorch.security.signing import Verified
from fogorch.spec.ranking import rank


class ZoneTasks:
    def __init__(self) -> None:
        self.lists: dict[str, Verified[TaskList]] = {}
        """By node."""
        self._by_stack: dict[str, dict[str, list[Task]]] = {}

    def of(self, stack: str) -> Mapping[str, list[Task]]:
        """Returns the stack's tasks, by node."""
        return self._by_stack.get(stack, {})

    def stuck_groups(self, stack: str, present: Iterable[str]) -> tuple[str, ...]:
        """Returns the groups with a slot that every node refuses, according to the stack's steward."""
        return tuple(delay.group for delay in self.delays(rank(stack, present)[0], stack) if delay.is_refused)

    def delays(self, node: str, stack: str) -> list[Delay]:
        published = self.lists.get(node)
        return [delay for delay in published.record.delays if delay.stack == stack] if published else []

    def index(self, new: Verified[TaskList]) -> None:
        node, old = new.record.node, self.lists.get(new.record.node)
        self.lists[node] = new
        for task in old.record.tasks if old else ():
            self._by_stack.get(task.stack, {}).pop(node, None)
            if not self._by_stack.get(task.stack):
                self._by_stack.pop(task.stack, None)
        for task in new.record.tasks:
            self._by_stack.setdefault(task.stack, {}).setdefault(node, []).append(task)


def stacks_changed(old: Verified[TaskList] | None, new: Verified[TaskList]) -> list[str]:
    """Returns the stacks of the tasks that are in only one of a host's two lists."""
    # Decoding shares equal tasks, so most are matched by identity, which is much faster than hashing them.
    removed = {id(task): task for task in old.record.tasks} if old else {}
    added = [task for task in new.record.tasks if not removed.pop(id(task), None)]
    same = {*removed.values()}.intersection(added) if removed else ()
    changed = (task for task in (*added, *removed.values()) if not same or task not in same)
    return list(dict.fromkeys(task.stack for task in changed))
