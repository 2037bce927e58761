"""Keeps this node's tasks in line with the users' requests, and checks awards against them.

A steward can only propose: whatever runs here is taken from a request that a user signed.
"""

import asyncio
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from fogorch.errors import ProtocolError, StoreError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bids import Bid, BidRequest, Refusal, SlotAward
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.node_view import check_facts
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.tasks import Delay, Slot, TaskList
from fogorch.rpc.messages import Answer, Award, Query, SlotAwards
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from fogorch.spec.versions import PROTOCOL
from node_agent.clock import Clock, Wakeup
from node_agent.membership.members import Membership
from node_agent.scheduler import agreement
from node_agent.scheduler.exclusions import check_company, check_constraints
from node_agent.scheduler.instance import Instance
from node_agent.settings import Timing
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import ZoneTasks, stacks_changed
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.duplicates import Duplicates
from node_agent.tasks.volume_ownership import VolumeOwnership
from node_agent.volumes.manager import VolumeManager


@dataclass(eq=False, repr=False)
class TaskReconciler:
    _me: str
    _timing: Timing
    _clock: Clock
    _buffer: WriteBuffer
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _publisher: StatusPublisher
    _table: TaskTable
    _admission: Admission
    _data: VolumeManager
    _ownership: VolumeOwnership
    _duplicates: Duplicates

    def __post_init__(self) -> None:
        self._turn = asyncio.Lock()
        self._wakeup = Wakeup()
        self._marked = dict.fromkeys(self._instances.requests)
        self._blocked: dict[str, None] = {}

    async def run(self) -> None:
        while True:
            while self._marked:
                stack = next(iter(self._marked))
                del self._marked[stack]
                await self._review(stack, {})
            await self._wakeup.wait(
                until=self._clock.now() + 2 * self._timing.retry_s if self._blocked else None
            )
            self._marked |= self._blocked

    def mark(self, stack: str) -> None:
        if stack in self._instances.requests:
            self._marked[stack] = None
            self._wakeup.set()

    def mark_all(self) -> None:
        for stack in self._instances.requests:
            self.mark(stack)

    def _mark_own(self) -> None:
        for stack, request in self._instances.requests.items():
            if self._table.of(stack) or any(group.everywhere for group in request.record.stack.groups):
                self.mark(stack)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack
        is_unasked = any(group.everywhere or group.claims for group in stack.groups)
        if new.record.deleted and not self._buffer.has_gaps:
            # At once, or a task that was admitted while this was being stored would follow it to the disk.
            for local in self._table.of(stack.name):
                self._conform(local, new.record, Instance(self._instances, new.record))
        if old or is_unasked or self._table.of(stack.name):
            self.mark(stack.name)

    def on_binding(self, old: Verified[Binding] | None, new: Verified[Binding]) -> None:
        if self._me in (new.record.node, new.record.previous) or self._table.of(new.record.stack):
            self.mark(new.record.stack)

    def on_decision(self, old: object, new: Verified[ZoneAssignment | Rollout]) -> None:
        request = self._instances.requests.get(new.record.stack)
        if request and (
            self._table.of(new.record.stack) or any(g.everywhere for g in request.record.stack.groups)
        ):
            self.mark(new.record.stack)

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if old and new.record.node == self._me and old.record.taints != new.record.taints:
            self._mark_own()
        for stack in stacks_changed(old, new):
            if new.record.node == self._me or self._me in self._zone_tasks.of(stack):
                self.mark(stack)

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if node == self._me:
            self._mark_own()
        elif state is Liveness.ALIVE and before in (Liveness.LOST, Liveness.AWAY):
            for local in self._table:
                self.mark(local.task.stack)

    async def _review(self, stack: str, slot_awards: Mapping[Slot, SlotAward]) -> None:
        if self._buffer.has_gaps or self._instances.requests[stack].record.protocol > PROTOCOL:
            return
        async with self._turn:
            request = self._instances.requests[stack].record
            reasons: dict[str, str] = {}
            instance = Instance(self._instances, request)
            fitting = [self._conform(local, request, instance) for local in self._table.of(stack)]
            self._duplicates.review(stack)
            for group in request.stack.groups:
                if group.everywhere and instance.takes_part:
                    reasons[group.name] = self._take_up_global(stack, group, instance)
            try:
                for group in request.stack.groups:
                    if group.claims:
                        reasons[group.name] = await self._ownership.take_up(request, group, slot_awards)
                await self._ownership.hand_over(stack)
            except StoreError:
                fitting.append(False)
            self._swap(self._instances.requests[stack].record)
            delays = [Delay(stack, group, True, reason) for group, reason in reasons.items() if reason]
            self._publisher.set_delays(stack, delays, local=True)
            if delays or not all(fitting) or any(local.task.stopping for local in self._table.of(stack)):
                if stack not in self._blocked:
                    self._wakeup.set()
                self._blocked[stack] = None
            else:
                self._blocked.pop(stack, None)

    def _conform(self, local: LocalTask, request: Request, instance: Instance) -> bool:
        """Stops or updates a task as the request demands. False if its new spec does not fit here."""
        slot = local.task.slot
        group = request.stack.group(slot.group)
        if local.task.stopping:
            return True
        if not group:
            self._table.stop(
                slot, "the stack was removed" if request.deleted else "it is no longer in the stack"
            )
        elif self._data.awaits_purge(slot.stack):
            self._table.stop(slot, "its data is to be deleted")
        elif slot.replica >= (1 if group.everywhere else group.replicas):
            self._table.stop(slot, "scaled down")
        elif group.everywhere and (refusal := self._check_place(local, group, instance)):
            self._table.stop(slot, f"this is a node {refusal}")
        elif self._ownership.has_lost(local, group):
            self._table.stop(slot, "its data is being moved, or is bound to another node")
        elif not group.claims and not instance.may_keep(group, slot.replica):
            self._table.stop(slot, f"it belongs in zone {instance.zone_of(group, slot.replica)} now")
        elif not group.claims and not group.everywhere:
            return self._update(local, group, instance)
        return True

    def _swap(self, request: Request) -> None:
        """Tasks that are stuck on each other's ports or names can only change together."""
        stuck: dict[Slot, Group] = {}
        for local in self._table.of(request.stack.name):
            group = request.stack.group(local.group.name)
            is_stuck = group and local.task.refused_revision == group.revision and not local.task.stopping
            if group and is_stuck and not any(map(group.clashes_with, stuck.values())):
                stuck[local.task.slot] = group
        if len(stuck) > 1:
            self._admission.admit_together(stuck)

    def _check_place(self, local: LocalTask, group: Group, instance: Instance) -> Refusal | None:
        """New constraints count only from the copy's turn in the update."""
        spec = group if instance.may_update(group, self._me, local.task.replica) else local.group
        company, facts = self._table.groups(local.task.stack), self._admission.facts
        # The images that it has are not judged by their platforms again, since they may well run.
        is_new = spec.revision != local.group.revision
        refusal = check_constraints(facts, spec) if is_new else check_facts(facts, spec.constraints)
        return refusal or check_company(company, spec)

    def _update(self, local: LocalTask, group: Group, instance: Instance) -> bool:
        slot, trouble = local.task.slot, ""
        is_due = local.group.revision != group.revision and instance.may_update(group, self._me, slot.replica)
        yields = is_due and self._starts_elsewhere(local, group)
        self._table.set_yielding(slot, yields)
        if is_due and not yields:
            refusal = self._admission.admit(slot, local.task.attempt, group)
            trouble = f"the update cannot run on a node {refusal.reason}" if refusal else ""
        elif refusal := self._check_place(local, local.group, instance):
            trouble = f"this is a node {refusal.reason}"
        if self._admission.is_draining and not self._is_job(slot):
            trouble = trouble or "its node is being drained"
        self._table.complain(slot, "fit", trouble)
        return not trouble and not yields

    def _is_job(self, slot: Slot) -> bool:
        """A job is left to finish, or it would run twice."""
        local = self._table.get(slot)
        return not local or local.task.is_finished or all(s.is_job for s in local.group.services)

    def _starts_elsewhere(self, local: LocalTask, group: Group) -> bool:
        """A node has one container for each replica, so `start-first` needs another that will take it."""
        stack = local.task.stack
        update = next(
            (u for u in self._instances.updates_of(stack) if u.group == group.name and not u.is_over), None
        )
        if not update or not self._instances.pace_of(stack, update).starts_first or not local.task.is_healthy:
            return False
        specs = ({each.essence(service) for service in each.services} for each in (local.group, group))
        is_same = operator.eq(*specs) and local.group.constraints == group.constraints
        return (
            not is_same
            and not local.is_tied
            and group.name not in self._zone_tasks.stuck_groups(stack, self._membership.present)
        )

    def _take_up_global(self, stack: str, group: Group, instance: Instance) -> str:
        slot = Slot(stack, group.name, 0)
        held = self._table.get(slot)
        is_current = held and not held.task.stopping and held.group.revision == group.revision
        is_update = held and not held.task.stopping
        if is_current or (is_update and not instance.may_update(group, self._me, 0)):
            return ""
        if not is_update and self._admission.check_global(stack, group):
            return ""
        refusal = self._admission.admit(slot, 1, group)
        return f"{self._me} is a node {refusal.reason}" if refusal else ""

    async def on_award(self, caller: str, award: Award) -> Answer:
        entry = self._records.verify(award.request)
        if not isinstance(entry.record, Request) or not award.slot_awards:
            raise ProtocolError("an award needs a request and a slot award")
        stack, group = entry.record.stack.name, entry.record.stack.group(award.slot_awards[0].group)
        if not group or group.everywhere:
            raise ProtocolError(f"the request for {stack} has no such group to award")
        slot_awards = {
            Slot(stack, group.name, slot_award.replica): slot_award for slot_award in award.slot_awards
        }
        for slot, slot_award in slot_awards.items():
            if slot.replica >= group.replicas or agreement.winner(slot, slot_award.bids) != self._me:
                raise ProtocolError(f"{slot} was not asked for, or its bids name another winner")
        anchors = award.slot_awards[0].anchors
        await self._admission.measure(BidRequest(stack, group, anchors=anchors))
        self._records.receive([*award.grounds, award.request], caller)
        newest = self._instances.requests[stack]
        if newest.digest != entry.digest:
            return Answer(
                Bid(self._me, refusal=Refusal("with a newer version of the stack")), (newest.signed,)
            )
        instance, group = (
            Instance(self._instances, newest.record),
            newest.record.stack.group(group.name) or group,
        )
        if not group.claims and not all(instance.has(group, slot.replica) for slot in slot_awards):
            return Answer(Bid(self._me, refusal=Refusal("of another zone than the slot's")), instance.grounds)

        if group.claims:
            await self._review(stack, slot_awards)
        else:
            self._admit_all(group, slot_awards)
        for slot, slot_award in slot_awards.items():
            if (held := self._table.get(slot)) and (group.claims or held.task.attempt == slot_award.attempt):
                self._table.keep_slot_award(slot, slot_award)
        # A task that cannot be stored still runs. If a crash loses it, it is replaced like any other.
        await self._buffer.try_flush()
        bindings = (
            e.signed
            for slot in slot_awards
            for e in self._instances.bindings_for(stack, group.claims, slot.replica)
        )
        bid = self._admission.bid(
            BidRequest(stack, group, award.open_slots, shed=award.slot_awards[0].shed, anchors=anchors)
        )
        return Answer(bid, (self._publisher.publish().signed, *bindings))

    def _admit_all(self, group: Group, slot_awards: Mapping[Slot, SlotAward]) -> None:
        for slot, slot_award in slot_awards.items():
            held = self._table.get(slot)
            is_repeat = held and (not held.task.stopping or held.task.attempt >= slot_award.attempt)
            if not is_repeat and self._admission.admit(slot, slot_award.attempt, group, slot_award):
                return

    async def on_read_slot_awards(self, caller: str, query: Query) -> SlotAwards:
        return SlotAwards(self._table.slot_awards(query.stack))
