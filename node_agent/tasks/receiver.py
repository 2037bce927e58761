"""Answers a steward: with a bid when it asks, and by taking the slots that it awards.

A steward can only propose. Whatever runs here is taken from a request that a user signed.
"""

from dataclasses import dataclass, replace

from fogorch.errors import ProtocolError
from fogorch.records.bids import Bid, BidRequest, Refusal
from fogorch.records.requests import Request
from fogorch.records.tasks import Slot
from fogorch.rpc.messages import Answer, Award, Query, SlotAwards
from node_agent.scheduler import agreement
from node_agent.scheduler.planners import Planners, mode_of
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import TaskTable
from node_agent.tasks.admission import Admission
from node_agent.tasks.reconciler import TaskReconciler
from node_agent.volumes.manager import VolumeManager


@dataclass(eq=False, repr=False)
class DeploymentReceiver:
    _me: str
    _buffer: WriteBuffer
    _records: RecordStore
    _publisher: StatusPublisher
    _table: TaskTable
    _planners: Planners
    _volumes: VolumeManager
    _admission: Admission
    _reconciler: TaskReconciler

    async def on_ask(self, caller: str, asked: BidRequest) -> Answer:
        await self._admission.measure(asked)
        stack, group, present, missing = asked.stack, asked.group, tuple[str, ...](), tuple[str, ...]()
        if asked.replica is not None and self._admission.meets_constraints(group):
            present, missing = await self._volumes.find(Slot(stack, group.name, asked.replica), group)
        tasks = self._publisher.publish()
        has_stack = any(task.stack == stack for task in tasks.record.tasks)
        is_news = has_stack and tasks.record.number > asked.known_tasks
        names = {service.name for service in group.services} if asked.in_place else set()
        copies = (t for t in self._table.of(stack) if any(s.name in names for s in t.group.services))
        bid = self._admission.bid(asked, next(copies, None), has_choice=not asked.in_place)
        if (present or missing) and not self._volumes.awaits_purge(stack):
            bid = replace(bid, present=present, missing=missing)
        return Answer(bid, (tasks.signed,) if is_news else ())

    async def on_award(self, caller: str, award: Award) -> Answer:
        entry = self._records.verify(award.request)
        if not isinstance(entry.record, Request) or not award.slot_awards:
            raise ProtocolError("an award needs a request and a slot")
        first = award.slot_awards[0]
        stack, group = entry.record.stack.name, entry.record.stack.group(first.group)
        if not group or not mode_of(group).is_auctioned:
            raise ProtocolError(f"the request for {stack} has no such group to award")
        awards = {Slot(stack, group.name, each.replica): each for each in award.slot_awards}
        for slot, each in awards.items():
            if slot.replica >= group.replicas or agreement.winner(slot, each.bids) != self._me:
                raise ProtocolError(f"{slot} was not asked for, or its bids name another winner")
        await self._admission.measure(BidRequest(stack, group, anchors=first.anchors))
        self._records.receive([*award.records, award.request], caller)
        instance = self._records.instances[stack]
        if instance.entry.digest != entry.digest:
            refusal = Refusal("with a newer version of the stack")
            return Answer(Bid(self._me, refusal=refusal), (instance.entry.signed,))
        planner = self._planners.of(instance, group := instance.stack.group(group.name) or group)
        if planner.is_taken_unasked:
            await self._reconciler.review(stack, awards)
        elif not all(planner.has(slot.replica) for slot in awards):
            refusal = Refusal("of another zone than the slot's")
            return Answer(Bid(self._me, refusal=refusal), instance.decisions)
        else:
            for slot, each in awards.items():
                local = self._table.get(slot)
                is_repeat = local and (not local.task.stopping or local.task.attempt >= each.attempt)
                if not is_repeat and self._admission.admit(slot, each.attempt, group, each):
                    break
        for slot, each in awards.items():
            local = self._table.get(slot)
            if local and (planner.is_taken_unasked or local.task.attempt == each.attempt):
                self._table.keep_slot_award(slot, each)
        # A task that cannot be stored still runs. If a crash loses it, it is replaced like any other.
        await self._buffer.try_flush()
        bindings = (e.signed for slot in awards for e in instance.bindings_for(group, slot.replica))
        asked = BidRequest(stack, group, award.open_slots, shed=first.shed, anchors=first.anchors)
        return Answer(self._admission.bid(asked), (self._publisher.publish().signed, *bindings))

    async def on_read_slot_awards(self, caller: str, query: Query) -> SlotAwards:
        return SlotAwards(self._table.slot_awards(query.stack))
