"""No change stops the last copy of a service for a successor that has no room.

A change can put a service into another slot: it gains `replicas` and so a group of its own, or the group is
scaled down to replicas that do not run. The task that has the service then stays as it is, until the
successor has started. If no node has room, this one gives the successor that of the old task, in one step,
so that other work cannot take it in between. A successor with new data is first bound to this node for that.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations
from typing import NamedTuple

from fogorch.records.bids import BidRequest
from fogorch.records.bindings import is_bound_to
from fogorch.records.tasks import Slot
from fogorch.spec.stack import Group
from node_agent.scheduler.copies import awaited_successors, container_id, has_taken_over
from node_agent.scheduler.exclusions import check_affinity, check_constraints
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Admit
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instance
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.devices import allocate
from node_agent.tasks.obstacles import Obstacles


class _Successor(NamedTuple):
    """One that `needs_binding` has data that its binder has yet to give to this node."""

    slot: Slot
    attempt: int
    group: Group
    needs_binding: bool = False


@dataclass(eq=False, repr=False)
class Succession:
    _me: str
    _events: EventLog
    _table: TaskTable
    _planners: Planners
    _obstacles: Obstacles
    _admission: Admission

    def review(self, instance: Instance) -> set[Slot]:
        """Passes on what room it can. Returns the slots that have to stay as they are."""
        awaiting = []
        for local in self._table.of(instance.name):
            if groups := self._awaited(instance, local):
                awaiting.append((local, groups))
            else:
                self._table.annotate(local.task.slot, room_for=())
        kept = [local for old in _batches(awaiting) if not self._pass_on(instance, old) for local in old]
        for task in (local.task for local in kept if not self._own_planner(instance, local)):
            self._table.annotate(task.slot, yields=True)
        tasks = [local.task for local in self._table.of(instance.name)]
        waiting = (Slot(task.stack, name, task.replica) for task in tasks for name in task.room_for)
        return {*(local.task.slot for local in kept), *waiting}

    def _awaited(self, instance: Instance, local: LocalTask) -> list[Group]:
        """The groups that are to take over a service of this task, and have yet to do so."""
        task = local.task
        is_current = (own := self._own_planner(instance, local)) and own.group.revision == task.revision
        if is_current or task.stopping:
            return []
        bindings = [entry.record for entry in instance.bindings_for(local.group, task.replica)]
        if not is_bound_to(self._me, local.group.claims, bindings):
            return []  # Its data is being moved.
        here = [held.task for held in self._table.of(instance.name)]
        if not (own_node := awaited_successors(task, instance.stack, here)):
            return []
        planners = (self._planners.of(instance, group) for group in own_node.values())
        others = (
            copy.task for planner in planners for copy in planner.copies_present() if copy.node != self._me
        )
        started = [other for other in others if has_taken_over(other, instance.stack)]
        anywhere = awaited_successors(task, instance.stack, [*here, *started])
        superseded = instance.assignment.superseded
        groups = [group for name, group in anywhere.items() if container_id(name, task) not in superseded]
        # The copy of a global service on another node is no successor to one that belongs on this node.
        groups += [
            group
            for group in own_node.values()
            if self._step(self._planners.of(instance, group), task.replica)
        ]
        return list({group.name: group for group in groups}.values())

    def _own_planner(self, instance: Instance, local: LocalTask) -> Planner | None:
        """None if the stack no longer has the task's slot."""
        planner = (group := instance.stack.group(local.task.group)) and self._planners.of(instance, group)
        return planner if planner and local.task.replica < planner.replicas else None

    def _pass_on(self, instance: Instance, old: Sequence[LocalTask]) -> bool:
        """Returns whether the old tasks are done with, or may stop."""
        own = [(self._own_planner(instance, local), local) for local in old]
        awaited = [(self._planners.of(instance, g), t) for t in old for g in self._awaited(instance, t)]
        found = [self._successor(each, local.task.replica) for each, local in (*own, *awaited) if each]
        new = list({successor.slot: successor for successor in found if successor}.values())
        is_whole = bool(awaited) and all(found)
        stuck = self._partners(instance, new, old) if is_whole else {}
        with self._admission.swapping(stuck, leaving=[local.task.slot for local in old]) as partners:
            fits = is_whole and self._fit(instance.name, new, old)
        is_unbound = fits and any(successor.needs_binding for successor in new)
        room_for = tuple(each.group.name for each in new if is_unbound and each.group.claims)
        for local in old:
            self._table.annotate(local.task.slot, room_for=room_for)
        if is_unbound or not fits:
            return not awaited
        for local in (local for local in old if local.task.slot not in {each.slot for each in new}):
            self._table.forget(local.task.slot)
        for slot, attempt, group, _ in new:
            held = self._table.get(slot) or old[0]
            devices = allocate(group, self._admission.own_view(slot.stack).accelerators, self._table, held)
            if devices is not None:
                self._table.take(slot, attempt, group, 0, devices)
                self._events.record("admitted", f"{slot}, in the room of {held.task.slot}", slot.stack)
        self._admission.swap(partners)
        return True

    def _partners(
        self, instance: Instance, new: Collection[_Successor], old: Sequence[LocalTask]
    ) -> dict[Slot, Group]:
        """The stuck updates that could run beside the successors. They may hold a port that those need."""
        return {
            slot: group
            for slot, group in self._admission.stuck_updates(instance.stack).items()
            if all(slot != local.task.slot for local in old)
            and not any(group.clashes_with(successor.group) for successor in new)
        }

    def _successor(self, planner: Planner, replica: int) -> _Successor | None:
        """None if this node may not take the group now, or if another node may yet win it."""
        instance, group = planner.instance, planner.group
        if step := self._step(planner, replica):
            is_closed = step.needs_open_node and self._admission.check_open()
            return None if is_closed else _Successor(step.slot, step.attempt, group)
        held = self._table.get(Slot(instance.name, group.name, replica))
        if held and not held.task.stopping and replica < planner.replicas and not planner.is_taken_unasked:
            return _Successor(held.task.slot, held.task.attempt, group)
        is_promised = any(group.name in local.task.room_for for local in self._table.of(instance.name))
        if not (planner.is_stuck or is_promised):
            return None
        vacant = (
            each
            for each in planner.vacancies()
            if each.only in ("", self._me) and not self._table.get(each.slot)
        )
        vacancy = min(vacant, key=lambda each: each.slot.replica != replica, default=None)
        return _Successor(vacancy.slot, vacancy.attempt, group, planner.binds_data) if vacancy else None

    def _step(self, planner: Planner, replica: int) -> Admit | None:
        steps = planner.take_up(self._table, partial(self._admission.own_view, planner.instance.name))
        admits = (step for step in steps if isinstance(step, Admit))
        return next(
            (step for step in admits if step.slot.replica == min(replica, planner.replicas - 1)), None
        )

    def _fit(self, stack: str, new: Collection[_Successor], old: Sequence[LocalTask]) -> bool:
        """Judges them as an update of one old task. What is unchanged in the others has its room."""
        groups, facts = [successor.group for successor in new], self._admission.own_view(stack).facts
        if any(check_constraints(facts, g) or self._obstacles.check(BidRequest(stack, g)) for g in groups):
            return False
        if any(one.clashes_with(other) for one, other in combinations(groups, 2)):
            return False
        staying = {local.task.group for local in self._table.of(stack) if local not in old}
        if any(check_affinity({*staying, *(each.name for each in groups)}, group) for group in groups):
            return False
        volumes = tuple({volume.key: volume for group in groups for volume in group.volumes}.values())
        for local in old:
            counted = [service for other in old if other is not local for service in other.group.services]
            services = tuple(s for group in groups for s in group.services if s not in counted)
            if not services:
                return True
            together = Group(local.group.name, services, volumes=volumes)
            if self._admission.bid(BidRequest(stack, together), local, has_choice=False).scores:
                return True
        return False


def _batches(awaiting: Sequence[tuple[LocalTask, Sequence[Group]]]) -> list[list[LocalTask]]:
    """Old tasks pass on their room together if they share a replica number, or need each other's ports."""
    batch_of = {local.task.replica: local.task.replica for local, _ in awaiting}
    for (one, successors), (other, _) in permutations(awaiting, 2):
        if any(group.clashes_with(other.group) for group in successors):
            first, second = sorted((batch_of[one.task.replica], batch_of[other.task.replica]))
            batch_of = {replica: first if batch == second else batch for replica, batch in batch_of.items()}
    return [
        [local for local, _ in awaiting if batch_of[local.task.replica] == batch]
        for batch in sorted({*batch_of.values()})
    ]
