"""One copy on each node that suits it. There is no auction: each node decides for itself."""

from collections.abc import Iterator

from fogorch.records.members import Liveness
from fogorch.records.node_view import NodeView
from fogorch.rpc.relaying import NOWHERE
from node_agent.scheduler.exclusions import check_global
from node_agent.scheduler.planners.base import OwnView, Planner
from node_agent.scheduler.planners.steps import Admit, Running, Stop, Waiting
from node_agent.task_table.table import LocalTask, TaskTable


class GlobalPlanner(Planner):
    is_auctioned = False
    is_taken_unasked = True

    @property
    def replicas(self) -> int:
        return 1

    def has(self, replica: int) -> bool:
        return self.instance.takes_part

    def suits(self, node: str) -> bool:
        """Whether the group belongs on that node, as far as gossip tells."""
        member, published = self._membership.members[node], self.instance.all.zone_tasks.lists.get(node)
        view = NodeView(
            member.facts,
            member.record.capacity,
            taints=published.record.taints if published else (),
            groups=frozenset(task.group for task in self.instance.tasks.get(node, ()) if not task.stopping),
            accelerators=member.record.accelerators,
        )
        return not check_global(view, self.group)

    def take_up(self, table: TaskTable, view: OwnView) -> Iterator[Admit]:
        if not self.instance.takes_part:
            return
        local = table.get(self._slot(0))
        if self.is_due(local) if local and not local.task.stopping else not check_global(view(), self.group):
            yield Admit(self._slot(0))

    def status(self) -> Iterator[Running | Waiting]:
        if not self.instance.takes_part:
            return
        copies, state_of = {copy.node: copy for copy in self.copies().get(0, ())}, self._membership.state_of
        suited = {n for n in self._membership.members if state_of(n) is not Liveness.LOST and self.suits(n)}
        for node in sorted({*suited, *copies}):
            copy = copies.get(node)
            is_current = bool(copy and not copy.task.stopping and copy.task.revision == self.group.revision)
            # A lost node may well run on, and nothing replaces its copy. So it counts while it is behind.
            if copy and not (self._is_lost(copy) and (is_current or copy.task.stopping)):
                yield Running(copy, is_current)
            is_queued = copy and not copy.task.stopping and copy.task.refused_revision != self.group.revision
            if node in suited and not is_current and not is_queued and state_of(node) is Liveness.ALIVE:
                yield Waiting(self._slot(0), self._delay(node, local=True), node)
        if not suited and self.instance.is_home:
            yield Waiting(self._slot(0), NOWHERE)

    def why_on(self, node: str) -> str:
        return f"runs on {node}, as on every node that meets its constraints"

    def _check_node(self, local: LocalTask, view: OwnView) -> Stop | None:
        """New constraints count only from the copy's turn in the update."""
        refusal = self.check_place(local, self.group if self.is_due(local) else local.group, view())
        return Stop(f"this is a node {refusal}") if refusal else None
