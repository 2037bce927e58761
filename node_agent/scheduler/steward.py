"""Sees to it that every slot of the stacks in this node's care gets filled.

The steward of a stack is the present member that ranks first for its name. It keeps nothing that the record
store does not hold, so the next in rank simply carries on. During a partition each side has its own. Slots
with data are auctioned by the stack's binder instead, and wait while that node is away.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from random import Random

from fogorch.errors import StoreError
from fogorch.records.assignments import ZoneAssignment
from fogorch.records.bids import summarize_refusals
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness, NodeRecord
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.tasks import Delay, Slot, TaskList
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Verified
from fogorch.spec.ranking import ranks_first
from fogorch.spec.stack import Group
from fogorch.spec.windows import waits_for
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.failure_detector import FailureDetector
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.scheduler.auctioneer import Auctioneer
from node_agent.scheduler.planners import Planners
from node_agent.scheduler.planners.base import Planner
from node_agent.scheduler.planners.steps import Vacancy
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.instances import Instances, SignedInstance
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import stacks_changed
from node_agent.task_table.publisher import StatusPublisher

_MAX_BACKOFF, _MAX_PATIENCE = 16, 256
"""In multiples of `Timing.retry_s`."""
_HOUR_S = 3600
_SLOW_TAKEOVER = "most of the zone is out of reach, so its work is taken over slowly"


@dataclass(slots=True)
class _PendingWork:
    """Kept for a stack until none of its slots is vacant."""

    since: float
    changed: Wakeup = field(default_factory=Wakeup)
    is_stuck: bool = False


@dataclass(eq=False, repr=False)
class Steward:
    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _instances: Instances
    _membership: Membership
    _publisher: StatusPublisher
    _anti_entropy: AntiEntropy
    _failures: FailureDetector
    _planners: Planners
    _auctioneer: Auctioneer

    def __post_init__(self) -> None:
        self.reviewed: Signal[[str]] = Signal()
        """Something has changed about a stack that this node leads."""
        self._pending: dict[str, _PendingWork] = {}
        self._ranks_first: dict[str, bool] = {}
        self._requested_since_start: set[str] = set()
        self._next_refill_at = 0.0
        self._view_changed = Wakeup()

    async def run(self) -> None:
        while True:
            await self._view_changed.wait()
            for stack in self._instances:
                self._review(stack)

    def is_in_charge(self, stack: str) -> bool:
        return self._is_informed(stack) and self._leads(stack)

    def is_stuck(self, stack: str) -> bool:
        return stack in self._pending and self._pending[stack].is_stuck

    def patience_s(self, stack: str) -> float:
        """The longer work has waited, the less often it is offered with no news of room.

        What a host offers stands only for a short while, so that is never kept waiting.
        """
        tasks = (task for tasks in self._instances.zone_tasks.of(stack).values() for task in tasks)
        if stack not in self._pending or any(task.shed and not task.stopping for task in tasks):
            return 0
        waited_s = self._clock.now() - self._pending[stack].since
        return min(waited_s / 8, _MAX_PATIENCE * self._timing.retry_s, _HOUR_S)

    def on_node(self, old: Verified[NodeRecord] | None, new: Verified[NodeRecord]) -> None:
        if old and old.record.protocol != new.record.protocol:
            self._ranks_first.clear()
        self.review_all()

    def review_all(self) -> None:
        self._view_changed.set()

    def on_zone(self, old: Verified[ZoneRecord] | None, new: Verified[ZoneRecord]) -> None:
        if not old:
            self._view_changed.set()

    def on_decision(self, old: object, new: Verified[Binding | Rollout | ZoneAssignment]) -> None:
        self._review(new.record.stack)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack.name
        if not old or old.record.protocol != new.record.protocol:
            self._ranks_first.pop(stack, None)
        if stack in self._pending:
            self._pending[stack].since = self._clock.now()
        if not self._anti_entropy.settled:
            self._requested_since_start.add(stack)
        self._review(stack)

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        for stack in stacks_changed(old, new):
            if stack not in self._pending or not self._pending[stack].is_stuck:
                self._review(stack)
            elif self._leads(stack):
                self.reviewed.emit(stack)
        if old and self._pending and _has_freed_something(old.record, new.record):
            self._reopen()

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if {before, state} != {Liveness.ALIVE, Liveness.SUSPECT}:
            self._ranks_first.clear()
            self._view_changed.set()
        elif state is Liveness.ALIVE:  # A suspicion leaves no slot vacant, but its end brings a bidder back.
            self._reopen()
        if state is Liveness.SUSPECT and (hosted := self._instances.zone_tasks.lists.get(node)):
            # Before its work is moved on hearsay, give it a chance to answer the one who would move it.
            stacks = dict.fromkeys(task.stack for task in hosted.record.tasks)
            if any(map(self._leads, stacks)):
                self._failures.check(node)

    def _is_informed(self, stack: str) -> bool:
        is_known = self._anti_entropy.settled or stack in self._requested_since_start
        return is_known and not self._buffer.has_gaps

    def _reopen(self) -> None:
        for work in self._pending.values():
            work.changed.set()

    def _leads(self, stack: str) -> bool:
        if stack not in self._ranks_first:
            candidates = self._membership.stewards(self._instances.protocol_of(stack))
            self._ranks_first[stack] = ranks_first(stack, self._me, candidates)
        return self._ranks_first[stack]

    def _review(self, stack: str) -> None:
        instance, leads = self._instances.get(stack), self._leads(stack)
        if stack in self._pending:
            self._pending[stack].changed.set()
        elif (
            instance
            and (leads or instance.binder == self._me)
            and any(self._vacancies(self._planners.of(instance, group)) for group in instance.stack.groups)
        ):
            self._pending[stack] = _PendingWork(self._clock.now())
            self._routines.keep(lambda: self._handle(stack))
        if leads:
            self.reviewed.emit(stack)

    def _vacancies(self, planner: Planner) -> list[Vacancy]:
        """Returns the vacancies that this node has to fill right now."""
        instance = planner.instance
        is_in_charge = planner.is_auctioneer(is_steward=self._leads(instance.name))
        if not (is_in_charge and self._is_informed(instance.name) and instance.is_current):
            return []
        return [each for each in planner.vacancies() if self._anti_entropy.settled or not each.is_refill]

    async def _handle(self, stack: str) -> None:
        work = self._pending[stack]
        backoff = 1
        while True:
            work.changed.clear()
            instance = self._instances[stack]
            groups = instance.stack.groups
            independent = (group for group in groups if not group.beside)
            found = await asyncio.gather(*(self._fill(instance, group) for group in independent))
            found += [await self._fill(instance, group) for group in groups if group.beside]
            delays = list(filter(None, found))
            self._publisher.set_delays(stack, delays, local=False)
            work.is_stuck = bool(delays)
            if any(delay.is_refused for delay in delays):
                self._publisher.publish()
                self.reviewed.emit(stack)
            if delays:
                pause_s = max(backoff * self._timing.retry_s, self.patience_s(stack))
                due = self._clock.now() + pause_s * self._rng.uniform(0.75, 1.25)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                await sleep(self._timing.retry_s / 4)  # However much changes, the zone is not asked non-stop.
                await work.changed.wait(until=due)
            elif not work.changed.is_set:
                del self._pending[stack]
                return

    async def _fill(self, instance: SignedInstance, group: Group) -> Delay | None:
        """Fills what it can. Returns why some slots still wait, if any do."""
        planner, delay = self._planners.of(instance, group), partial(Delay, instance.name, group.name, False)
        vacant, near = self._vacancies(planner), group.near
        if vacant and instance.request.awaits_window(group.name, self._clock.wall(), self._clock.timezone):
            return delay(waits_for(instance.stack.window))
        if vacant and near and not planner.anchors():
            awaited = f"{near} to be placed" if near.service else f"a node named {near}"
            return delay(f"it waits for {awaited}")
        vacant = [vacancy for vacancy in vacant if not planner.awaits_zone(vacancy.slot.replica)]
        allowed, refusals = self._limit_refills(vacant), ""
        reason = "" if allowed == vacant else _SLOW_TAKEOVER
        batches: dict[object, list[Vacancy]] = {}
        for vacancy in allowed:
            batches.setdefault(vacancy.terms, []).append(vacancy)
        try:
            for batch in batches.values():
                still_vacant = partial(self._still_vacant, planner, {each.slot: each.terms for each in batch})
                bids = await self._auctioneer.fill(instance.entry.signed, planner, batch[0], still_vacant)
                if still_vacant() and any(bid.scores for bid in bids):
                    reason = "being placed"
                elif still_vacant():
                    elsewhere = self._auctioneer.zone_refusals.get((instance.name, group.name))
                    refusals = "; ".join(filter(None, [summarize_refusals(bids), elsewhere]))
        except StoreError as error:
            return delay(str(error))
        return delay(refusals or reason, bool(refusals)) if refusals or reason else None

    def _still_vacant(self, planner: Planner, terms: Mapping[Slot, object]) -> list[Vacancy]:
        return [vacancy for vacancy in self._vacancies(planner) if terms.get(vacancy.slot) == vacancy.terms]

    def _limit_refills(self, vacant: list[Vacancy]) -> list[Vacancy]:
        """A node that may be the one cut off takes over one slot at a time, or none if it was before."""
        now = self._clock.now()
        refills = [vacancy for vacancy in vacant if vacancy.is_refill]
        if not refills:
            return vacant
        is_waiting = self._membership.awaits_others(now)
        if not is_waiting and not self._membership.may_be_cut_off(now):
            return vacant
        granted = refills[:1] if now >= self._next_refill_at and not is_waiting else []
        if granted:
            self._next_refill_at = now + self._timing.refill_interval_s
        return [vacancy for vacancy in vacant if not vacancy.is_refill or vacancy in granted]


def _has_freed_something(old: TaskList, new: TaskList) -> bool:
    """Whether a task, a taint or a part of the reservations has gone, or a task has changed."""
    if not old.reserved.fits_within(new.reserved) and len(new.tasks) <= len(old.tasks):
        return True
    kept, specs = (
        {(t.slot, t.revision, t.trouble, t.shed, t.yields, t.room_for) for t in each.tasks}
        for each in (new, old)
    )
    return not kept.issuperset(specs) or not set(new.taints).issuperset(old.taints)
