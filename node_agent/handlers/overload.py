"""Decides when this node sheds work, and how much.

A node that merely stays full sheds one task at a time. One that is running out of memory sheds at once, and
as much as it takes to be no longer full.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fogorch.records.taints import Effect
from fogorch.records.tasks import Slot
from fogorch.spec.usage import to_usage
from node_agent.detect.memory_demand import MemoryDemand
from node_agent.detect.taint_detector import TaintDetector
from node_agent.handlers.shedding import Shedder, Urgency
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample
from node_agent.settings import Responses, Timing
from node_agent.task_table.table import LocalTask, TaskTable

_SHED = ("cpu", "memory")  # Work without data frees next to no disk.
_STALLED = 0.1
"""Memory pressure from which a full node is about to kill. Others stall for their containers' own limits."""
_NEARLY_OUT = 0.95
"""The same as a share of the memory. Some kernels report no pressure, and without swap it comes late."""
_SAMPLES_IN_A_ROW = 2
_FULL_AFTER_A_KILL = 0.9
_GROWTH = 0.5
"""A task that was killed twice is taken to want this much more than it ever got."""
_ANSWER = 4
"""An offer that has stood for this many times `Timing.retry_s` is no longer counted on."""


@dataclass(slots=True)
class _Fullness:
    """Of one resource, while it has the effect `full`. `mean` is the share that has lately been used."""

    since: float
    sampled_at: float
    mean: float

    def add(self, share: float, now: float, over_s: float) -> None:
        weight = (now - self.sampled_at) / over_s if now - self.sampled_at < over_s else 1
        self.sampled_at, self.mean = now, self.mean + weight * (share - self.mean)


class Candidate(NamedTuple):
    """`frees` is the memory that its leaving would. One that is `protected` keeps within its reservation."""

    local: LocalTask
    frees: float
    is_protected: bool


def choose(ranked: Sequence[Candidate], excess: float, unanswered: int) -> list[LocalTask]:
    """Takes enough to free `excess`, and no fewer than nobody has wanted so far, so that the search is short.

    Protected tasks are offered only when no others are left.
    """
    chosen: list[LocalTask] = []
    for candidate in [each for each in ranked if not each.is_protected] or ranked:
        if excess <= 0 and len(chosen) >= unanswered:
            break
        chosen.append(candidate.local)
        excess -= candidate.frees
    return chosen


@dataclass(eq=False, repr=False)
class OverloadRelief:
    _me: str
    _timing: Timing
    _now: Callable[[], float]
    _table: TaskTable
    _monitor: Monitor
    _demand: MemoryDemand
    _taints: TaintDetector
    _shedder: Shedder
    _rules: Responses

    def __post_init__(self) -> None:
        self._full: dict[str, _Fullness] = {}
        self._pressed_samples = 0
        self._offered: set[Slot] = set()
        """For want of memory."""

    def on_sample(self, sample: Sample) -> None:
        full = [t.name for t in self._taints.current if t.effect is Effect.FULL and t.name in _SHED]
        if not (full or self._full or self._offered or self._demand.has_kills):
            return
        now, full_at = self._now(), self._taints.rules.full_at
        capacity = to_usage(self._monitor.capacity)
        shares = {axis: self._monitor.load.host.get(axis, 0) / capacity[axis] for axis in full}
        self._full = {axis: self._full.get(axis) or _Fullness(now, now, shares[axis]) for axis in full}
        share = sample.host.get("memory", 0) / capacity["memory"]
        is_pressed = "memory" in full and (sample.memory_pressure >= _STALLED or share > _NEARLY_OUT)
        self._pressed_samples = self._pressed_samples + 1 if is_pressed else 0
        if self._demand.has_kills:
            self._free_memory(min(full_at["memory"], _FULL_AFTER_A_KILL), Urgency.KILLS)
        elif self._pressed_samples >= _SAMPLES_IN_A_ROW:
            self._free_memory(full_at["memory"], Urgency.PRESSURE)
        elif "memory" not in full:
            self._withdraw_untaken()
        for axis, fullness in self._full.items():
            fullness.add(shares[axis], now, self._rules.shed_after_s)
            # The taint lingers below its threshold, where no move is worth its cost.
            is_above = min(fullness.mean, shares[axis]) > full_at[axis]
            if is_above and now - fullness.since >= self._rules.shed_after_s:
                self._shedder.shed_heaviest(axis, f"the {axis} of {self._me} stays nearly full")

    def _free_memory(self, target: float, urgency: Urgency) -> None:
        shedder, tasks = self._shedder, list(self._table)
        frees = {local.task.slot: self._wanted_by(local) for local in tasks}
        growth = sum(frees.values()) - sum(map(self._demand.size_of, tasks))
        excess = self._demand.load.memory_bytes + growth - target * self._monitor.capacity.memory_bytes
        leaving = [t for t in tasks if t.task.stopping or (t.task.shed and shedder.is_taken(t))]
        excess -= sum(frees[local.task.slot] for local in leaving)
        if excess <= 0:
            self._withdraw_untaken()
            return
        standing = [local for local in tasks if local.task.shed and local not in leaving]
        fresh = [t for t in standing if shedder.offered_for_s(t) < _ANSWER * self._timing.retry_s]
        excess -= sum(frees[local.task.slot] for local in fresh)
        weights = {local.task.slot: shedder.weight(local, "memory") for local in tasks}
        movable = (t for t in tasks if frees[t.task.slot] and self._may_go(t, urgency))
        ranked = [
            Candidate(local, frees[local.task.slot], weights[local.task.slot] <= 0)
            for local in sorted(movable, key=lambda local: -weights[local.task.slot])
        ]
        if fresh and excess <= 0:
            return
        if fresh or excess <= growth:  # A reservation does not give way to a guess.
            ranked = [each for each in ranked if not each.is_protected]
        why = f"{self._me} {'has run' if urgency is Urgency.KILLS else 'is running'} out of memory"
        for local in choose(ranked, excess, len(standing) - len(fresh)):
            if not shedder.move(local, why, urgency):
                self._offered.add(local.task.slot)

    def _wanted_by(self, local: LocalTask) -> float:
        return self._demand.size_of(local) * (1 + _GROWTH if self._demand.kills_of(local) > 1 else 1)

    def _may_go(self, local: LocalTask, urgency: Urgency) -> bool:
        """To tolerate a full node is not to tolerate being killed there."""
        stays = "memory" in local.group.tolerates and not self._demand.kills_of(local)
        return not stays and not self._shedder.obstacle(local, urgency)

    def _withdraw_untaken(self) -> None:
        for local in filter(None, map(self._table.get, sorted(self._offered))):
            if local.task.shed and not self._shedder.is_taken(local):
                self._shedder.withdraw(local)
        self._offered.clear()
