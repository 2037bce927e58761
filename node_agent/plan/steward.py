"""Sees to it that every slot of the stacks in this node's care gets filled.

The steward of a stack is the present member that ranks first for its name. It keeps nothing that the ledger
does not hold, so the next in rank simply carries on. During a partition each side has its own. Slots with
data are auctioned by the stack's binder instead, and wait while that node is away.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from fogorch.core.bids import summarize_refusals
from fogorch.core.bindings import Binding
from fogorch.core.errors import StoreError
from fogorch.core.members import Card, Liveness
from fogorch.core.requests import Request
from fogorch.core.signing import Verified
from fogorch.core.stack import Group
from fogorch.core.tasks import TaskList
from node_agent.cluster.detector import Detector
from node_agent.cluster.knowledge import Knowledge
from node_agent.cluster.ledger import stacks_changed
from node_agent.cluster.loads import Loads
from node_agent.cluster.ranking import ranks_first
from node_agent.cluster.sync import Sync
from node_agent.plan.auction import Auction, offer
from node_agent.plan.slots import Vacancy, vacancies

_MAX_BACKOFF = 16


@dataclass(slots=True)
class _Case:
    """A stack that is being worked on. It is closed once no slot is vacant."""

    changed: asyncio.Event = field(default_factory=asyncio.Event)
    is_stuck: bool = False


class Steward:
    def __init__(self, knowledge: Knowledge, sync: Sync, detector: Detector, loads: Loads) -> None:
        self._k = knowledge
        self._sync = sync
        self._detector = detector
        self._loads = loads
        self._cases: dict[str, _Case] = {}
        self._ranks_first: dict[str, bool] = {}
        self._requested_since_start: set[str] = set()
        self._next_refill_at = 0.0
        self._view_changed = asyncio.Event()
        knowledge.ledger.watch(Request, self._on_request)
        knowledge.ledger.watch(TaskList, self._on_tasks)
        knowledge.ledger.watch(Binding, lambda _, new: self._review(new.record.stack))
        knowledge.ledger.watch(Card, lambda _, new: self._view_changed.set())
        knowledge.membership.on_change.append(self._on_member)
        sync.on_settled.append(self._view_changed.set)

    async def run(self) -> None:
        while True:
            await self._k.clock.wait(self._view_changed)
            for stack in self._k.ledger.requests:
                self._review(stack)

    def _on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        stack = new.record.stack.name
        if not self._sync.settled:
            self._requested_since_start.add(stack)
        self._review(stack)

    def _on_tasks(self, old: Verified[TaskList] | None, new: Verified[TaskList]) -> None:
        for stack in stacks_changed(old, new):
            if stack not in self._cases or not self._cases[stack].is_stuck:
                self._review(stack)
        if old and _has_let_go(old.record, new.record):
            for case in self._cases.values():
                case.changed.set()

    def _on_member(self, node: str, before: Liveness | None, state: Liveness) -> None:
        self._ranks_first.clear()
        self._view_changed.set()
        if state is Liveness.SUSPECT and (hosted := self._k.ledger.task_lists.get(node)):
            # Before its work is moved on hearsay, give it a chance to answer the one who would move it.
            stacks = dict.fromkeys(task.stack for task in hosted.record.tasks)
            if any(map(self._leads, stacks)):
                self._detector.check(node)

    def _leads(self, stack: str) -> bool:
        if stack not in self._ranks_first:
            self._ranks_first[stack] = ranks_first(stack, self._k.me, self._k.membership.present)
        return self._ranks_first[stack]

    def _review(self, stack: str) -> None:
        if stack in self._cases:
            self._cases[stack].changed.set()
        elif (request := self._k.ledger.requests.get(stack)) and any(
            self._vacancies(request, group) for group in request.record.stack.groups
        ):
            self._cases[stack] = _Case()
            self._k.routines.keep(lambda: self._handle(stack))

    def _vacancies(self, request: Verified[Request], group: Group) -> list[Vacancy]:
        """Those that are this node's to fill, right now."""
        k, stack = self._k, request.record.stack.name
        in_charge = request.record.binder == k.me if group.claims else self._leads(stack)
        is_informed = self._sync.settled or stack in self._requested_since_start
        if not (in_charge and is_informed and k.ledger.requests[stack] is request):
            return []
        found = vacancies(k.ledger, k.membership, request.record, group)
        return [vacancy for vacancy in found if self._sync.settled or not vacancy.is_refill]

    async def _handle(self, stack: str) -> None:
        k, case = self._k, self._cases[stack]
        backoff = 1
        while True:
            case.changed.clear()
            request = k.ledger.requests[stack]
            groups = request.record.stack.groups
            reasons = await asyncio.gather(*(self._fill(request, group) for group in groups))
            delays = {group.name: reason for group, reason in zip(groups, reasons, strict=True) if reason}
            k.bulletin.set_delays(stack, delays, local=False)
            case.is_stuck = bool(delays)
            if delays:
                due = k.clock.now() + backoff * k.timing.retry_s * k.rng.uniform(0.75, 1.25)
                backoff = min(2 * backoff, _MAX_BACKOFF)
                await k.clock.sleep(
                    k.timing.retry_s / 4
                )  # However much changes, the zone is not asked non-stop.
                await k.clock.wait(case.changed, until=due)
            elif not case.changed.is_set():
                del self._cases[stack]
                return

    async def _fill(self, request: Verified[Request], group: Group) -> str:
        """Fills what it can. Returns why some slots still wait, if any do."""
        k = self._k
        vacant = self._vacancies(request, group)
        allowed = self._ration(vacant)
        reason = (
            "" if allowed == vacant else "most of the zone is out of reach, so its work is taken over slowly"
        )
        lots: dict[object, list[Vacancy]] = {}
        for vacancy in allowed:
            lots.setdefault(vacancy.terms, []).append(vacancy)
        try:
            for lot in lots.values():
                only, avoid, _ = lot[0].terms
                if only and group.claims:
                    await offer(k, request.record, group, [vacancy.slot.replica for vacancy in lot], only)
                    continue
                candidates = [only] if only else [node for node in k.membership.members if node not in avoid]
                still_vacant = self._tracker(request, group, lot)
                bids = await Auction(k, self._loads, request, group, still_vacant).run(candidates)
                if still_vacant():
                    reason = "being placed" if any(bid.scores for bid in bids) else summarize_refusals(bids)
        except StoreError as error:
            return str(error)
        return reason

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
    kept = {(task.slot, task.revision, task.trouble, task.shed) for task in new.tasks}
    shapes = ((task.slot, task.revision, task.trouble, task.shed) for task in old.tasks)
    return not kept.issuperset(shapes) or not set(new.taints).issuperset(old.taints)
