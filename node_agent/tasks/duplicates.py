"""Ends the second copy of a slot that a partition, a lost reply or a move has left.

Only a copy's own host stops it, and only after hearing from the better copy's host directly. So gossip that
is out of date cannot stop the last one.

Of two sound copies the older stays, unless its host is flapping: it would be replaced again at the next cut.
If both hosts are, as in a zone of two, both copies run until one is steady.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fogorch.records.members import Liveness
from fogorch.records.taints import FLAPPING
from fogorch.records.tasks import Slot, TaskList
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from node_agent.clock import sleep
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.scheduler.copies import Copy, is_leaving, makes_way
from node_agent.scheduler.planners import mode_of
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.instances import Instance, Instances
from node_agent.store.records import RecordStore
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import TaskTable
from node_agent.transport.peers import Peers


@dataclass(eq=False, repr=False)
class Duplicates:
    _me: str
    _timing: Timing
    _routines: Routines
    _records: RecordStore
    _instances: Instances
    _membership: Membership
    _peers: Peers
    _publisher: StatusPublisher
    _table: TaskTable

    def __post_init__(self) -> None:
        self.review_due: Signal[[str]] = Signal()
        """With the stack whose copies need another look."""
        self._confirming: set[tuple[str, str]] = set()
        self._postponed: dict[str, set[str]] = {}
        """For each node that may be gone, the stacks in which it has a better copy."""

    def review(self, stack: str) -> None:
        for _, node in self._superseded(stack):
            if not self._membership.is_alive(node):
                self._postponed.setdefault(node, set()).add(stack)
            elif (stack, node) not in self._confirming:
                self._confirming.add((stack, node))
                self._routines.spawn(self._confirm(stack, node))

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        for stack in sorted(self._postponed.pop(node, ())):
            self.review_due.emit(stack)

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if _is_flapping(old) != _is_flapping(new):
            for stack in dict.fromkeys(task.stack for task in new.record.tasks if self._table.of(task.stack)):
                self.review_due.emit(stack)

    async def on_read_tasks(self, caller: str, _: Nothing) -> News:
        return News((self._publisher.publish().signed,))

    def _superseded(self, stack: str) -> Iterator[tuple[Slot, str]]:
        """Yields each of this node's slots that another node fills better, with that node."""
        instance = self._instances[stack]
        held = (local.task for local in self._table.of(stack))
        own = {(task.group, task.replica): task for task in held if not task.stopping}
        for node, tasks in instance.tasks.items():
            for task in tasks if own and node != self._me else ():
                mine = own.get((task.group, task.replica))
                if mine and (group := instance.stack.group(task.group)):
                    is_worse = self._makes_way(Copy(self._me, mine), Copy(node, task), instance, group)
                    if is_worse and not mode_of(group).is_taken_unasked:
                        yield task.slot, node

    def _makes_way(self, mine: Copy, other: Copy, instance: Instance, group: Group) -> bool:
        request, lists = instance.request, self._instances.zone_tasks.lists
        is_mine_flapping, is_other_flapping = (_is_flapping(lists.get(copy.node)) for copy in (mine, other))
        if (is_mine_flapping or is_other_flapping) and all(
            task.is_healthy
            and task.revision == group.revision
            and not (task.stopping or task.keeps_data or is_leaving(task, request))
            for task in (mine.task, other.task)
        ):
            return not is_other_flapping
        return makes_way(mine, other, request, group, instance.update_of(group.name))

    async def _confirm(self, stack: str, node: str) -> None:
        try:
            news = await self._peers.try_call(node, calls.READ_TASKS, Nothing(), patient=True)
            if news:
                self._records.receive(news.records, node)
            if news and self._instances.zone_tasks.lists[node].signed in news.records:
                for slot in [slot for slot, better in self._superseded(stack) if better == node]:
                    self._table.stop(slot, f"the copy on {node} takes over")
            else:
                await sleep(self._timing.retry_s / 4)
        finally:
            self._confirming.discard((stack, node))
            self.review_due.emit(stack)


def _is_flapping(tasks: Verified[TaskList] | None) -> bool:
    return tasks is not None and any(taint.name == FLAPPING for taint in tasks.record.taints)
