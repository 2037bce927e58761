"""The tasks that this node has admitted. With these and its own disk it can run them alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fogorch.records.bids import Ballot
from fogorch.records.tasks import FINAL, ServiceStatus, Slot, State, Task
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group, Service
from node_agent.membership.knowledge import Knowledge
from node_agent.store.tables import Table


@dataclass(frozen=True, slots=True)
class Allocation:
    devices: tuple[Accelerator, ...]


@dataclass(frozen=True, slots=True)
class Holding:
    """It has an allocation for each of the group's demands."""

    task: Task
    group: Group
    allocations: tuple[Allocation, ...] = ()

    @property
    def is_tied(self) -> bool:
        """Whether no other node may take it over."""
        return bool(self.group.claims) or self.group.everywhere or self.task.keeps_data

    def devices_of(self, service: str) -> tuple[tuple[Accelerator, ...], ...]:
        owners = (each.name for each in self.group.services for _ in each.accelerators)
        return tuple(a.devices for owner, a in zip(owners, self.allocations, strict=True) if owner == service)


HOLDINGS = Table("holdings", Holding)
BALLOTS = Table("ballots", Ballot)


class Holdings:
    """A task keeps its reservation until its containers are gone."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.on_change: list[Callable[[], None]] = []
        """Told when a task comes, goes or changes its shape, but not when its status changes."""
        self._k = knowledge
        self._held: dict[Slot, Holding] = {}
        self._by_stack: dict[str, dict[Slot, Holding]] = {}
        for holding in knowledge.journal.load(HOLDINGS).values():
            self._index(replace(holding, task=replace(holding.task, trouble="", shed=None, yields=False)))
        self._ballots = knowledge.journal.load(BALLOTS)
        self._troubles: dict[Slot, dict[str, str]] = {}
        self._changed()
        knowledge.bulletin.tasks = lambda: (self._held[slot].task for slot in sorted(self._held))

    def __iter__(self) -> Iterator[Holding]:
        return iter(list(self._held.values()))

    def __len__(self) -> int:
        return len(self._held)

    def get(self, slot: Slot) -> Holding | None:
        return self._held.get(slot)

    def of(self, stack: str) -> list[Holding]:
        return list(self._by_stack.get(stack, {}).values())

    def groups(self, stack: str) -> frozenset[str]:
        return frozenset(holding.group.name for holding in self.of(stack) if not holding.task.stopping)

    def blobs(self) -> set[str]:
        """Those that a container may yet be started with."""
        return {name for holding in self if not holding.task.stopping for name in holding.group.blobs}

    def find(self, stack: str, service: str, replica: int) -> tuple[Holding, Service] | None:
        held = (holding for holding in self.of(stack) if holding.task.replica == replica)
        return next(((h, found) for h in held for found in h.group.services if found.name == service), None)

    def ballots(self, stack: str) -> tuple[Ballot, ...]:
        return tuple(self._ballots[key] for h in self.of(stack) if (key := str(h.task.slot)) in self._ballots)

    def take(
        self, slot: Slot, attempt: int, group: Group, moves: int, allocations: tuple[Allocation, ...]
    ) -> None:
        """Adds a task, or reshapes the one that holds the slot. Unchanged services keep their status."""
        old = self._held.get(slot)
        kept = {}
        if old and not old.task.stopping:
            moves = old.task.moves
            pairs = zip(old.group.services, old.task.services, strict=True)
            kept = {service.name: status for service, status in pairs if service in group.services}
        services = tuple(kept.get(service.name, ServiceStatus(service.name)) for service in group.services)
        self._troubles.pop(slot, None)
        task = Task(*slot, attempt, group.revision, services, moves=moves)
        self._put(Holding(task, group, allocations))
        self._changed()

    def restore(self, holding: Holding) -> None:
        """For a task that was admitted before this node lost its state."""
        self._put(holding)
        self._changed()

    def keep_ballot(self, slot: Slot, ballot: Ballot) -> None:
        self._ballots[str(slot)] = ballot
        self._k.journal.put(BALLOTS, str(slot), ballot)

    def stop(self, slot: Slot, why: str) -> None:
        holding = self._held[slot]
        if not holding.task.stopping:
            self._put(replace(holding, task=replace(holding.task, stopping=True)))
            self._k.events.record("stopping", f"{slot}: {why}", slot.stack)
            self._changed()

    def forget(self, slot: Slot) -> None:
        del self._held[slot], self._by_stack[slot.stack][slot]
        if not self._by_stack[slot.stack]:
            del self._by_stack[slot.stack]
        self._troubles.pop(slot, None)
        self._ballots.pop(str(slot), None)
        self._k.journal.put(HOLDINGS, str(slot), None)
        self._k.journal.put(BALLOTS, str(slot), None)
        self._changed()

    def report(self, slot: Slot, services: tuple[ServiceStatus, ...]) -> None:
        holding = self._held[slot]
        if services != holding.task.services:
            # The engine remembers what is running. It need not remember that a job has been done.
            ended = any(
                s.state in (*FINAL, State.STOPPED) and s not in holding.task.services for s in services
            )
            task = replace(holding.task, services=services)
            if task.keeps_data and not holding.task.keeps_data:
                task, ended = self._tied(task), True
            self._put(replace(holding, task=task), lazy=not ended)

    def complain(self, slot: Slot, about: Literal["fit", "start"], trouble: str) -> None:
        """Asks the steward to find the slot another node or, with no trouble, takes that back."""
        holding = self._held[slot]
        if holding.is_tied:
            return
        troubles = self._troubles.setdefault(slot, {})
        troubles[about] = trouble
        trouble = max(troubles.values())
        if trouble != holding.task.trouble:
            self._put(replace(holding, task=replace(holding.task, trouble=trouble)), lazy=True)

    def set_yielding(self, slot: Slot, yields: bool) -> None:
        holding = self._held[slot]
        if yields != holding.task.yields:
            self._put(replace(holding, task=replace(holding.task, yields=yields)), lazy=True)

    def note_misfit(self, slot: Slot, revision: str) -> None:
        holding = self._held[slot]
        if revision != holding.task.misfit:
            self._put(replace(holding, task=replace(holding.task, misfit=revision)), lazy=True)

    def offer(self, slot: Slot, load: Resources, moves: int) -> None:
        """Lets a node that has `load` to spare take the slot over."""
        holding = self._held[slot]
        self._put(replace(holding, task=replace(holding.task, shed=load, moves=moves)), lazy=True)

    def withdraw(self, slot: Slot) -> None:
        holding = self._held[slot]
        self._put(replace(holding, task=replace(holding.task, shed=None)), lazy=True)

    def _tied(self, task: Task) -> Task:
        found = next(f"{each.service}:{path}" for each in task.services for path in each.found_volumes)
        message = f"{task.slot} stays on {self._k.me}, since an image keeps data in {found}; deploy it again"
        self._k.events.record(
            "data-found", f"{message} to bind that, or give it on_loss: replace", task.stack
        )
        self._troubles.pop(task.slot, None)
        return replace(task, trouble="", shed=None)

    def _index(self, holding: Holding) -> None:
        slot = holding.task.slot
        self._held[slot] = self._by_stack.setdefault(slot.stack, {})[slot] = holding

    def _put(self, holding: Holding, *, lazy: bool = False) -> None:
        self._index(holding)
        self._k.journal.put(HOLDINGS, str(holding.task.slot), holding, lazy=lazy)
        self._k.bulletin.touch()

    def _changed(self) -> None:
        self._k.bulletin.touch()
        for listener in self.on_change:
            listener()
