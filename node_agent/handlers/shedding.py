"""Offers a task to other nodes, within limits that keep work from being passed around.

An offered task runs on until its new copy does, and simply stays if no node takes it. Flapping is ruled out
three times over. A node has a budget of moves a day. A slot carries a count of its moves with it, and stays
for a day after the third. And a node takes a task only if it would not be full with it.

A kill costs more than a move, so the first two give way to it. The third is enough then: a killed task is
offered with all the room that it had, so each move is to a node with more, and the moves come to an end.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from fogorch.records.tasks import Destination, MoveReason, Slot
from fogorch.rpc.messages import MoveAnswer, MoveOrder
from fogorch.spec.ranking import rank
from fogorch.spec.resources import AXES, Resources
from fogorch.spec.usage import to_resources
from node_agent.clock import Clock, sleep
from node_agent.detect.memory_demand import MemoryDemand, use_of
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.membership.members import Membership
from node_agent.monitor.monitor import Monitor
from node_agent.routines import Routines
from node_agent.scheduler import rebalancing
from node_agent.scheduler.copies import Copy, copies_by_replica, is_too_far
from node_agent.scheduler.planners import Planners
from node_agent.settings import Responses, Timing
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask, TaskTable

MOVES_IN_A_ROW = 3
_DAY_S = 86400
_PATIENCE = 30
"""In multiples of `Timing.retry_s`."""
_LONGEST_HANDOVER_S = 3600
_REST_S = 45
"""While memory is short, this is how soon a task that nobody took is offered again."""


class Urgency(Enum):
    ROUTINE = auto()
    REBALANCING = auto()
    """It is better off elsewhere. No load has to settle here between one task and the next."""
    ORDERED = auto()
    """A user has asked for that. It takes nothing from the budget."""
    PRESSURE = auto()
    """Memory is about to run out. The node need not wait between one task and the next."""
    KILLS = auto()
    """It has run out. No budget or cool-down holds."""


_SHORT_OF_MEMORY = (Urgency.PRESSURE, Urgency.KILLS)


@dataclass(slots=True)
class _Stay:
    """A task's time on this node."""

    since: float
    offers: int = 0
    offered_at: float = 0.0
    rests_until: float = 0.0
    token: str = ""
    """The part of the budget that its offer holds."""


