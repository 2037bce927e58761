"""Keeps this node's tasks in line with the users' requests, and checks awards against them.

A steward can only propose: whatever runs here is taken from a request that a user signed.
"""

import asyncio
import operator
from collections.abc import Mapping

from fogorch.errors import ProtocolError, StoreError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bids import Ballot, Bid, Refusal, Tender
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.node_view import check_facts
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.tasks import Delay, Slot, TaskList
from fogorch.rpc import calls
from fogorch.rpc.messages import Answer, Award, Ballots, Query
from fogorch.security.signing import Verified
from fogorch.spec.stack import Group
from fogorch.spec.versions import PROTOCOL
from node_agent.clock import Wakeup
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler import agreement
from node_agent.scheduler.exclusions import check_company, check_constraints
from node_agent.scheduler.instance import Instance
from node_agent.store.records import stacks_changed
from node_agent.task_table.table import Holding, Holdings
from node_agent.tasks.admission import Admission
from node_agent.tasks.duplicates import Rivals
from node_agent.tasks.volume_ownership import Custody
from node_agent.volumes.manager import Data


class Host:
    def __init__(self, knowledge: Knowledge, holdings: Holdings, admission: Admission, data: Data) -> None:
        self._k = knowledge
        self._data = data
        self._holdings = holdings
        self._admission = admission
        self._custody = Custody(knowledge, holdings, admission)
        self._rivals = Rivals(knowledge, holdings, self._mark)
        self._turn = asyncio.Lock()
        self._wakeup = Wakeup()
        self._marked = dict.fromkeys(knowledge.ledger.requests)
        self._blocked: dict[str, None] = {}
        knowledge.ledger.watch(Request, self._on_request)
        knowledge.ledger.watch(Binding, self._on_binding)
        knowledge.ledger.watch(ZoneAssignment, self._on_ruling)
        knowledge.ledger.watch(Rollout, self._on_ruling)
        knowledge.ledger.watch(TaskList, self._on_tasks)
        knowledge.membership.on_change.append(self._on_member)
        knowledge.journal.on_gaps.append(self._mark_all)
        knowledge.router.add(calls.ADMIT, self._on_award)
        knowledge.router.add(calls.READ_BALLOTS, self._on_read_ballots)

    async def run(self) -> None:
        k = self._k
        while True:
            while self._marked:
                stack = next(iter(self._marked))
                del self._marked[stack]
                await self._review(stack, {})
            await k.clock.wait(
                self._wakeup, until=k.clock.now() + 2 * k.timing.retry_s if self._blocked else None
            )
            self._marked |= self._blocked

    def _mark(self, stack: str) -> None:
        if stack in self._k.ledger.requests:
            self._marked[stack] = None
            self._wakeup.set()

    def _mark_all(self) -> None:
        for stack in self._k.ledger.requests:
            self._mark(stack)

    def _mark_own(self) -> None:
        for stack, request in self._k.ledger.requests.items():
            if self._holdings.of(stack) or any(group.everywhere for group in request.record.stack.groups):
                self._mark(stack)

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack
        is_unasked = any(group.everywhere or group.claims for group in stack.groups)
        if new.record.deleted and not self._k.journal.has_gaps:
            # At once, or a task that was admitted while this was being stored would follow it to the disk.
            for holding in self._holdings.of(stack.name):
                self._conform(holding, new.record, Instance(self._k.ledger, new.record))
        if old or is_unasked or self._holdings.of(stack.name):
            self._mark(stack.name)

    def _on_binding(self, old: Verified[Binding] | None, new: Verified[Binding]) -> None:
        if self._k.me in (new.record.node, new.record.previous) or self._holdings.of(new.record.stack):
            self._mark(new.record.stack)

    def _on_ruling(self, old: object, new: Verified[ZoneAssignment | Rollout]) -> None:
        request = self._k.ledger.requests.get(new.record.stack)
        if request and (
            self._holdings.of(new.record.stack) or any(g.everywhere for g in request.record.stack.groups)
        ):
            self._mark(new.record.stack)

    def _on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        if old and new.record.node == self._k.me and old.record.taints != new.record.taints:
            self._mark_own()
        for stack in stacks_changed(old, new):
            if new.record.node == self._k.me or self._k.me in self._k.ledger.tasks_of(stack):
                self._mark(stack)

    def _on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if node == self._k.me:
            self._mark_own()
        elif state is Liveness.ALIVE and before in (Liveness.LOST, Liveness.AWAY):
            for holding in self._holdings:
                self._mark(holding.task.stack)

    async def _review(self, stack: str, ballots: Mapping[Slot, Ballot]) -> None:
        if self._k.journal.has_gaps or self._k.ledger.requests[stack].record.protocol > PROTOCOL:
            return
        async with self._turn:
            request = self._k.ledger.requests[stack].record
            reasons: dict[str, str] = {}
            instance = Instance(self._k.ledger, request)
            fitting = [self._conform(holding, request, instance) for holding in self._holdings.of(stack)]
            self._rivals.review(stack)
            for group in request.stack.groups:
                if group.everywhere and instance.takes_part:
                    reasons[group.name] = self._take_up_global(stack, group, instance)
            try:
                for group in request.stack.groups:
                    if group.claims:
                        reasons[group.name] = await self._custody.take_up(request, group, ballots)
                await self._custody.hand_over(stack)
            except StoreError:
                fitting.append(False)
            self._swap(self._k.ledger.requests[stack].record)
            delays = [Delay(stack, group, True, reason) for group, reason in reasons.items() if reason]
            self._k.bulletin.set_delays(stack, delays, local=True)
            if (
                delays
                or not all(fitting)
                or any(holding.task.stopping for holding in self._holdings.of(stack))
            ):
                if stack not in self._blocked:
                    self._wakeup.set()
                self._blocked[stack] = None
            else:
                self._blocked.pop(stack, None)

    def _conform(self, holding: Holding, request: Request, instance: Instance) -> bool:
        """Stops or updates a task as the request demands. False if its new shape does not fit here."""
        slot = holding.task.slot
        group = request.stack.group(slot.group)
        if holding.task.stopping:
            return True
        if not group:
            self._holdings.stop(
                slot, "the stack was removed" if request.deleted else "it is no longer in the stack"
            )
        elif self._data.is_doomed(slot.stack):
            self._holdings.stop(slot, "its data is to be deleted")
        elif slot.replica >= (1 if group.everywhere else group.replicas):
            self._holdings.stop(slot, "scaled down")
        elif group.everywhere and (refusal := self._check_place(holding, group, instance)):
            self._holdings.stop(slot, f"this is a node {refusal}")
        elif self._custody.has_lost(holding, group):
            self._holdings.stop(slot, "its data is being moved, or is bound to another node")
        elif not group.claims and not instance.may_keep(group, slot.replica):
            self._holdings.stop(slot, f"it belongs in zone {instance.zone_of(group, slot.replica)} now")
        elif not group.claims and not group.everywhere:
            return self._update(holding, group, instance)
        return True

    def _swap(self, request: Request) -> None:
        """Tasks that are stuck on each other's ports or names can only change together."""
        stuck: dict[Slot, Group] = {}
        for holding in self._holdings.of(request.stack.name):
            group = request.stack.group(holding.group.name)
            is_stuck = group and holding.task.misfit == group.revision and not holding.task.stopping
            if group and is_stuck and not any(map(group.clashes_with, stuck.values())):
                stuck[holding.task.slot] = group
        if len(stuck) > 1:
            self._admission.admit_together(stuck)

    def _check_place(self, holding: Holding, group: Group, instance: Instance) -> Refusal | None:
        """New constraints count only from the copy's turn in the update."""
        shape = group if instance.may_update(group, self._k.me, holding.task.replica) else holding.group
        company, facts = self._holdings.groups(holding.task.stack), self._admission.facts
        # The images that it has are not judged by their platforms again, since they may well run.
        is_new = shape.revision != holding.group.revision
        refusal = check_constraints(facts, shape) if is_new else check_facts(facts, shape.constraints)
        return refusal or check_company(company, shape)

    def _update(self, holding: Holding, group: Group, instance: Instance) -> bool:
        slot, trouble = holding.task.slot, ""
        is_due = holding.group.revision != group.revision and instance.may_update(
            group, self._k.me, slot.replica
        )
        yields = is_due and self._starts_elsewhere(holding, group)
        self._holdings.set_yielding(slot, yields)
        if is_due and not yields:
            refusal = self._admission.admit(slot, holding.task.attempt, group)
            trouble = f"the update cannot run on a node {refusal.reason}" if refusal else ""
        elif refusal := self._check_place(holding, holding.group, instance):
            trouble = f"this is a node {refusal.reason}"
        if self._admission.is_draining and not self._is_job(slot):
            trouble = trouble or "its node is being drained"
        self._holdings.complain(slot, "fit", trouble)
        return not trouble and not yields

    def _is_job(self, slot: Slot) -> bool:
        """A job is left to finish, or it would run twice."""
        holding = self._holdings.get(slot)
        return not holding or holding.task.is_finished or all(s.is_job for s in holding.group.services)

    def _starts_elsewhere(self, holding: Holding, group: Group) -> bool:
        """A node has one container for each replica, so `start-first` needs another that will take it."""
        k, stack = self._k, holding.task.stack
        update = next(
            (u for u in k.ledger.updates_of(stack) if u.group == group.name and not u.is_over), None
        )
        if not update or not k.ledger.pace_of(stack, update).starts_first or not holding.task.is_healthy:
            return False
        shapes = ({each.essence(service) for service in each.services} for each in (holding.group, group))
        is_same = operator.eq(*shapes) and holding.group.constraints == group.constraints
        return not is_same and not holding.is_tied and group.name not in k.stuck_groups(stack)

    def _take_up_global(self, stack: str, group: Group, instance: Instance) -> str:
        slot = Slot(stack, group.name, 0)
        held = self._holdings.get(slot)
        is_current = held and not held.task.stopping and held.group.revision == group.revision
        is_update = held and not held.task.stopping
        if is_current or (is_update and not instance.may_update(group, self._k.me, 0)):
            return ""
        if not is_update and self._admission.check_global(stack, group):
            return ""
        refusal = self._admission.admit(slot, 1, group)
        return f"{self._k.me} is a node {refusal.reason}" if refusal else ""

    async def _on_award(self, caller: str, award: Award) -> Answer:
        k = self._k
        entry = k.ledger.verify(award.request)
        if not isinstance(entry.record, Request) or not award.ballots:
            raise ProtocolError("an award needs a request and a ballot")
        stack, group = entry.record.stack.name, entry.record.stack.group(award.ballots[0].group)
        if not group or group.everywhere:
            raise ProtocolError(f"the request for {stack} has no such group to award")
        ballots = {Slot(stack, group.name, ballot.replica): ballot for ballot in award.ballots}
        for slot, ballot in ballots.items():
            if slot.replica >= group.replicas or agreement.winner(slot, ballot.bids) != k.me:
                raise ProtocolError(f"{slot} was not asked for, or its bids name another winner")
        anchors = award.ballots[0].anchors
        await self._admission.measure(Tender(stack, group, anchors=anchors))
        k.ledger.receive([*award.grounds, award.request], caller)
        newest = k.ledger.requests[stack]
        if newest.digest != entry.digest:
            return Answer(Bid(k.me, refusal=Refusal("with a newer version of the stack")), (newest.signed,))
        instance, group = Instance(k.ledger, newest.record), newest.record.stack.group(group.name) or group
        if not group.claims and not all(instance.has(group, slot.replica) for slot in ballots):
            return Answer(Bid(k.me, refusal=Refusal("of another zone than the slot's")), instance.grounds)

        if group.claims:
            await self._review(stack, ballots)
        else:
            self._admit_all(group, ballots)
        for slot, ballot in ballots.items():
            if (held := self._holdings.get(slot)) and (group.claims or held.task.attempt == ballot.attempt):
                self._holdings.keep_ballot(slot, ballot)
        # A task that cannot be stored still runs. If a crash loses it, it is replaced like any other.
        await k.journal.try_flush()
        bindings = (
            e.signed for slot in ballots for e in k.ledger.bindings_for(stack, group.claims, slot.replica)
        )
        bid = self._admission.bid(
            Tender(stack, group, award.open_slots, shed=award.ballots[0].shed, anchors=anchors)
        )
        return Answer(bid, (k.bulletin.publish().signed, *bindings))

    def _admit_all(self, group: Group, ballots: Mapping[Slot, Ballot]) -> None:
        for slot, ballot in ballots.items():
            held = self._holdings.get(slot)
            is_repeat = held and (not held.task.stopping or held.task.attempt >= ballot.attempt)
            if not is_repeat and self._admission.admit(slot, ballot.attempt, group, ballot):
                return

    async def _on_read_ballots(self, caller: str, query: Query) -> Ballots:
        return Ballots(self._holdings.ballots(query.stack))
