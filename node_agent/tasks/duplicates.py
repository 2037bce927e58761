"""Ends the second copy of a slot that a partition, a lost reply or a move has left.

Only a copy's own host stops it, and only after hearing from the better copy's host directly. So gossip that
is out of date cannot stop the last one.
"""

from collections.abc import Callable, Iterator

from fogorch.records.members import Liveness
from fogorch.records.tasks import Slot
from fogorch.rpc import calls
from fogorch.rpc.messages import News, Nothing
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.slots import Copy, makes_way
from node_agent.task_table.table import TaskTable


class Duplicates:
    def __init__(self, knowledge: Knowledge, table: TaskTable, review_again: Callable[[str], None]) -> None:
        self._k = knowledge
        self._table = table
        self._review_again = review_again
        self._confirming: set[tuple[str, str]] = set()
        self._put_off: dict[str, set[str]] = {}
        """For each node that may be gone, the stacks in which it has a better copy."""
        knowledge.membership.on_change.append(self._on_member)
        knowledge.router.add(calls.READ_TASKS, self._on_read_tasks)

    def review(self, stack: str) -> None:
        for _, node in self._beaten(stack):
            if self._k.membership.state_of(node) is not Liveness.ALIVE:
                self._put_off.setdefault(node, set()).add(stack)
            elif (stack, node) not in self._confirming:
                self._confirming.add((stack, node))
                self._k.routines.spawn(self._confirm(stack, node))

    def _on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        for stack in sorted(self._put_off.pop(node, ())):
            self._review_again(stack)

    def _beaten(self, stack: str) -> Iterator[tuple[Slot, str]]:
        """This node's slots that another node fills better, each with that node."""
        k = self._k
        request = k.records.requests[stack].record
        own = {(h.task.group, h.task.replica): h.task for h in self._table.of(stack) if not h.task.stopping}
        for node, tasks in k.records.tasks_of(stack).items():
            for task in tasks if node != k.me else ():
                mine = own.get((task.group, task.replica))
                if (
                    not mine
                    or not (group := request.stack.group(task.group))
                    or group.claims
                    or group.everywhere
                ):
                    continue
                if makes_way(Copy(k.me, mine), Copy(node, task), request, group):
                    yield task.slot, node

    async def _confirm(self, stack: str, node: str) -> None:
        k = self._k
        try:
            news = await k.try_call(node, calls.READ_TASKS, Nothing(), patient=True)
            if news:
                k.records.receive(news.records, node)
            if news and k.records.task_lists[node].signed in news.records:
                for slot in [slot for slot, better in self._beaten(stack) if better == node]:
                    self._table.stop(slot, f"the copy on {node} takes over")
            else:
                await k.clock.sleep(k.timing.retry_s / 4)
        finally:
            self._confirming.discard((stack, node))
            self._review_again(stack)

    async def _on_read_tasks(self, caller: str, _: Nothing) -> News:
        return News((self._k.publisher.publish().signed,))
