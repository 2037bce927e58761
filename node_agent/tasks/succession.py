"""No change stops the last copy of a service for a successor that has no room.

A change can put a service into another slot: it gains `replicas` and so a group of its own, or the group is
scaled down to replicas that do not run. The task that has the service then stays as it is, until the
successor has started. If no node has room, this one gives the successor that of the old task, in one step,
so that other work cannot take it in between. A successor with new data is first bound to this node for that.

Changes that need each other's ports or names are made in one step too, if they fit together, or not at all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fogorch.records.bindings import is_bound_to
from fogorch.records.tasks import Slot, UpdateStage
from fogorch.spec.stack import Group
from node_agent.scheduler.copies import awaited_successors, container_id, has_taken_over
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Admit
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instance
from node_agent.task_table.table import Allocation, LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.devices import allocate
from node_agent.tasks.swaps import Change, Successor, Swap, possible_swaps

_Devices = dict[Slot, tuple[Allocation, ...]]


@dataclass(eq=False, repr=False)
class Succession:
    _me: str
    _events: EventLog
    _table: TaskTable
    _planners: Planners
    _admission: Admission

    def review(self, instance: Instance) -> set[Slot]:
        """Passes on what room it can. Returns the slots that have to stay as they are."""
        while True:
            kept = [local for local in self._table.of(instance.name) if self._awaited(instance, local)]
            if not self._pass_on(instance, kept):
                break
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

    def _pass_on(self, instance: Instance, kept: Sequence[LocalTask]) -> bool:
        """Makes the first swap that can be made. If there is none, offers the room that new data awaits."""
        changes = [*self._successions(instance, kept), *self._stuck_updates(instance, kept)]
        room_for: dict[Slot, tuple[str, ...]] = {}
        for swap, devices in self._fitting(instance, changes):
            if not (unbound := [change for change in swap.changes if change.needs_binding]):
                self._make(swap, devices)
                return True
            room_for |= {local.task.slot: each.groups_with_data for each in unbound for local in each.old}
        for local in self._table.of(instance.name):
            self._table.annotate(local.task.slot, room_for=room_for.get(local.task.slot, ()))
        return False

    def _successions(self, instance: Instance, kept: Sequence[LocalTask]) -> Iterator[Change]:
        """One for each replica number of which this node may take all the successors."""
        for replica in sorted({local.task.replica for local in kept}):
            old = tuple(local for local in kept if local.task.replica == replica)
            groups = {group.name: group for local in old for group in self._awaited(instance, local)}
            own = filter(None, (self._own_planner(instance, local) for local in old))
            planners = (*own, *(self._planners.of(instance, group) for group in groups.values()))
            found = {planner.group.name: self._successor(planner, replica) for planner in planners}
            if all(found.values()) and not any(map(_is_kept_waiting, old)):
                yield Change(old, tuple(filter(None, found.values())), is_succession=True)

    def _stuck_updates(self, instance: Instance, kept: Sequence[LocalTask]) -> Iterator[Change]:
        """Those whose turn it is, and that this node has refused by themselves."""
        view = partial(self._admission.own_view, instance.name)
        for local in self._table.of(instance.name):
            task = local.task
            if not task.refused_revision or task.stopping or local in kept:
                continue
            planner = self._own_planner(instance, local)
            is_stuck = planner and planner.group.revision == task.refused_revision and planner.is_due(local)
            if planner and is_stuck and not planner.check_task(local, view):
                yield Change((local,), (Successor(task.slot, task.attempt, planner.group),))

    def _fitting(self, instance: Instance, changes: Sequence[Change]) -> Iterator[tuple[Swap, _Devices]]:
        for swap in possible_swaps(changes):
            new = {slot: successor.group for slot, successor in swap.new.items()}
            present = self._admission.own_view(instance.name).accelerators
            devices = allocate(new, present, self._table, swap.old)
            if devices is not None and self._admission.fits_instead(instance.name, swap.old, new):
                yield swap, devices

    def _make(self, swap: Swap, devices: _Devices) -> None:
        old = [local.task.slot for local in swap.old]
        for slot in (slot for slot in old if slot not in swap.new):
            self._table.forget(slot)
        for slot, successor in swap.new.items():
            self._table.take(slot, successor.attempt, successor.group, 0, devices[slot])
            if slot in old:
                self._events.record("updated", f"{slot} changes in place", slot.stack)
            else:
                former = next(change.old[0].task.slot for change in swap.changes if successor in change.new)
                self._events.record("admitted", f"{slot}, in the room of {former}", slot.stack)

    def _successor(self, planner: Planner, replica: int) -> Successor | None:
        """None if this node may not take the group now, or if another node may yet win it."""
        instance, group = planner.instance, planner.group
        if step := self._step(planner, replica):
            is_closed = step.needs_open_node and self._admission.check_open()
            return None if is_closed else Successor(step.slot, step.attempt, group)
        held = self._table.get(Slot(instance.name, group.name, replica))
        if held and not held.task.stopping and replica < planner.replicas and not planner.is_taken_unasked:
            return Successor(held.task.slot, held.task.attempt, group)
        is_promised = any(group.name in local.task.room_for for local in self._table.of(instance.name))
        if not (planner.is_stuck or is_promised):
            return None
        vacant = (
            each
            for each in planner.vacancies()
            if each.only in ("", self._me) and not self._table.get(each.slot)
        )
        vacancy = min(vacant, key=lambda each: each.slot.replica != replica, default=None)
        return Successor(vacancy.slot, vacancy.attempt, group, planner.binds_data) if vacancy else None

    def _step(self, planner: Planner, replica: int) -> Admit | None:
        steps = planner.take_up(self._table, partial(self._admission.own_view, planner.instance.name))
        admits = (step for step in steps if isinstance(step, Admit))
        return next(
            (step for step in admits if step.slot.replica == min(replica, planner.replicas - 1)), None
        )


def _is_kept_waiting(local: LocalTask) -> bool:
    pending = local.task.pending
    return pending is not None and pending.stage in (UpdateStage.OUTSIDE_WINDOW, UpdateStage.HELD)
