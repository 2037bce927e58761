"""Sees to it that every slot of the stacks in this node's care gets filled.

The steward of a stack is the present member that ranks first for its name. It keeps nothing that the record
store does not hold, so the next in rank simply carries on. During a partition each side has its own. Slots
with data are auctioned by the stack's binder instead, and wait while that node is away.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from fogorch.errors import StoreError
from fogorch.records.assignments import ZoneAssignment, ZoneBidRequest
from fogorch.records.bids import Bid, BidRequest, summarize_refusals
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.tasks import Delay, TaskList
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Verified
from fogorch.spec.ranking import ranks_first
from fogorch.spec.stack import Group
from node_agent.clock import Clock, Wakeup, sleep
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.failure_detector import FailureDetector
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.scheduler.auction import Auction, offer
from node_agent.scheduler.bidders import Bidders
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.slots import Vacancy, vacancies
from node_agent.scheduler.zone_scheduler import ZoneScheduler, explain, share_out
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import ZoneTasks, stacks_changed
from node_agent.task_table.publisher import StatusPublisher
from node_agent.transport.peers import Peers

_MAX_BACKOFF = 16


@dataclass(slots=True)
class _Case:
    """A stack that is being worked on. It is closed once no slot is vacant."""

    changed: Wakeup = field(default_factory=Wakeup)
    is_stuck: bool = False


@dataclass(eq=False, repr=False)
class Steward:
    _me: str
    _zone: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _peers: Peers
    _publisher: StatusPublisher
    _bidders: Bidders
    _sync: AntiEntropy
    _detector: FailureDetector
    _zone_scheduler: ZoneScheduler

    def __post_init__(self) -> None:
        self.reviewed: Signal[[str]] = Signal()
        """Told when something has changed about a stack that this node leads."""
        self.notes: dict[tuple[str, str], str] = {}
        """Why other zones do not take a stack's group either."""
        self._cases: dict[str, _Case] = {}
        self._ranks_first: dict[str, bool] = {}
        self._requested_since_start: set[str] = set()
        self._next_refill_at = 0.0
        self._view_changed = Wakeup()

    async def run(self) -> None:
        while True:
            await self._view_changed.wait()
            for stack in self._instances.requests:
                self._review(stack)

    def is_in_charge(self, stack: str) -> bool:
        return self._is_informed(stack) and self._leads(stack)

    def is_stuck(self, stack: str) -> bool:
        return stack in self._cases and self._cases[stack].is_stuck

    def _is_informed(self, stack: str) -> bool:
        return not self._buffer.has_gaps and (self._sync.settled or stack in self._requested_since_start)

    def review_all(self, *_: object) -> None:
        self._view_changed.set()

    def on_zone(self, old: Verified[ZoneRecord] | None, new: Verified[ZoneRecord]) -> None:
        if not old:
            self._view_changed.set()

    def on_decision(self, old: object, new: Verified[Binding | Rollout | ZoneAssignment]) -> None:
        self._review(new.record.stack)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack.name
        if not self._sync.settled:
            self._requested_since_start.add(stack)
        self._review(stack)

    def on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        for stack in stacks_changed(old, new):
            if stack not in self._cases or not self._cases[stack].is_stuck:
                self._review(stack)
        if old and self._cases and _has_let_go(old.record, new.record):
            self._reopen()

    def _reopen(self) -> None:
        for case in self._cases.values():
            case.changed.set()

    def on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if {before, state} != {Liveness.ALIVE, Liveness.SUSPECT}:
            self._ranks_first.clear()
            self._view_changed.set()
        elif state is Liveness.ALIVE:  # A suspicion leaves no slot vacant, but its end brings a bidder back.
            self._reopen()
        if state is Liveness.SUSPECT and (hosted := self._zone_tasks.lists.get(node)):
            # Before its work is moved on hearsay, give it a chance to answer the one who would move it.
            stacks = dict.fromkeys(task.stack for task in hosted.record.tasks)
            if any(map(self._leads, stacks)):
                self._detector.check(node)

    def _leads(self, stack: str) -> bool:
        if stack not in self._ranks_first:
            self._ranks_first[stack] = ranks_first(stack, self._me, self._membership.present)
        return self._ranks_first[stack]

    def _review(self, stack: str) -> None:
        request, leads = self._instances.requests.get(stack), self._leads(stack)
        if stack in self._cases:
            self._cases[stack].changed.set()
        elif (
            request
            and (leads or request.record.binder == self._me)
            and any(self._vacancies(request, group) for group in request.record.stack.groups)
        ):
            self._cases[stack] = _Case()
            self._routines.keep(lambda: self._handle(stack))
        if leads:
            self.reviewed.emit(stack)

    def _vacancies(self, request: Verified[Request], group: Group) -> list[Vacancy]:
        """Those that are this node's to fill, right now."""
        stack = request.record.stack.name
        in_charge = request.record.binder == self._me if group.claims else self._leads(stack)
        if not (in_charge and self._is_informed(stack) and self._instances.requests[stack] is request):
            return []
        found = vacancies(self._instances, self._zone_tasks, self._membership, request.record, group)
        return [vacancy for vacancy in found if self._sync.settled or not vacancy.is_refill]

    async def _handle(self, stack: str) -> None:
        case = self._cases[stack]
        backoff = 1
        while True:
            case.changed.clear()
            request = self._instances.requests[stack]
            groups = request.record.stack.groups
            found = await asyncio.gather(
                *(self._fill(request, group) for group in groups if not group.beside)
            )
            found += [await self._fill(request, group) for group in groups if group.beside]
            delays = list(filter(None, found))
            self._publisher.set_delays(stack, delays, local=False)
            case.is_stuck = bool(delays)
            if any(delay.is_refused for delay in delays):
                self._publisher.publish()
                self.reviewed.emit(stack)
            if delays:
                due = self._clock.now() + backoff * self._timing.retry_s * self._rng.uniform(0.75, 1.25)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                await sleep(self._timing.retry_s / 4)  # However much changes, the zone is not asked non-stop.
                await case.changed.wait(until=due)
            elif not case.changed.is_set:
                del self._cases[stack]
                return

    async def _fill(self, request: Verified[Request], group: Group) -> Delay | None:
        """Fills what it can. Returns why some slots still wait, if any do."""
        instance = Instance(self._instances, request.record)
        stack, vacant = request.record.stack.name, self._vacancies(request, group)
        if vacant and group.near and not instance.anchors(group, self._membership):
            what = (
                f"for {group.near} to be placed" if group.near.service else f"for a node named {group.near}"
            )
            return Delay(stack, group.name, False, f"it waits {what}")
        vacant = [vacancy for vacancy in vacant if not instance.awaits_zone(group, vacancy.slot.replica)]
        allowed, refusals = self._ration(vacant), ""
        reason = (
            "" if allowed == vacant else "most of the zone is out of reach, so its work is taken over slowly"
        )
        lots: dict[object, list[Vacancy]] = {}
        for vacancy in allowed:
            lots.setdefault(vacancy.terms, []).append(vacancy)
        try:
            for lot in lots.values():
                still_vacant = self._tracker(request, group, lot)
                bids = await self._sell(request, group, lot[0], still_vacant)
                if still_vacant() and any(bid.scores for bid in bids):
                    reason = "being placed"
                elif still_vacant():
                    refusals = "; ".join(
                        filter(None, [summarize_refusals(bids), self.notes.get((stack, group.name))])
                    )
        except StoreError as error:
            return Delay(stack, group.name, False, str(error))
        return (
            Delay(stack, group.name, False, refusals or reason, bool(refusals))
            if refusals or reason
            else None
        )

    async def _sell(
        self, request: Verified[Request], group: Group, sample: Vacancy, vacant: Callable[[], list[Vacancy]]
    ) -> list[Bid]:
        """Slots on the same terms as `sample`. Returns the last bids."""
        (only, avoid, _) = sample.terms
        if only and group.claims:
            for replica in [vacancy.slot.replica for vacancy in vacant()]:
                zone = Instance(self._instances, request.record).zone_of(group, replica)
                await offer(self._records, self._instances, request.record, group, [replica], only, zone)
            return []
        may_leave = Instance(self._instances, request.record).may_bind_elsewhere(group, self._membership)
        if may_leave and group.chooses_zone:
            await self._bind_elsewhere(request.record, group, vacant, (self._zone,))
        candidates = [only] if only else [node for node in self._membership.members if node not in avoid]
        auction = Auction(
            self._zone,
            self._timing,
            self._records,
            self._instances,
            self._membership,
            self._peers,
            self._bidders,
            request,
            group,
            vacant,
        )
        bids = await auction.run(candidates)
        if may_leave and vacant() and not auction.by_data and not any(bid.scores for bid in bids):
            await self._bind_elsewhere(request.record, group, vacant, ())
        return bids

    async def _bind_elsewhere(
        self, request: Request, group: Group, vacant: Callable[[], list[Vacancy]], also: tuple[str, ...]
    ) -> None:
        """Offers new data to the nodes that other zones name. Such a node takes it up, or releases it."""
        instance, stack = Instance(self._instances, request), request.stack.name
        bid_request = BidRequest(
            stack, group, len(vacant()), anchors=instance.anchors(group, self._membership)
        )
        bids = await self._zone_scheduler.request_bids(ZoneBidRequest(bid_request, also))
        self.notes[stack, group.name] = explain(bids, self._zone)
        replicas = [vacancy.slot.replica for vacancy in vacant()]
        copies = Counter(instance.zone_of(group, n) for n in range(group.replicas) if n not in replicas)
        for replica, (zone, node) in zip(replicas, share_out(group, bids, copies, self._zone), strict=False):
            if zone != self._zone:
                await offer(self._records, self._instances, request, group, [replica], node, zone)

    def _tracker(
        self, request: Verified[Request], group: Group, lot: list[Vacancy]
    ) -> Callable[[], list[Vacancy]]:
        terms = {vacancy.slot: vacancy.terms for vacancy in lot}
        return lambda: [v for v in self._vacancies(request, group) if terms.get(v.slot) == v.terms]

    def _ration(self, vacant: list[Vacancy]) -> list[Vacancy]:
        """A node that may be the one cut off takes over one slot at a time."""
        now = self._clock.now()
        refills = [vacancy for vacancy in vacant if vacancy.is_refill]
        if not refills or not self._membership.may_be_cut_off(now):
            return vacant
        granted = refills[:1] if now >= self._next_refill_at else []
        if granted:
            self._next_refill_at = now + self._timing.refill_interval_s
        return [vacancy for vacancy in vacant if not vacancy.is_refill or vacancy in granted]


def _has_let_go(old: TaskList, new: TaskList) -> bool:
    """Whether a task or a taint has gone or changed, which may have made room or left a slot vacant."""
    kept = {(task.slot, task.revision, task.trouble, task.shed, task.yields) for task in new.tasks}
    specs = ((task.slot, task.revision, task.trouble, task.shed, task.yields) for task in old.tasks)
    return not kept.issuperset(specs) or not set(new.taints).issuperset(old.taints)
