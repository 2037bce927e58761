"""Offers work to other nodes, when this one stays overloaded or an anomaly's handler says so.

An offered task runs on until its new copy does, and simply stays if no node takes it. Flapping is ruled out
three times over. A node has a budget of moves a day. A slot carries a count of its moves with it, and stays
for a day after the third. And a node takes a task only if it is untainted, and would not be full with it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fogorch.records.taints import Effect
from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.usage import to_resources
from node_agent.clock import Clock, sleep
from node_agent.detect.taint_detector import TaintDetector
from node_agent.handlers.cool_downs import CoolDowns
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample
from node_agent.routines import Routines
from node_agent.scheduler.copies import copies_by_replica
from node_agent.settings import Responses, Timing
from node_agent.store.event_log import EventLog
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.task_table.table import LocalTask, TaskTable

MOVES_IN_A_ROW = 3
_DAY_S = 86400
_PATIENCE = 30
"""In multiples of `Timing.retry_s`."""
_LONGEST_HANDOVER_S = 3600
_SHED = ("cpu", "memory")  # Work without data frees next to no disk.


@dataclass(eq=False, repr=False)
class Shedder:
    _me: str
    _timing: Timing
    _clock: Clock
    _routines: Routines
    _events: EventLog
    _zone_tasks: ZoneTasks
    _table: TaskTable
    _monitor: Monitor
    _taints: TaintDetector
    _cool_downs: CoolDowns
    _rules: Responses

    def __post_init__(self) -> None:
        self._full_since: dict[str, float] = {}
        self._held_since: dict[tuple[Slot, int], float] = {}

    def move(self, local: LocalTask, why: str) -> str:
        """Returns the reason if it may not be moved."""
        slot = local.task.slot
        if obstacle := self._obstacle(local):
            return obstacle
        if self._cool_downs.holds("shed"):
            return f"{self._me} offered other work a short while ago"
        tokens = (f"move budget {number}" for number in range(self._rules.moves_per_day))
        token = next((token for token in tokens if self._cool_downs.take(token, _DAY_S)), None)
        if not token:
            return f"{self._me} has used its budget of {self._rules.moves_per_day} moves a day"
        # Twice as long, so that an overloaded node tries its next heaviest task in between.
        self._cool_downs.take(f"move {slot}", 2 * self._rules.cool_down_s)
        self._cool_downs.take("shed", self._rules.cool_down_s)
        load = sum(map(to_resources, self._usages(local)), Resources())
        self._table.annotate(slot, shed=load, moves=self._moves(local))
        self._events.record("shedding", f"{slot} is offered to other nodes: {why}", slot.stack)
        self._routines.spawn(self._follow(slot, local.task.attempt, token))
        return ""

    def shed_heaviest(self, metric: str, why: str) -> str:
        """Returns the reason if nothing may be moved."""
        movable = [t for t in self._table if not self._obstacle(t) and metric not in t.group.tolerates]
        if not movable:
            return "no task here may be moved now"
        heaviest = max(movable, key=lambda local: sum(use.get(metric, 0) for use in self._usages(local)))
        return self.move(heaviest, why)

    def on_sample(self, _: Sample) -> None:
        now, rules = self._clock.now(), self._rules
        self._cool_downs.expire()
        if not (self._held_since or self._full_since or self._taints.current or self._table):
            return
        tasks = ((local.task.slot, local.task.attempt) for local in self._table)
        self._held_since = {task: self._held_since.get(task, now) for task in tasks}
        full = (t.name for t in self._taints.current if t.effect is Effect.FULL and t.name in _SHED)
        self._full_since = {axis: self._full_since.get(axis, now) for axis in full}
        for axis, since in self._full_since.items():
            if now - since >= rules.shed_after_s:
                self.shed_heaviest(axis, f"the {axis} of {self._me} stays nearly full")

    def _obstacle(self, local: LocalTask) -> str:
        task = local.task
        if local.is_tied:
            return "it is tied to this node"
        if task.stopping or task.trouble or task.shed or task.is_finished:
            return "it is on its way out already"
        is_new_here = task.moves and self._stay_s(local) < self._rules.cool_down_s
        if is_new_here or self._cool_downs.holds(f"move {task.slot}"):
            return "it was moved, or offered, a short while ago"
        if self._moves(local) >= MOVES_IN_A_ROW:
            return f"it has been moved {MOVES_IN_A_ROW} times in a row, and stays for a day"
        return ""

    def _moves(self, local: LocalTask) -> int:
        return local.task.moves if self._stay_s(local) < _DAY_S else 0

    def _stay_s(self, local: LocalTask) -> float:
        now = self._clock.now()
        return now - self._held_since.get((local.task.slot, local.task.attempt), now)

    def _usages(self, local: LocalTask) -> Iterator[dict[str, float]]:
        task, services = local.task, {service.name for service in local.group.services}
        for subject, usage in self._monitor.load.containers.items():
            if (subject.stack, subject.replica) == (task.stack, task.replica) and subject.service in services:
                yield dict(usage)

    async def _follow(self, slot: Slot, attempt: int, token: str) -> None:
        """Takes the offer back if no node wants it, or if the new copy never comes to run."""
        offered_at, is_taken = self._clock.now(), True
        while is_taken and self._clock.now() - offered_at < _LONGEST_HANDOVER_S:
            await sleep(_PATIENCE * self._timing.retry_s)
            held = self._table.get(slot)
            if not held or held.task.stopping or held.task.attempt != attempt:
                return
            copies = copies_by_replica(self._zone_tasks.of(slot.stack), slot.group).get(slot.replica, ())
            is_taken = any(copy.task.attempt > attempt and not copy.task.stopping for copy in copies)
        self._table.annotate(slot, shed=None)
        if not is_taken:
            self._cool_downs.lift(token)
        self._events.record("staying", f"{slot} stays: no other node took it over", slot.stack)
