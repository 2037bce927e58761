"""How much memory this node's tasks need, which can be more than they are seen to use.

A container that keeps being killed is small or absent in every sample, and one that has just moved here has
yet to grow. By their use alone, a node in a loop of kills would look as if it had room.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fogorch.records.tasks import Slot
from fogorch.spec.resources import Resources
from fogorch.spec.usage import Usage
from node_agent.monitor.monitor import Monitor
from node_agent.monitor.samples import Sample, Subject
from node_agent.runtime.interface import OomCause
from node_agent.task_table.table import LocalTask, TaskTable

_KEPT_S = 300
"""This outlasts the longest pause before a restart, with time to grow back."""


class _Expected(NamedTuple):
    revision: str
    size_bytes: float
    kills: int
    until: float


def use_of(local: LocalTask, containers: Mapping[Subject, Usage], metric: str) -> float:
    task, services = local.task, {service.name for service in local.group.services}
    return sum(
        usage.get(metric, 0)
        for subject, usage in containers.items()
        if subject.stack == task.stack and subject.replica == task.replica and subject.service in services
    )


@dataclass(eq=False, repr=False)
class MemoryDemand:
    """Only the host's shortage counts. A container's own limit would kill it on any node."""

    _now: Callable[[], float]
    _table: TaskTable
    _monitor: Monitor

    def __post_init__(self) -> None:
        self._expected: dict[Slot, _Expected] = {}
        self._killed: list[Subject] = []
        self._previous = self._latest = self._monitor.sample
        self._sizes_before: dict[Slot, float] = {}

    @property
    def unseen_bytes(self) -> float:
        """What the tasks need beyond what the latest sample shows."""
        if not self._expected:
            return 0
        held = filter(None, map(self._table.get, self._expected))
        return sum(self.size_of(local) - self._used_by(local, self._latest) for local in held)

    @property
    def load(self) -> Resources:
        """The host's load, with that included."""
        used, unseen = self._monitor.used, round(self.unseen_bytes)
        return replace(used, memory_bytes=used.memory_bytes + unseen) if unseen else used

    @property
    def has_kills(self) -> bool:
        """Whether a task that is still here has lately been killed."""
        return bool(self._expected) and any(expected.kills for expected in self._expected.values())

    def size_of(self, local: LocalTask) -> float:
        """For one that was killed, the least that it can be."""
        expected = self._expected_of(local)
        return max(self._used_by(local, self._latest), expected.size_bytes if expected else 0)

    def kills_of(self, local: LocalTask) -> int:
        expected = self._expected_of(local)
        return expected.kills if expected else 0

    def expect(self, local: LocalTask, size_bytes: float, kills: int = 0) -> None:
        until = self._now() + _KEPT_S
        self._expected[local.task.slot] = _Expected(local.group.revision, size_bytes, kills, until)

    def on_out_of_memory(self, subject: Subject, cause: OomCause) -> None:
        is_news = cause is OomCause.HOST and subject not in self._latest.oom_killed
        if is_news and (found := self._table.find(*subject[:3])):
            self._killed.append(subject)
            # The latest sample may have been taken after its death.
            self._sizes_before[found[0].task.slot] = self._used_by(found[0], self._previous)

    def on_sample(self, sample: Sample) -> None:
        self._previous, self._latest = self._latest, sample
        if self._killed or sample.oom_killed:
            self._note_kills([*self._killed, *sample.oom_killed])
            self._killed, self._sizes_before = [], {}
        if self._expected:
            now, held = self._now(), filter(None, map(self._table.get, self._expected))
            kept = ((local.task.slot, self._expected_of(local)) for local in held)
            self._expected = {slot: each for slot, each in kept if each and now < each.until}

    def _note_kills(self, subjects: Collection[Subject]) -> None:
        """The host was full at each kill. So what the other work left of it, the victims had taken."""
        found = filter(None, (self._table.find(*subject[:3]) for subject in subjects))
        victims = {local.task.slot: local for local, _ in found}
        others = max(
            sample.host.get("memory", 0) - sum(self._used_by(local, sample) for local in victims.values())
            for sample in (self._previous, self._latest)
        )
        seen = {
            slot: max(self.size_of(t), self._used_by(t, self._previous), self._sizes_before.get(slot, 0))
            for slot, t in victims.items()
        }
        unexplained = max(0, self._monitor.capacity.memory_bytes - others - sum(seen.values()))
        for slot, local in victims.items():
            size_bytes = seen[slot] + unexplained / len(victims)
            if all(limits := [service.limits.memory_bytes for service in local.group.services]):
                size_bytes = min(size_bytes, sum(limits))
            self.expect(local, size_bytes, self.kills_of(local) + 1)

    def _expected_of(self, local: LocalTask) -> _Expected | None:
        expected, task = self._expected.get(local.task.slot), local.task
        is_over = task.stopping or task.is_finished
        return expected if expected and expected.revision == local.group.revision and not is_over else None

    def _used_by(self, local: LocalTask, sample: Sample) -> float:
        return use_of(local, sample.containers, "memory")
