"""Rebuilds forgotten tasks from the node's last task list and its containers, in specs that users signed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from fogorch.errors import FogorchError
from fogorch.records.blobs import Audience
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.records.tasks import ServiceStatus, Slot, Task
from fogorch.spec.accelerators import Demand, assign
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.blobs.key_store import KeyStore
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import sleep
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.launches import keys_of, launches_of
from node_agent.scheduler.copies import copies_by_replica
from node_agent.settings import Timing
from node_agent.store.instances import Instance
from node_agent.store.records import RecordStore
from node_agent.task_table.table import Allocation, LocalTask, TaskTable

_FETCH_TRIES = 8


class _Option(NamedTuple):
    """A spec that a slot may have had. `matches` counts the containers that are as it says."""

    instance: Instance
    slot: Slot
    group: Group
    matches: int
    is_listed: bool

    @property
    def rank(self) -> tuple[int, ...]:
        """The spec that matches most containers wins, then the listed one, and then the newest.

        Containers do not show what was reserved for them, so of those that match, the smallest comes first.
        """
        size = self.group.declared if self.matches else Resources()
        return self.matches, self.is_listed, -size.memory_bytes, -size.cpu_millis


@dataclass(eq=False, repr=False)
class TaskRestorer:
    _me: str
    _timing: Timing
    _routines: Routines
    _records: RecordStore
    _membership: Membership
    _engine: Engine
    _table: TaskTable
    _transfers: BlobTransfers
    _keys: KeyStore

    def restore(
        self, instances: Iterable[Instance], listed: Mapping[Slot, Task], held: Mapping[Slot, LocalTask]
    ) -> list[Slot]:
        """Returns the slots that no longer fit. What runs as its spec says gets its room first."""
        options = [option for instance in instances for option in self._options(instance, listed, held)]
        best: dict[Slot, _Option] = {}
        unfit = []
        for option in sorted(options, key=lambda option: option.rank, reverse=True):
            instance, slot, group = option.instance, option.slot, option.group
            # A lesser spec will do only if it has the same containers, or they would change to it unasked.
            first = best.setdefault(slot, option)
            is_as_good = option is first or option.matches == first.matches > 0
            is_taken = self._table.get(slot) or any(self._table.find(*key) for key in keys_of(slot, group))
            if is_as_good and not is_taken:
                if self._fits(group):
                    self._add(instance, slot, group, listed.get(slot), held.get(slot))
                elif instance.stack.group(slot.group):
                    unfit.append(slot)
        return [slot for slot in dict.fromkeys(unfit) if not self._table.get(slot)]

    def _options(
        self, instance: Instance, listed: Mapping[Slot, Task], held: Mapping[Slot, LocalTask]
    ) -> Iterator[_Option]:
        stack, containers = instance.name, self._engine.survey.containers
        replicas = sorted({replica for name, _, replica in (*containers, *listed) if name == stack})
        stored = (local.group for slot, local in held.items() if slot.stack == stack)
        specs = [*self._specs(instance), *stored] if replicas else []
        for slot, group in ((Slot(stack, g.name, replica), g) for replica in replicas for g in specs):
            launches = launches_of(self._me, slot, self._keys.as_run(stack, group))
            launches = [launch for launch in launches if launch.key in containers]
            matches = sum(launch.revision == containers[launch.key].revision for launch in launches)
            task = listed.get(slot)
            is_listed = bool(task and task.revision == group.revision and not task.stopping)
            if launches or (is_listed and instance.stack.group(slot.group)):
                yield _Option(instance, slot, group, matches, is_listed)

    def _fits(self, group: Group) -> bool:
        others = [local.group for local in self._table]
        declared = sum((other.declared for other in others), group.declared)
        has_room = declared.fits_within(self._membership.own.record.capacity)
        return has_room and not any(map(group.clashes_with, others))

    def _specs(self, instance: Instance) -> Iterator[Group]:
        """Yields every spec that a container of the instance may have, the newest first."""
        yield from instance.request.specs
        if signed := self._records.get(Request, request_key(instance.name)):
            yield from signed.record.specs
        past = filter(None, (self._records.get(PastVersion, key) for key in past_version_keys(instance.name)))
        for entry in sorted(past, key=lambda entry: -entry.record.counter):
            yield from entry.record.stack.groups

    def _add(
        self, instance: Instance, slot: Slot, group: Group, listed: Task | None, held: LocalTask | None
    ) -> None:
        allocations = held.allocations if held and held.group == group else self._allocate(slot, group)
        if allocations is None:
            return
        known = [task for task in (listed, held and held.task) if task]
        last = max(known, key=lambda task: task.attempt, default=None)
        statuses = tuple(ServiceStatus(service.name) for service in group.services)
        if last and last.revision == group.revision:
            statuses = last.services
        copies = copies_by_replica(instance.tasks, slot.group).get(slot.replica, [])
        move = instance.request.move_of(slot.group, slot.replica)
        next_attempt = max([move.attempt if move else 1, *(copy.task.attempt + 1 for copy in copies)])
        task = Task(*slot, last.attempt if last else next_attempt, group.revision, statuses)
        task = replace(task, stopping=not instance.stack.group(slot.group), moves=last.moves if last else 0)
        self._table.add(LocalTask(task, group, allocations))
        for name in () if task.stopping else group.blobs:
            self._routines.spawn(self._fetch(name, Audience(slot.stack, instance.home, group.constraints)))

    def _allocate(self, slot: Slot, group: Group) -> tuple[Allocation, ...] | None:
        """Each service gets the devices that its container has. Without one, it gets free ones."""
        containers = self._engine.survey.containers
        devices = self._membership.own.record.accelerators
        taken = {name for local in self._table for name in local.device_ids}
        taken |= {name for container in containers.values() for name in container.device_ids}
        allocations: list[Allocation] = []
        for key, service in zip(keys_of(slot, group), group.services, strict=True):
            own = containers[key].device_ids if key in containers else ()
            found = assign(service.accelerators, (device for device in devices if device.id in own), ())
            if isinstance(found, Demand):
                found = assign(service.accelerators, devices, taken.difference(own))
            if isinstance(found, Demand):
                return None
            taken |= {device.id for each in found for device in each}
            allocations += map(Allocation, found)
        return tuple(allocations)

    async def _fetch(self, name: str, audience: Audience) -> None:
        """Fetches a blob even though its container runs, since no peer may be in reach at its next start."""
        for tries in range(_FETCH_TRIES):
            with suppress(FogorchError):
                return await self._transfers.fetch(name, audience)
            await sleep(self._timing.retry_s * 2**tries)
        return None
