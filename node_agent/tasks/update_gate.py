"""A host's part in an update: it says when an outdated task may change, and publishes what it waits for.

A task runs on in its old spec until the new one has been fetched, the window is open, no container holds it
and a steward has given it a turn. The host asks for a turn with a ticket, and throws that away whenever it
stops being ready. So no copy changes on a turn that was meant for another moment, however late it comes.
"""

from dataclasses import dataclass, replace
from random import Random

from fogorch.records.bids import BidRequest
from fogorch.records.rollouts import Direction, Turn
from fogorch.records.tasks import PendingUpdate, Slot, State, UpdateStage
from fogorch.spec.stack import Group
from node_agent.clock import Clock
from node_agent.runtime.engine import Engine
from node_agent.runtime.launches import keys_of
from node_agent.store.instances import Instance
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.holds import Holds
from node_agent.tasks.lifecycle import FAILED_SUPPLIES_THAT_STALL, STARTS_BEFORE_GIVING_UP
from node_agent.tasks.prefetch import Prefetcher

_POLLED = (UpdateStage.OUTSIDE_WINDOW, UpdateStage.HELD, UpdateStage.REFUSED)


@dataclass(eq=False, repr=False)
class UpdateGate:
    _clock: Clock
    _rng: Random
    _engine: Engine
    _table: TaskTable
    _admission: Admission
    _prefetcher: Prefetcher
    _holds: Holds

    def __post_init__(self) -> None:
        self._held: set[Slot] = set()

    async def review(self, instance: Instance) -> bool:
        """Returns whether a task waits for something of which no news will come."""
        for local in self._table.of(instance.name):
            slot = local.task.slot
            holder = await self._holds.holder(local) if self._is_outdated(instance, local) else ""
            (self._held.add if holder else self._held.discard)(slot)
            if now := self._table.get(slot):
                pending = self._pending(instance, now, holder) if self._is_outdated(instance, now) else None
                self._table.annotate(slot, pending=pending)
                if pending and pending.stage is UpdateStage.HELD:
                    self._holds.note_wait(slot, holder)
        waiting = [pending for local in self._table.of(instance.name) if (pending := local.task.pending)]
        self._prefetcher.keep_only(instance.name, {pending.revision for pending in waiting})
        return any(pending.stage in _POLLED for pending in waiting)

    def take(self, turn: Turn) -> None:
        slot = Slot(turn.stack, turn.group, turn.replica)
        pending = local.task.pending if (local := self._table.get(slot)) else None
        if pending and (pending.stage, pending.ticket) == (UpdateStage.READY, turn.ticket):
            self._table.annotate(slot, pending=replace(pending, stage=UpdateStage.DUE))

    def keeps_out(self, instance: Instance, group: Group) -> bool:
        """A host that has missed the window starts a new global service together with the other changes."""
        request, tasks = instance.request, self._table.of(instance.name)
        is_here = any(local.task.group == group.name for local in tasks)
        if group.everywhere and group.name in request.added_at and not is_here:
            behind = (
                (local, instance.stack.group(local.task.group)) for local in tasks if local.task.pending
            )
            if any(self._is_outside_window(instance, local, wanted) for local, wanted in behind):
                return True
        return request.awaits_window(group.name, self._clock.wall(), self._clock.timezone)

    def trouble(self, instance: Instance, local: LocalTask) -> str:
        """Why another node should run the new spec in its place.

        Until the update is over only the first replica tries that, or a bad version could replace them all.
        """
        pending, group = local.task.pending, instance.stack.group(local.task.group)
        if not pending or not group:
            return ""
        if pending.stage is UpdateStage.REFUSED:
            return f"the update cannot run on a node {pending.detail}"
        update = instance.update_of(group.name)
        may_leave = update.is_over or (update.is_moving and not local.task.replica)
        is_fetching = pending.stage in (UpdateStage.FETCHING, UpdateStage.UNSUPPLIED)
        is_waiting = local.task.slot in self._held or self._is_outside_window(instance, local, group)
        if is_fetching and may_leave and not is_waiting:
            fetch = self._prefetcher.fetch(local, group)
            return f"cannot fetch {fetch.service}" if fetch.failures >= STARTS_BEFORE_GIVING_UP else ""
        return ""

    def _is_outdated(self, instance: Instance, local: LocalTask) -> bool:
        """One that has gone back from the wanted spec is as far as it will get."""
        task, group = local.task, instance.stack.group(local.task.group)
        if task.stopping or instance.request.deleted or instance.request.failure_of(task):
            return False
        return not group or group.revision != task.revision

    def _pending(self, instance: Instance, local: LocalTask, holder: str) -> PendingUpdate:
        task, group = local.task, instance.stack.group(local.task.group)
        due = PendingUpdate(group.revision if group else "", UpdateStage.DUE)
        last = task.pending if task.pending and task.pending.revision == due.revision else None
        is_paused = instance.update_of(task.group).direction is Direction.PAUSED
        if last and last.stage is UpdateStage.DUE and task.yields and not is_paused:
            return last  # Its successor is on its way.
        paced = (
            group if group and _needs_turn(instance, local, group) and not self._never_ran(local) else None
        )
        if paced and self._admission.meets_constraints(paced):
            if not (fetch := self._prefetcher.fetch(local, paced)).is_done:
                has_stalled = fetch.failures >= FAILED_SUPPLIES_THAT_STALL
                stage = UpdateStage.UNSUPPLIED if has_stalled else UpdateStage.FETCHING
                return replace(due, stage=stage, service=fetch.service, detail=fetch.detail)
            due = replace(due, is_fetched=True)
        if self._is_outside_window(instance, local, group):
            return replace(due, stage=UpdateStage.OUTSIDE_WINDOW)
        if (
            holder
            and self._interrupts(local, group)
            and not (_is_rescue(instance, local) or self._is_taken_over(local))
        ):
            return replace(due, stage=UpdateStage.HELD, service=holder)
        if not paced:
            return due
        ticket = last.ticket if last else 0
        has_turn = ticket and last and last.stage is UpdateStage.DUE and not is_paused
        if task.refused_revision == paced.revision and not (
            has_turn and self._awaits_sibling(instance, local, paced)
        ):
            bid = self._admission.bid(BidRequest(task.stack, paced), local, has_choice=False)
            if bid.refusal and not bid.scores:
                return replace(due, stage=UpdateStage.REFUSED, detail=bid.refusal.reason)
            self._table.annotate(task.slot, refused_revision="")
        stage = UpdateStage.DUE if has_turn else UpdateStage.READY
        return replace(due, stage=stage, ticket=ticket or 1 + self._rng.getrandbits(63))

    def _is_outside_window(self, instance: Instance, local: LocalTask, group: Group | None) -> bool:
        window, wall = instance.stack.window, self._clock.wall()
        if not window or instance.request.is_urgent(local.task.group) or not self._interrupts(local, group):
            return False
        return window.next_open(wall, self._clock.timezone) > wall and not _is_rescue(instance, local)

    def _never_ran(self, local: LocalTask) -> bool:
        """One that could not even be made is like a new task, which takes the wanted spec at once."""
        task, containers = local.task, self._engine.survey.containers
        is_failing = any(status.state is State.RESTARTING for status in task.services)
        is_made = any(key in containers for key in keys_of(task.slot, local.group))
        return is_failing and not (is_made or local.fallback or local.has_data)

    def _interrupts(self, local: LocalTask, group: Group | None) -> bool:
        """Whether the change stops a container, or may send it elsewhere."""
        if not group or (group.constraints, group.volumes) != (local.group.constraints, local.group.volumes):
            return True
        return not local.group.container_revisions <= group.container_revisions

    def _is_taken_over(self, local: LocalTask) -> bool:
        """Whether a task in another slot has one of its services, so that only one of the two can go on."""
        task, names = local.task, {service.name for service in local.group.services}
        others = (t for t in self._siblings(local) if t.task.replica == task.replica and not t.task.stopping)
        return any(service.name in names for other in others for service in other.group.services)

    def _awaits_sibling(self, instance: Instance, local: LocalTask, group: Group) -> bool:
        """One that takes a port or a name from another group keeps its turn, to follow that at once."""
        others = (t.group for t in self._siblings(local) if t.task.group != group.name)
        successors = (instance.stack.group(other.name) for other in others if group.clashes_with(other))
        return any(not (wanted and group.clashes_with(wanted)) for wanted in successors)

    def _siblings(self, local: LocalTask) -> list[LocalTask]:
        return [other for other in self._table.of(local.task.stack) if other.task.slot != local.task.slot]


def _needs_turn(instance: Instance, local: LocalTask, group: Group) -> bool:
    """A host may have missed versions, so it goes by its own spec as well as by what the request says."""
    old, stack = local.group, instance.stack
    has_moved = any(stack.group_of(service.name) not in (None, group) for service in old.services)
    if has_moved or old.everywhere != group.everywhere or all(each.is_job for each in group.services):
        return False
    if group.name in instance.request.unpaced:
        has_same_parts = [s.name for s in old.services] == [s.name for s in group.services]
        return local.task.is_healthy and has_same_parts and old.ports == group.ports
    return not _is_rescue(instance, local)


def _is_rescue(instance: Instance, local: LocalTask) -> bool:
    """There is nothing to lose where the version that is being rolled back serves nobody."""
    return instance.is_reverted(local.task) and not local.task.is_healthy
