"""The tasks that this node has admitted. With these and its own disk it can run them alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from fogorch.records.bids import SlotAward
from fogorch.records.tasks import FINAL, ServiceStatus, Slot, State, Task
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.stack import Group, Service
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.tables import Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer


@dataclass(frozen=True, slots=True)
class Allocation:
    devices: tuple[Accelerator, ...]


@dataclass(frozen=True, slots=True)
class LocalTask:
    """A task with its spec, and one allocation for each accelerator demand of its group.

    `fallback` is the spec that last worked here, until the present one has passed. `held_s` is how long holds
    have kept its update waiting.
    """

    task: Task
    group: Group
    allocations: tuple[Allocation, ...] = ()
    fallback: Group | None = None
    held_s: float = 0.0

    @property
    def specs(self) -> tuple[Group, ...]:
        """Those that its containers may be started in."""
        return (self.group, self.fallback) if self.fallback else (self.group,)

    @property
    def has_data(self) -> bool:
        return bool(self.group.claims) or self.task.keeps_data

    @property
    def is_tied(self) -> bool:
        """Whether no other node may take it over."""
        return self.has_data or self.group.everywhere

    @property
    def device_ids(self) -> set[str]:
        return {device.id for each in self.allocations for device in each.devices}

    def devices_of(self, service: str) -> tuple[tuple[Accelerator, ...], ...]:
        owners = (each.name for each in self.group.services for _ in each.accelerators)
        return tuple(a.devices for owner, a in zip(owners, self.allocations, strict=True) if owner == service)


LOCAL_TASKS = Table("holdings", LocalTask)
SLOT_AWARDS = Table("ballots", SlotAward)


@dataclass(eq=False, repr=False)
class TaskTable:
    """A task keeps its reservation until its containers are gone."""

    _me: str
    _buffer: WriteBuffer
    _events: EventLog

    def __post_init__(self) -> None:
        self.changed: Signal[[]] = Signal()
        """A task has come, gone or changed its spec."""
        self.updated: Signal[[]] = Signal()
        """Anything about a task has changed, such as its status."""
        self._held: dict[Slot, LocalTask] = {}
        self._by_stack: dict[str, dict[Slot, LocalTask]] = {}
        for local in self._buffer.load(LOCAL_TASKS).values():
            task = replace(local.task, trouble="", shed=None, yields=False, room_for=(), pending=None)
            self._index(replace(local, task=task))
        self._slot_awards = StoredDict(self._buffer, SLOT_AWARDS)
        self._troubles: dict[Slot, dict[str, str]] = {}

    def __iter__(self) -> Iterator[LocalTask]:
        return iter(list(self._held.values()))

    def __len__(self) -> int:
        return len(self._held)

    def tasks(self) -> tuple[Task, ...]:
        return tuple(self._held[slot].task for slot in sorted(self._held))

    def get(self, slot: Slot) -> LocalTask | None:
        return self._held.get(slot)

    def of(self, stack: str) -> list[LocalTask]:
        return list(self._by_stack.get(stack, {}).values())

    def groups(self, stack: str) -> frozenset[str]:
        return frozenset(local.group.name for local in self.of(stack) if not local.task.stopping)

    def blobs(self) -> set[str]:
        """Returns the blobs that a container may still be started with."""
        specs = (spec for local in self if not local.task.stopping for spec in local.specs)
        return {name for spec in specs for name in spec.blobs}

    def find(self, stack: str, service: str, replica: int) -> tuple[LocalTask, Service] | None:
        pairs = ((local, each) for local in self.of(stack) for each in local.group.services)
        return next(((t, s) for t, s in pairs if t.task.replica == replica and s.name == service), None)

    def slot_awards(self, stack: str) -> tuple[SlotAward, ...]:
        return tuple(filter(None, (self._slot_awards.get(str(local.task.slot)) for local in self.of(stack))))

    def take(
        self, slot: Slot, attempt: int, group: Group, moves: int, allocations: tuple[Allocation, ...]
    ) -> None:
        """Adds a task, or changes the spec of the one in the slot."""
        statuses = tuple(ServiceStatus(service.name) for service in group.services)
        new = LocalTask(Task(*slot, attempt, group.revision, statuses, moves=moves), group, allocations)
        old = self._held.get(slot)
        self._troubles.pop(slot, None)
        self.add(_updated(old, new) if old and not old.task.stopping else new)

    def add(self, local: LocalTask) -> None:
        self._put(local)
        self.changed.emit()

    def keep_slot_award(self, slot: Slot, slot_award: SlotAward) -> None:
        self._slot_awards[str(slot)] = slot_award

    def stop(self, slot: Slot, why: str) -> None:
        local = self._held[slot]
        if not local.task.stopping:
            self._put(replace(local, task=replace(local.task, stopping=True)))
            self._events.record("stopping", f"{slot}: {why}", slot.stack)
            self.changed.emit()

    def forget(self, slot: Slot) -> None:
        del self._held[slot], self._by_stack[slot.stack][slot]
        if not self._by_stack[slot.stack]:
            del self._by_stack[slot.stack]
        self._troubles.pop(slot, None)
        self._buffer.put(LOCAL_TASKS, str(slot), None)
        self._slot_awards.pop(str(slot), None)
        self.changed.emit()

    def report(self, slot: Slot, services: tuple[ServiceStatus, ...]) -> None:
        local = self._held[slot]
        if services != local.task.services:
            # The engine remembers what is running. It need not remember that a job has been done.
            ended = any(s.state in (*FINAL, State.STOPPED) and s not in local.task.services for s in services)
            task = replace(local.task, services=services)
            if task.keeps_data and not local.task.keeps_data:
                task, ended = self._tied(task), True
            self._put(replace(local, task=task), lazy=not ended)

    def set_trouble(self, slot: Slot, about: Literal["fit", "start"], trouble: str) -> None:
        """Asks the steward to find another node for the slot. An empty `trouble` takes that back.

        A global task has trouble to `fit` only once its group has replicas, which other nodes may take.
        """
        local = self._held[slot]
        if not (local.has_data if about == "fit" else local.is_tied):
            troubles = self._troubles.setdefault(slot, {})
            troubles[about] = trouble
            self.annotate(slot, trouble=max(troubles.values()))

    def annotate(self, slot: Slot, **fields: Any) -> None:
        """Sets fields of the `Task` that only inform other nodes, and that a crash may lose."""
        local = self._held[slot]
        if any(getattr(local.task, name) != value for name, value in fields.items()):
            self._put(replace(local, task=replace(local.task, **fields)), lazy=True)

    def amend(self, slot: Slot, *, lazy: bool = False, **fields: Any) -> None:
        """Sets fields of the `LocalTask` that its containers do not depend on."""
        self._put(replace(self._held[slot], **fields), lazy=lazy)

    def _tied(self, task: Task) -> Task:
        found = next(f"{each.service}:{path}" for each in task.services for path in each.found_volumes)
        message = f"{task.slot} stays on {self._me}, since an image keeps data in {found}; deploy it again"
        self._events.record("data-found", f"{message} to bind that, or give it on_loss: replace", task.stack)
        self._troubles.pop(task.slot, None)
        return replace(task, trouble="", shed=None)

    def _index(self, local: LocalTask) -> None:
        slot = local.task.slot
        self._held[slot] = self._by_stack.setdefault(slot.stack, {})[slot] = local

    def _put(self, local: LocalTask, *, lazy: bool = False) -> None:
        self._index(local)
        self._buffer.put(LOCAL_TASKS, str(local.task.slot), local, lazy=lazy)
        self.updated.emit()


def _updated(old: LocalTask, new: LocalTask) -> LocalTask:
    """Unchanged services keep their status. A change that has waited for its turn is put on trial."""
    changed = new.group.differences(old.group)
    kept = {status.service: status for status in old.task.services if status.service not in changed}
    statuses = tuple(kept.get(status.service, status) for status in new.task.services)
    task, pending = replace(new.task, services=statuses, moves=old.task.moves), old.task.pending
    if not (pending and pending.ticket and pending.revision == task.revision):
        return replace(new, task=task, held_s=old.held_s)
    has_worked = not any(status.is_broken for status in old.task.services if status.service in changed)
    fallback = old.fallback or (old.group if has_worked and not old.task.failure else None)
    if fallback and fallback.revision == task.revision:
        fallback = None
    unproven = [s.service for s in statuses if s.service in old.task.on_trial and not old.task.has_passed]
    task = replace(task, on_trial=tuple(sorted({*unproven, *new.group.changed_since(old.group)})))
    return replace(new, task=task, fallback=fallback, held_s=old.held_s)
