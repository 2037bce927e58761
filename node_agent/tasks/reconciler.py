"""Keeps this node's tasks in line with the users' requests, by carrying out what the planners decide."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from fogorch.errors import StoreError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bids import Refusal, SlotAward
from fogorch.records.bindings import Binding, Stage
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout, Turn
from fogorch.records.tasks import Delay, Slot, TaskList, UpdateStage
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from fogorch.spec.versions import PROTOCOL
from fogorch.spec.windows import waits_for
from node_agent.clock import Wakeup
from node_agent.scheduler.planners import Planners, mode_of
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.stateful import handovers
from node_agent.scheduler.planners.steps import Admit, Advance, Stop
from node_agent.settings import Timing
from node_agent.store.instances import Instance, Instances
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import stacks_changed
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.duplicates import Duplicates
from node_agent.tasks.succession import Succession
from node_agent.tasks.trials import Trials
from node_agent.tasks.update_gate import UpdateGate
from node_agent.volumes.manager import VolumeManager


@dataclass(eq=False, repr=False)
class TaskReconciler:
    """A change only marks its instance. One loop then reviews the marked ones."""

    _me: str
    _timing: Timing
    _buffer: WriteBuffer
    _records: RecordStore
    _instances: Instances
    _publisher: StatusPublisher
    _table: TaskTable
    _planners: Planners
    _admission: Admission
    _volumes: VolumeManager
    _duplicates: Duplicates
    _succession: Succession
    _gate: UpdateGate
    _trials: Trials

    def __post_init__(self) -> None:
        self._lock = asyncio.Lock()
        """Nothing may admit a binding whose release is on its way to the disk."""
        self._wakeup = Wakeup()
        self._marked = dict.fromkeys(self._instances)
        self._blocked: dict[str, None] = {}

    async def run(self) -> None:
        while True:
            while self._marked:
                name = next(iter(self._marked))
                del self._marked[name]
                await self.review(name, {})
            await (self._wakeup.wait_for(2 * self._timing.retry_s) if self._blocked else self._wakeup.wait())
            self._marked |= self._blocked

    def mark(self, name: str) -> None:
        if name in self._instances:
            self._marked[name] = None
            self._wakeup.set()

    def mark_all(self) -> None:
        for name in self._instances:
            self.mark(name)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        instance = self._instances[new.record.stack.name]
        if instance.request.deleted and not self._buffer.has_gaps:
            # At once, or a task that was admitted while this was being stored would follow it to the disk.
            for local in self._table.of(instance.name):
                self._reconcile_task(local, instance)
        is_unasked = any(mode_of(group).is_taken_unasked for group in instance.stack.groups)
        if old or is_unasked or self._table.of(instance.name):
            self.mark(instance.name)

    def on_binding(self, old: Verified[Binding] | None, new: Verified[Binding]) -> None:
        if self._me in (new.record.node, new.record.previous) or self._table.of(new.record.stack):
            self.mark(new.record.stack)

    def on_decision(self, old: object, new: Verified[ZoneAssignment | Rollout]) -> None:
        if instance := self._instances.get(new.record.stack):
            self._mark_if_own(instance)

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if old and new.record.node == self._me and old.record.taints != new.record.taints:
            self._mark_if_own(*self._instances.values())
        for name in stacks_changed(old, new):
            if new.record.node == self._me or self._me in self._instances.zone_tasks.of(name):
                self.mark(name)

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if node == self._me:
            self._mark_if_own(*self._instances.values())
        elif state is Liveness.ALIVE and before in (Liveness.LOST, Liveness.AWAY):
            for local in self._table:
                self.mark(local.task.stack)

    async def take_turn(self, turn: Turn) -> None:
        if turn.stack in self._instances:
            async with self._lock:
                self._gate.take(turn)
                await self._buffer.try_flush()  # A host whose disk has filled up then refuses the change.
            await self.review(turn.stack, {})

    async def review(self, name: str, awards: Mapping[Slot, SlotAward]) -> None:
        if self._buffer.has_gaps or self._instances[name].request.protocol > PROTOCOL:
            return None
        async with self._lock:
            instance = self._instances[name]
            is_waiting = await self._trials.review(instance) | await self._gate.review(instance)
            if not instance.is_current:
                return self.mark(name)
            kept = set() if self._volumes.awaits_purge(name) else self._succession.review(instance)
            for local in self._table.of(name):
                is_waiting |= local.task.slot in kept or not self._reconcile_task(local, instance)
            self._duplicates.review(name)
            delays = {delay.group: delay for delay in self._refused_updates(instance)}
            try:
                await self._take_up(instance, kept, awards, delays)
            except StoreError:
                is_waiting = True
            self._publisher.set_delays(name, list(delays.values()), local=True)
            if delays or is_waiting or any(local.task.stopping for local in self._table.of(name)):
                if name not in self._blocked:
                    self._wakeup.set()
                self._blocked[name] = None
            else:
                self._blocked.pop(name, None)
        return None

    async def _take_up(
        self, instance: Instance, kept: set[Slot], awards: Mapping[Slot, SlotAward], delays: dict[str, Delay]
    ) -> None:
        """Takes the slots that need no award, and adds to `delays` why it cannot."""
        name, view = instance.name, partial(self._admission.own_view, instance.name)
        planners = (self._planners.of(instance, group) for group in instance.stack.groups)
        # Work without an auction goes first, since it waits for no disk.
        for planner in sorted(planners, key=lambda planner: planner.is_auctioned):
            group = planner.group
            for step in planner.take_up(self._table, view):
                if isinstance(step, Admit) and step.slot in kept:
                    continue
                if isinstance(step, Admit) and self._gate.keeps_out(instance, group):
                    delays[group.name] = Delay(name, group.name, True, waits_for(instance.stack.window))
                elif refusal := await self._carry_out(step, group, awards):
                    reason = planner.why_refused(self._me, refusal.reason)
                    delays[group.name] = Delay(name, group.name, True, reason)
        for step in handovers(instance, self._table, self._me):
            await self._advance(step)

    def _refused_updates(self, instance: Instance) -> Iterator[Delay]:
        """Yields why slots wait that no other node can take."""
        for task in (local.task for local in self._table.of(instance.name)):
            group, pending = instance.stack.group(task.group), task.pending
            if group and pending and pending.stage is UpdateStage.REFUSED and mode_of(group).is_taken_unasked:
                reason = self._planners.of(instance, group).why_refused(self._me, pending.detail)
                yield Delay(instance.name, group.name, True, reason)

    def _mark_if_own(self, *instances: Instance) -> None:
        """Marks the instances that have a task here, or could get one without an auction."""
        for instance in instances:
            is_auctioned = all(mode_of(group).is_auctioned for group in instance.stack.groups)
            if self._table.of(instance.name) or not is_auctioned:
                self.mark(instance.name)

    def _reconcile_task(self, local: LocalTask, instance: Instance) -> bool:
        """Stops or updates a task as the request demands. False if its new spec does not fit here."""
        slot, group = local.task.slot, instance.stack.group(local.task.group)
        if local.task.stopping:
            return True
        if not group:
            if instance.request.deleted:
                self._table.stop(slot, "the stack was removed")
            elif local.task.is_due("") or self._volumes.awaits_purge(slot.stack):
                self._table.stop(slot, "it is no longer in the stack")
            return True
        planner, view = self._planners.of(instance, group), partial(self._admission.own_view, slot.stack)
        is_purged = self._volumes.awaits_purge(slot.stack)
        if stop := Stop("its data is to be deleted") if is_purged else planner.check_task(local, view):
            self._table.stop(slot, stop.reason)
            return True
        if planner.is_taken_unasked:
            self._table.set_trouble(slot, "fit", "")
            return True
        return self._update(local, planner)

    def _update(self, local: LocalTask, planner: Planner) -> bool:
        slot, trouble = local.task.slot, self._gate.trouble(planner.instance, local)
        is_due = planner.is_due(local)
        yields = is_due and planner.starts_elsewhere(local)
        self._table.annotate(slot, yields=yields)
        if is_due and not yields:
            refusal = self._admission.admit(slot, local.task.attempt, planner.group)
            trouble = f"the update cannot run on a node {refusal.reason}" if refusal else ""
        elif refusal := planner.check_place(local, local.group, self._admission.own_view(slot.stack)):
            trouble = f"this is a node {refusal.reason}"
        now = self._table.get(slot) if self._admission.is_draining else None
        if now and not now.task.is_finished and mode_of(now.group).is_drained:
            trouble = trouble or "its node is being drained"
        self._table.set_trouble(slot, "fit", trouble)
        return not trouble and not yields

    async def _carry_out(
        self, step: Admit | Advance, group: Group, awards: Mapping[Slot, SlotAward]
    ) -> Refusal | None:
        """Returns why the slot has to wait for this node, if it does."""
        if isinstance(step, Advance):
            await self._advance(step)
            return None
        refusal = self._admission.check_open() if step.needs_open_node else None
        award = awards.get(step.slot) if step.offers else None
        refusal = refusal or self._admission.admit(step.slot, step.attempt, group, award)
        if refusal and step.offers:
            await self._advance(Advance(step.offers, Stage.RELEASED))
            return None
        return refusal

    async def _advance(self, step: Advance) -> None:
        await self._records.promise(entry.record.advance(step.stage, entry.signed) for entry in step.bindings)
