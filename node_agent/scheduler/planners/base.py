"""What every mode of work has to decide, and the rules that the modes share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import ClassVar

from fogorch.records.bids import MAX_ANCHORS, Refusal
from fogorch.records.bindings import Binding, Stage, is_bound_to
from fogorch.records.members import Liveness
from fogorch.records.node_view import NodeView, check_facts
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.membership.members import Membership
from node_agent.scheduler.copies import Copy, copies_by_replica
from node_agent.scheduler.exclusions import check_affinity, check_constraints
from node_agent.scheduler.planners.steps import Admit, Advance, Running, Stop, Vacancy, Waiting
from node_agent.store.instances import Instance
from node_agent.task_table.table import LocalTask, TaskTable

OwnView = Callable[[], NodeView]
"""This node as it is at the moment of the call."""

ABSENCES = {
    Liveness.SUSPECT: "is not answering",
    Liveness.AWAY: "has stopped",
    Liveness.LOST: "is down or cut off",
}


class Planner(ABC):
    """Decides about one group of one instance, from what the zone knows. It changes nothing itself."""

    is_auctioned: ClassVar[bool] = True
    is_taken_unasked: ClassVar[bool] = False
    """Whether a node finds its own slots with `take_up`. Otherwise it runs what it is awarded."""
    is_assigned_to_zones: ClassVar[bool] = False
    """Whether the home zone may give its slots to other zones."""
    is_drained: ClassVar[bool] = False
    """Whether its tasks leave a node that is being drained."""
    binds_data: ClassVar[bool] = False
    """Whether a slot's data is bound to a node before the slot is awarded."""

    def __init__(self, instance: Instance, group: Group, membership: Membership) -> None:
        self.instance = instance
        self.group = group
        self._request = instance.request
        self._membership = membership
        self._me, self._zone = membership.me, instance.all.zone

    @property
    def replicas(self) -> int:
        return self.group.replicas

    def zone_of(self, replica: int) -> str:
        return self.instance.slot_assignment(self.group, replica).zone

    def has(self, replica: int) -> bool:
        """Whether the slot is this zone's."""
        return self.zone_of(replica) == self._zone

    def copies(self) -> dict[int, list[Copy]]:
        return copies_by_replica(self.instance.tasks, self.group.name)

    def suitable_nodes(self, among: Collection[str] | None = None) -> dict[str, NodeView]:
        """The nodes of this zone that meet the group's constraints, as far as gossip tells."""
        lists, tasks = self.instance.all.zone_tasks.lists, self.instance.tasks
        return {
            node: NodeView(
                member.facts,
                member.record.capacity,
                lists[node].record.reserved if node in lists else Resources(),
                copies=sum(t.group == self.group.name and not t.stopping for t in tasks.get(node, ())),
            )
            for node, member in self._membership.members.items()
            if (among is None or node in among) and not check_constraints(member.facts, self.group)
        }

    def copies_present(self) -> list[Copy]:
        """Those on the nodes of this zone that are present."""
        copies, present = (copy for each in self.copies().values() for copy in each), self._membership.present
        return [copy for copy in copies if copy.node in present]

    @property
    def is_stuck(self) -> bool:
        """Whether every node of this zone refuses one of its slots."""
        zone_tasks, name = self.instance.all.zone_tasks, self.instance.name
        delays = (delay for node in self._membership.present for delay in zone_tasks.delays(node, name))
        return any(delay.is_refused and delay.group == self.group.name for delay in delays)

    # For the node that runs auctions.

    def is_auctioneer(self, *, is_steward: bool) -> bool:
        return is_steward

    def vacancies(self) -> Iterator[Vacancy]:
        yield from ()

    def offers(self, replicas: Iterable[int], node: str, zone: str) -> Iterator[Binding]:
        """Yields the bindings that must be stored before `node` is awarded these slots."""
        yield from ()

    def awaits_zone(self, replica: int) -> bool:
        """Whether the slot is the home's only because zones have yet to be compared for it."""
        return False

    @property
    def may_leave_zone(self) -> bool:
        """Whether a new slot may go to another zone."""
        return bool(self.instance.all.other_zones)

    def anchors(self) -> tuple[str, ...]:
        """The addresses that it wants to be near. There are none while that is something not yet placed."""
        near, members, present = self.group.near, self._membership.members, self._membership.present
        if not near or near.address:
            return (near.address,) if near else ()
        nodes = [near.node] if near.node in members else []
        if target := self.instance.stack.group_of(near.service):
            nodes = [
                node
                for node, tasks in sorted(self.instance.tasks.items())
                if node in present and any(task.group == target.name and not task.stopping for task in tasks)
            ]
        here, elsewhere = (members[node].record.address for node in nodes), self.instance.assignment.anchors
        far = elsewhere[self.group.name].addresses if self.group.name in elsewhere else ()
        return tuple(dict.fromkeys([*here, *far]))[:MAX_ANCHORS]

    # For a host.

    def check_task(self, local: LocalTask, view: OwnView) -> Stop | None:
        replica = local.task.replica
        if replica >= self.replicas:
            return Stop("scaled down")
        return self._check_node(local, view) or self._check_data(local) or self._check_zone(replica)

    def check_place(self, local: LocalTask, spec: Group, view: NodeView) -> Refusal | None:
        """Checks platforms only for a new spec, since the images that a task has may well run."""
        is_new = spec.revision != local.group.revision
        refusal = check_constraints(view.facts, spec) if is_new else check_facts(view.facts, spec.constraints)
        return refusal or check_affinity(view.groups, spec)

    def take_up(self, table: TaskTable, view: OwnView) -> Iterator[Admit | Advance]:
        """Each step is decided only once the one before it has been carried out."""
        yield from ()

    def is_due(self, local: LocalTask) -> bool:
        """Whether the task is out of date, and its turn in the update has come."""
        return local.task.is_due(self.group.revision)

    def starts_elsewhere(self, local: LocalTask) -> bool:
        """Whether an update leaves the task running until another node has started its successor."""
        return False

    def _check_node(self, local: LocalTask, view: OwnView) -> Stop | None:
        return None

    def _check_data(self, local: LocalTask) -> Stop | None:
        """A task can have data in its present spec, or in the wanted one, whatever the mode is now."""
        held, wanted = self._bindings(local.task.replica, local.group), self._in_force(local.task.replica)
        is_usable = not wanted or any(binding.usable_by(self._me) for binding in wanted)
        if is_usable and is_bound_to(self._me, local.group.claims, held):
            return None
        return Stop("its data is being moved, or is bound to another node")

    def _check_zone(self, replica: int) -> Stop | None:
        if self.has(replica) or self.instance.slot_assignment(self.group, replica).former == self._zone:
            return None
        return Stop(f"it belongs in zone {self.zone_of(replica)} now")

    # For users.

    @abstractmethod
    def status(self) -> Iterator[Running | Waiting]:
        """Describes this zone's slots, and the copies that are still here of other zones' slots."""

    @abstractmethod
    def why_on(self, node: str) -> str:
        """Explains the placement of a copy whose bids cannot be shown."""

    def why_refused(self, node: str, refusal: str) -> str:
        return f"{node} is a node {refusal}"

    def data_node(self, replica: int) -> str:
        return next((binding.node for binding in self._in_force(replica)), "")

    def _slot(self, replica: int) -> Slot:
        return Slot(self.instance.name, self.group.name, replica)

    def _bindings(self, replica: int, spec: Group | None = None) -> list[Binding]:
        return [entry.record for entry in self.instance.bindings_for(spec or self.group, replica)]

    def _in_force(self, replica: int) -> list[Binding]:
        return [binding for binding in self._bindings(replica) if binding.stage is not Stage.RELEASED]

    def _is_lost(self, copy: Copy) -> bool:
        return self._membership.state_of(copy.node) is Liveness.LOST

    def _delay(self, node: str, *, local: bool) -> str:
        """Why the group waits, as that node has published."""
        delays = self.instance.all.zone_tasks.delays(node, self.instance.name)
        return next((d.reason for d in delays if (d.group, d.local) == (self.group.name, local)), "")
