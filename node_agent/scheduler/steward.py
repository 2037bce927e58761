"""Sees to it that every slot of the stacks in this node's care gets filled.

The steward of a stack is the present member that ranks first for its name. It keeps nothing that the record
store does not hold, so the next in rank simply carries on. During a partition each side has its own. Slots
with data are auctioned by the stack's binder instead, and wait while that node is away.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fogorch.errors import StoreError
from fogorch.records.assignments import ZoneAssignment, ZoneBidRequest
from fogorch.records.bids import Bid, BidRequest, summarize_refusals
from fogorch.records.bindings import Binding
from fogorch.records.members import Liveness, NodeRecord
from fogorch.records.requests import Request
from fogorch.records.rollouts import Rollout
from fogorch.records.tasks import Delay, TaskList
from fogorch.records.zones import ZoneRecord
from fogorch.security.signing import Verified
from fogorch.spec.ranking import ranks_first
from fogorch.spec.stack import Group
from node_agent.clock import Wakeup
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.gossip.failure_detector import FailureDetector
from node_agent.gossip.loads import Loads
from node_agent.membership.knowledge import Knowledge
from node_agent.scheduler.auction import Auction, offer
from node_agent.scheduler.instance import Instance
from node_agent.scheduler.slots import Vacancy, vacancies
from node_agent.scheduler.zone_scheduler import ZoneScheduler, explain, share_out
from node_agent.store.records import stacks_changed

_MAX_BACKOFF = 16


@dataclass(slots=True)
class _Case:
    """A stack that is being worked on. It is closed once no slot is vacant."""

    changed: Wakeup = field(default_factory=Wakeup)
    is_stuck: bool = False


class Steward:
    def __init__(
        self,
        knowledge: Knowledge,
        sync: AntiEntropy,
        detector: FailureDetector,
        loads: Loads,
        zone_scheduler: ZoneScheduler,
    ) -> None:
        self.on_review: list[Callable[[str], None]] = []
        """Told when something has changed about a stack that this node leads."""
        self.notes: dict[tuple[str, str], str] = {}
        """Why other zones do not take a stack's group either."""
        self._zone_scheduler = zone_scheduler
        self._k = knowledge
        self._sync = sync
        self._detector = detector
        self._loads = loads
        self._cases: dict[str, _Case] = {}
        self._ranks_first: dict[str, bool] = {}
        self._requested_since_start: set[str] = set()
        self._next_refill_at = 0.0
        self._view_changed = Wakeup()
        knowledge.records.watch(Request, self._on_request)
        knowledge.records.watch(TaskList, self._on_tasks)
        knowledge.records.watch(Binding, lambda _, new: self._review(new.record.stack))
        knowledge.records.watch(Rollout, lambda _, new: self._review(new.record.stack))
        knowledge.records.watch(ZoneAssignment, lambda _, new: self._review(new.record.stack))
        knowledge.records.watch(ZoneRecord, lambda old, _: None if old else self._view_changed.set())
        knowledge.records.watch(NodeRecord, lambda _, new: self._view_changed.set())
        knowledge.membership.on_change.append(self._on_member)
        sync.on_settled.append(self._view_changed.set)
        knowledge.buffer.on_gaps.append(self._view_changed.set)

    async def run(self) -> None:
        while True:
            await self._k.clock.wait(self._view_changed)
            for stack in self._k.records.requests:
                self._review(stack)

    def is_in_charge(self, stack: str) -> bool:
        return self._is_informed(stack) and self._leads(stack)

    def is_stuck(self, stack: str) -> bool:
        return stack in self._cases and self._cases[stack].is_stuck

    def _is_informed(self, stack: str) -> bool:
        return not self._k.buffer.has_gaps and (self._sync.settled or stack in self._requested_since_start)

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack.name
        if not self._sync.settled:
            self._requested_since_start.add(stack)
        self._review(stack)

    def _on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        for stack in stacks_changed(old, new):
            if stack not in self._cases or not self._cases[stack].is_stuck:
                self._review(stack)
        if old and self._cases and _has_let_go(old.record, new.record):
            self._reopen()

    def _reopen(self) -> None:
        for case in self._cases.values():
            case.changed.set()

    def _on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        if {before, state} != {Liveness.ALIVE, Liveness.SUSPECT}:
            self._ranks_first.clear()
            self._view_changed.set()
        elif state is Liveness.ALIVE:  # A suspicion leaves no slot vacant, but its end brings a bidder back.
            self._reopen()
        if state is Liveness.SUSPECT and (hosted := self._k.records.task_lists.get(node)):
            # Before its work is moved on hearsay, give it a chance to answer the one who would move it.
            stacks = dict.fromkeys(task.stack for task in hosted.record.tasks)
            if any(map(self._leads, stacks)):
                self._detector.check(node)

    def _leads(self, stack: str) -> bool:
        if stack not in self._ranks_first:
            self._ranks_first[stack] = ranks_first(stack, self._k.me, self._k.membership.present)
        return self._ranks_first[stack]

    def _review(self, stack: str) -> None:
        request, leads = self._k.records.requests.get(stack), self._leads(stack)
        if stack in self._cases:
            self._cases[stack].changed.set()
        elif (
            request
            and (leads or request.record.binder == self._k.me)
            and any(self._vacancies(request, group) for group in request.record.stack.groups)
        ):
            self._cases[stack] = _Case()
            self._k.routines.keep(lambda: self._handle(stack))
        for listener in self.on_review if leads else ():
            listener(stack)

    def _vacancies(self, request: Verified[Request], group: Group) -> list[Vacancy]:
        """Those that are this node's to fill, right now."""
        k, stack = self._k, request.record.stack.name
        in_charge = request.record.binder == k.me if group.claims else self._leads(stack)
        if not (in_charge and self._is_informed(stack) and k.records.requests[stack] is request):
            return []
        found = vacancies(k.records, k.membership, request.record, group)
        return [vacancy for vacancy in found if self._sync.settled or not vacancy.is_refill]

    async def _handle(self, stack: str) -> None:
        k, case = self._k, self._cases[stack]
        backoff = 1
        while True:
            case.changed.clear()
            request = k.records.requests[stack]
            groups = request.record.stack.groups
            found = await asyncio.gather(
                *(self._fill(request, group) for group in groups if not group.beside)
            )
            found += [await self._fill(request, group) for group in groups if group.beside]
            delays = list(filter(None, found))
            k.publisher.set_delays(stack, delays, local=False)
            case.is_stuck = bool(delays)
            if any(delay.is_refused for delay in delays):
                k.publisher.publish()
                for listener in self.on_review:
                    listener(stack)
            if delays:
                due = k.clock.now() + backoff * k.timing.retry_s * k.rng.uniform(0.75, 1.25)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                await k.clock.sleep(
                    k.timing.retry_s / 4
                )  # However much changes, the zone is not asked non-stop.
                await k.clock.wait(case.changed, until=due)
            elif not case.changed.is_set:
                del self._cases[stack]
                return

    async def _fill(self, request: Verified[Request], group: Group) -> Delay | None:
        """Fills what it can. Returns why some slots still wait, if any do."""
        k, instance = self._k, Instance(self._k.records, request.record)
        stack, vacant = request.record.stack.name, self._vacancies(request, group)
        if vacant and group.near and not instance.anchors(group, k.membership):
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
        k, (only, avoid, _) = self._k, sample.terms
        if only and group.claims:
            for replica in [vacancy.slot.replica for vacancy in vacant()]:
                zone = Instance(k.records, request.record).zone_of(group, replica)
                await offer(k, request.record, group, [replica], only, zone)
            return []
        may_leave = Instance(k.records, request.record).may_bind_elsewhere(group, k.membership)
        if may_leave and group.chooses_zone:
            await self._bind_elsewhere(request.record, group, vacant, (k.zone,))
        candidates = [only] if only else [node for node in k.membership.members if node not in avoid]
        auction = Auction(k, self._loads, request, group, vacant)
        bids = await auction.run(candidates)
        if may_leave and vacant() and not auction.by_data and not any(bid.scores for bid in bids):
            await self._bind_elsewhere(request.record, group, vacant, ())
        return bids

    async def _bind_elsewhere(
        self, request: Request, group: Group, vacant: Callable[[], list[Vacancy]], also: tuple[str, ...]
    ) -> None:
        """Offers new data to the nodes that other zones name. Such a node takes it up, or releases it."""
        k, instance, stack = self._k, Instance(self._k.records, request), request.stack.name
        bid_request = BidRequest(stack, group, len(vacant()), anchors=instance.anchors(group, k.membership))
        bids = await self._zone_scheduler.request_bids(ZoneBidRequest(bid_request, also))
        self.notes[stack, group.name] = explain(bids, k.zone)
        replicas = [vacancy.slot.replica for vacancy in vacant()]
        copies = Counter(instance.zone_of(group, n) for n in range(group.replicas) if n not in replicas)
        for replica, (zone, node) in zip(replicas, share_out(group, bids, copies, k.zone), strict=False):
            if zone != k.zone:
                await offer(k, request, group, [replica], node, zone)

    def _tracker(
        self, request: Verified[Request], group: Group, lot: list[Vacancy]
    ) -> Callable[[], list[Vacancy]]:
        terms = {vacancy.slot: vacancy.terms for vacancy in lot}
        return lambda: [v for v in self._vacancies(request, group) if terms.get(v.slot) == v.terms]

    def _ration(self, vacant: list[Vacancy]) -> list[Vacancy]:
        """A node that may be the one cut off takes over one slot at a time."""
        k, now = self._k, self._k.clock.now()
        refills = [vacancy for vacancy in vacant if vacancy.is_refill]
        if not refills or not k.membership.may_be_cut_off(now):
            return vacant
        granted = refills[:1] if now >= self._next_refill_at else []
        if granted:
            self._next_refill_at = now + k.timing.refill_interval_s
        return [vacancy for vacancy in vacant if not vacancy.is_refill or vacancy in granted]


def _has_let_go(old: TaskList, new: TaskList) -> bool:
    """Whether a task or a taint has gone or changed, which may have made room or left a slot vacant."""
    kept = {(task.slot, task.revision, task.trouble, task.shed, task.yields) for task in new.tasks}
    specs = ((task.slot, task.revision, task.trouble, task.shed, task.yields) for task in old.tasks)
    return not kept.issuperset(specs) or not set(new.taints).issuperset(old.taints)