@dataclass(eq=False, repr=False)
class Shedder:
    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _events: EventLog
    _instances: Instances
    _membership: Membership
    _planners: Planners
    _table: TaskTable
    _monitor: Monitor
    _demand: MemoryDemand
    _cool_downs: CoolDowns
    _rules: Responses

    def __post_init__(self) -> None:
        self._stays: dict[tuple[Slot, int], _Stay] = {}
        self.on_tasks()

    def on_tasks(self) -> None:
        now, tasks = self._clock.now(), ((local.task.slot, local.task.attempt) for local in self._table)
        self._stays = {task: self._stays.get(task) or _Stay(now) for task in tasks}

    def move(
        self,
        local: LocalTask,
        why: str,
        urgency: Urgency = Urgency.ROUTINE,
        peak_bytes: float = 0,
        to: Destination | None = None,
    ) -> str:
        """Returns the reason if it may not be moved. Its next node must have room for `peak_bytes` too.

        Given `to`, it is offered to no other place.
        """
        slot, stay, rules = local.task.slot, self._stay(local), self._rules
        if obstacle := self.obstacle(local, urgency):
            return obstacle
        if urgency is Urgency.ROUTINE and self._cool_downs.holds("shed"):
            return f"{self._me} offered other work a short while ago"
        budget = 0 if urgency is Urgency.ORDERED else rules.moves_per_day
        tokens = (f"move budget {number}" for number in range(budget))
        stay.token = next((token for token in tokens if self._cool_downs.take(token, _DAY_S)), "")
        is_free = urgency is Urgency.ORDERED or (urgency is Urgency.KILLS and rules.moves_per_day)
        if not stay.token and not is_free:
            return f"{self._me} has used its budget of {rules.moves_per_day} moves a day"
        # Twice as long, so that an overloaded node tries its next heaviest task in between.
        is_news = self._cool_downs.take(f"move {slot}", 2 * rules.cool_down_s)
        if not to:
            self._cool_downs.take("shed", rules.cool_down_s)
        stay.offers, stay.offered_at = stay.offers + 1, self._clock.now()
        load = self._load(local, urgency, peak_bytes)
        self._table.annotate(slot, shed=load, moves=self._moves(local), destination=to)
        if to:
            place = to.node if to.zone == self._instances.zone else f"zone {to.zone}"
            self._events.record("rebalancing", f"{slot} is offered to {place}: {why}", slot.stack)
        elif is_news:
            self._events.record("shedding", f"{slot} is offered to other nodes: {why}", slot.stack)
        self._routines.spawn(self._follow(slot, stay, stay.offers, is_news=is_news))
        return ""

    async def on_offer(self, caller: str, order: MoveOrder) -> MoveAnswer:
        local = self._table.get(Slot(order.stack, order.group, order.replica))
        if not local or local.task.attempt != order.attempt:
            return MoveAnswer(f"it is no longer on {self._me}")
        if obstacle := self._check_order(caller, local, order.to):
            return MoveAnswer(obstacle)
        urgency = Urgency.ORDERED if order.is_by_user else Urgency.REBALANCING
        return MoveAnswer(self.move(local, order.why[:200], urgency, to=order.to))

    def shed_heaviest(self, metric: str, why: str) -> str:
        """Returns the reason if nothing may be moved."""
        movable = [t for t in self._table if not self.obstacle(t) and metric not in t.group.tolerates]
        if not movable:
            return "no task here may be moved now"
        return self.move(max(movable, key=lambda local: self.weight(local, metric)), why)

    def weight(self, local: LocalTask, metric: str) -> float:
        """What it uses beyond its reservation. That is 0 or less for a task that keeps within it."""
        reserved = sum((service.reservations for service in local.group.services), Resources())
        if metric == "memory":
            return self._demand.size_of(local) - reserved.memory_bytes
        used = use_of(local, self._monitor.load.containers, metric)
        return used - reserved.cpu_millis / 1000 if metric == "cpu" else used

    def obstacle(self, local: LocalTask, urgency: Urgency = Urgency.ROUTINE) -> str:
        """Says why this task may not be moved, whatever is left of the node's budget."""
        task, stay, now = local.task, self._stay(local), self._clock.now()
        if local.is_tied:
            return "it is tied to this node"
        instance = self._instances.get(task.stack)
        if instance and (stranded := rebalancing.check_companions(instance.stack, local.group)):
            return stranded
        if task.stopping or task.trouble or task.shed or task.is_finished:
            return "it is on its way out already"
        if urgency is Urgency.ORDERED:
            return ""
        if urgency in _SHORT_OF_MEMORY and now < stay.rests_until:
            return "no node took it a moment ago"
        if urgency is Urgency.KILLS:
            return ""
        is_new_here = task.moves and now - stay.since < self._rules.cool_down_s
        if is_new_here or (urgency is not Urgency.PRESSURE and self._cool_downs.holds(f"move {task.slot}")):
            return "it was moved, or offered, a short while ago"
        if self._moves(local) >= MOVES_IN_A_ROW:
            return f"it has been moved {MOVES_IN_A_ROW} times in a row, and stays for a day"
        return ""

    def offered_for_s(self, local: LocalTask) -> float:
        return self._clock.now() - self._stay(local).offered_at

    def is_taken(self, local: LocalTask) -> bool:
        """Whether a new copy of an offered task is on its way, in this zone or in another."""
        task, instance = local.task, self._instances[local.task.stack]
        if instance.slot_assignment(local.group, task.replica).zone != self._instances.zone:
            return True
        copies = copies_by_replica(instance.tasks, task.group).get(task.replica, ())
        return any(new.attempt > task.attempt and not (new.stopping or new.trouble) for _, new in copies)

    def withdraw(self, local: LocalTask) -> None:
        """Takes an offer back. It costs nothing of the budget unless a node had taken it."""
        stay = self._stay(local)
        if not self.is_taken(local):
            self._cool_downs.lift(stay.token)
        stay.token, stay.rests_until = "", self._clock.now() + _REST_S
        self._table.annotate(local.task.slot, shed=None)

    def _check_order(self, caller: str, local: LocalTask, to: Destination) -> str:
        """No user signs an order, so the host holds its sender to the rules of rebalancing."""
        task, instance = local.task, self._instances.find(local.task.stack)
        if caller != rank(task.stack, self._membership.stewards(self._instances.protocol_of(task.stack)))[0]:
            return f"{caller} is not the steward of {task.stack}"
        if not (group := instance.stack.group(task.group)):
            return "it is on its way out already"
        planner = self._planners.of(instance, group)
        if to.zone != self._instances.zone and not rebalancing.may_change_zone(planner):
            return "it may not leave its zone"
        reasons = (MoveReason.LATENCY,) if is_too_far(task, group) else ()
        return rebalancing.obstacle(planner, rebalancing.Misplaced(Copy(self._me, task), reasons))

    def _load(self, local: LocalTask, urgency: Urgency, peak_bytes: float) -> Resources:
        """What a node must have to spare. When memory runs out, a busy CPU is the lesser evil."""
        size_bytes = round(max(peak_bytes, self._demand.size_of(local)))
        if urgency in _SHORT_OF_MEMORY:
            return Resources(memory_bytes=size_bytes)
        load = to_resources({axis: use_of(local, self._monitor.load.containers, axis) for axis in AXES})
        return replace(load, cpu_millis=max(1, load.cpu_millis), memory_bytes=size_bytes)

    def _stay(self, local: LocalTask) -> _Stay:
        return self._stays[local.task.slot, local.task.attempt]

    def _moves(self, local: LocalTask) -> int:
        return local.task.moves if self._clock.now() - self._stay(local).since < _DAY_S else 0

    async def _follow(self, slot: Slot, stay: _Stay, offer: int, *, is_news: bool) -> None:
        """Takes the offer back if no node wants it, or if the new copy never comes to run."""
        while True:
            await sleep(_PATIENCE * self._timing.retry_s)
            held = self._table.get(slot)
            if not held or held.task.stopping or self._stay(held) is not stay or stay.offers != offer:
                return
            if not self.is_taken(held) or self.offered_for_s(held) >= _LONGEST_HANDOVER_S:
                break
        if held.task.shed or stay.token:
            self.withdraw(held)
        if is_news:
            self._events.record("staying", f"{slot} stays: no other node took it over", slot.stack)
