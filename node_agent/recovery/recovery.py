"""Takes a node's tasks back after it has lost some or all of its state.

Promise: no container and no data is removed because something was forgotten. While its write buffer has gaps,
the node starts only containers that it has, and does not bid, publish, steward, bind, vote or hand data over.
The gaps close once it has caught up with every member that is present, if that makes a majority. If it does
not, any one of them will do after an absence has passed. A node that reaches none of its peers waits.

Tasks are then made of the node's last list and of its containers, in specs that a user signed. A container of
a stack that nobody knows is left as it is, until a request names that stack.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from fogorch.errors import FogorchError
from fogorch.records.blobs import Audience
from fogorch.records.requests import Request, request_key
from fogorch.records.rollouts import PastVersion, past_version_keys
from fogorch.records.tasks import ServiceStatus, Slot, Task
from fogorch.security.signing import Verified
from fogorch.spec.accelerators import Demand, assign
from fogorch.spec.resources import Resources
from fogorch.spec.stack import Group
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import Clock, sleep
from node_agent.gossip.anti_entropy import AntiEntropy
from node_agent.membership.members import Membership
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ContainerKey
from node_agent.runtime.launches import keys_of, launches_of
from node_agent.scheduler.copies import copies_by_replica
from node_agent.settings import Timing
from node_agent.signals import Signal
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.write_buffer import WriteBuffer
from node_agent.store.zone_tasks import ZoneTasks
from node_agent.task_table.publisher import StatusPublisher
from node_agent.task_table.table import Allocation, LocalTask, TaskTable
from node_agent.volumes.manager import VolumeManager

_FANOUT = 4
_FETCH_TRIES = 8

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Recovery:
    _me: str
    _timing: Timing
    _clock: Clock
    _rng: Random
    _routines: Routines
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _zone_tasks: ZoneTasks
    _membership: Membership
    _publisher: StatusPublisher
    _anti_entropy: AntiEntropy
    _engine: Engine
    _table: TaskTable
    _volumes: VolumeManager
    _transfers: BlobTransfers

    def __post_init__(self) -> None:
        self.tasks_restored: Signal[[]] = Signal()
        self._heard = {self._me}
        self._claimed: set[str] = set()
        """The stacks whose containers have been matched with tasks."""

    async def begin(self) -> None:
        """Comes before the supervisor's first pass."""
        buffer = self._buffer
        await self._engine.look()
        strays = [key for key in sorted(self._engine.survey.containers) if not self._table.of(key.stack)]
        if strays and not buffer.losses:
            buffer.note_loss(f"its state does not know the container {strays[0]}")
        if not buffer.losses:
            return
        message = f"{'; '.join(buffer.losses)}; {self._me} keeps its containers, and recovers from its peers"
        log.error("%s", message)
        self._events.record("state-damaged", message)
        for local in self._table:
            if local.task.stack not in self._instances:
                self._table.forget(local.task.slot)
        self._routines.keep(self._run)

    def spares(self, key: ContainerKey) -> bool:
        """Whether a container that no task wants may belong to one that this node has forgotten."""
        return bool(self._buffer.losses) and key.stack not in self._claimed

    def on_caught_up(self, node: str) -> None:
        if self._buffer.has_gaps:
            self._heard.add(node)

    async def _run(self) -> None:
        for name, info in list(self._transfers.blob_store.index.items()):
            with suppress(FogorchError):
                await self._transfers.blob_store.open(
                    name, info.audience.stack
                )  # That drops one whose blob is lost.
        if self._buffer.has_gaps:
            await self._catch_up()
            self._close_gaps()
        while not self._claim_all():
            await sleep(5 * self._timing.retry_s)
        self._buffer.forget_losses()

    async def _catch_up(self) -> None:
        members = self._membership.members
        patient_until = self._clock.now() + self._timing.absence_s
        while True:
            unheard = [node for node in self._membership.present if node not in self._heard]
            is_alone = len(self._heard) == 1
            if not unheard and not is_alone and 2 * len(self._heard) > len(members):
                return
            # A founder that knows nobody may have peers all the same. They will call it.
            if self._clock.now() >= patient_until and (not is_alone or len(members) == 1):
                return
            for node in self._rng.sample(unheard, min(_FANOUT, len(unheard))):
                self._anti_entropy.start(node)
            await sleep(self._timing.probe_interval_s / 2)

    def _close_gaps(self) -> None:
        held = list(self._table)
        own = self._zone_tasks.lists.get(self._me)
        listed = {task.slot: task for task in (own.record.tasks if own else ())}
        slot_awards = {
            Slot(s, b.group, b.replica): b for s in self._instances for b in self._table.slot_awards(s)
        }
        for local in held:
            self._table.forget(local.task.slot)
        for stack in self._instances:
            self._claim(stack, listed, {h.task.slot: h for h in held if h.task.stack == stack})
        for slot in filter(self._table.get, slot_awards):
            self._table.keep_slot_award(slot, slot_awards[slot])
        # A member that was not heard may know of an `rm --volumes` from before the data here was made.
        is_sure = self._heard >= self._membership.members.keys()
        self._volumes.mark_anew(list(filter(self._may_have_data, self._instances)), is_sure=is_sure)
        self._buffer.set_gaps(False)
        self._publisher.touch()
        self.tasks_restored.emit()
        message = f"{self._me} has {len(self._table)} tasks, after hearing from {len(self._heard) - 1} peers"
        if strays := [str(key) for key in self._unclaimed()]:
            message += f"; no request names {', '.join(strays)}, so deploy that again to take it over"
        self._events.record("recovered", message)

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        if self._buffer.losses and not self._buffer.has_gaps:
            self._claim_all()

    def _claim_all(self) -> bool:
        """Returns whether every container is accounted for."""
        for key in self._unclaimed():
            if key.stack in self._instances and key.stack not in self._claimed:
                self._claim(key.stack, {}, {})
                self.tasks_restored.emit()
        return not self._engine.failure and not self._unclaimed()

    def _unclaimed(self) -> list[ContainerKey]:
        return sorted(key for key in self._engine.survey.containers if key.stack not in self._claimed)

    def _claim(self, stack: str, listed: Mapping[Slot, Task], held: Mapping[Slot, LocalTask]) -> None:
        """The spec that matches most containers wins, then the listed one, and then the newest.

        Containers do not show what was reserved for them, so of those that match, the smallest comes first.
        """
        containers = self._engine.survey.containers
        if not self._engine.failure:
            self._claimed.add(stack)
        replicas = sorted({replica for name, _, replica in (*containers, *listed) if name == stack})
        specs = [*self._specs(stack), *(local.group for local in held.values())] if replicas else []
        options = []
        for slot, group in ((Slot(stack, g.name, replica), g) for replica in replicas for g in specs):
            there = [
                (each, c) for each in launches_of(self._me, slot, group) if (c := containers.get(each.key))
            ]
            matches = sum(launch.revision == container.revision for launch, container in there)
            task = listed.get(slot)
            is_listed = bool(task and task.revision == group.revision and not task.stopping)
            if there or (is_listed and self._instances[stack].stack.group(slot.group)):
                size = group.declared if matches else Resources()
                options.append(((matches, is_listed, -size.memory_bytes, -size.cpu_millis), slot, group))
        for _, slot, group in sorted(options, key=lambda option: option[0], reverse=True):
            is_taken = any(self._table.find(*key) for key in keys_of(slot, group))
            if not is_taken and not self._table.get(slot):
                self._restore(slot, group, listed.get(slot), held.get(slot))

    def _specs(self, stack: str) -> Iterator[Group]:
        for request in filter(
            None, (self._instances[stack].entry, self._records.get(Request, request_key(stack)))
        ):
            yield from (*request.record.stack.groups, *request.record.earlier)
        past = (
            entry.record for key in past_version_keys(stack) if (entry := self._records.get(PastVersion, key))
        )
        for version in sorted(past, key=lambda version: -version.counter):
            yield from version.stack.groups

    def _restore(self, slot: Slot, group: Group, listed: Task | None, held: LocalTask | None) -> None:
        request = self._instances[slot.stack].request
        allocations = held.allocations if held and held.group == group else self._allocate(slot, group)
        if allocations is None:
            return
        known = [task for task in (listed, held and held.task) if task]
        last = max(known, key=lambda task: task.attempt, default=None)
        statuses = tuple(ServiceStatus(service.name) for service in group.services)
        if last and last.revision == group.revision:
            statuses = last.services
        copies = copies_by_replica(self._zone_tasks.of(slot.stack), slot.group).get(slot.replica, [])
        move = request.move_of(slot.group, slot.replica)
        next_attempt = max([move.attempt if move else 1, *(copy.task.attempt + 1 for copy in copies)])
        task = Task(*slot, last.attempt if last else next_attempt, group.revision, statuses)
        task = replace(task, stopping=not request.stack.group(slot.group), moves=last.moves if last else 0)
        self._table.restore(LocalTask(task, group, allocations))
        for name in () if task.stopping else group.blobs:
            self._routines.spawn(self._fetch(name, Audience(slot.stack, request.home, group.constraints)))

    def _allocate(self, slot: Slot, group: Group) -> tuple[Allocation, ...] | None:
        """Each service gets the devices that its container has. Without one, it gets free ones."""
        containers = self._engine.survey.containers
        devices = self._membership.members[self._me].record.accelerators
        taken = {d.id for local in self._table for each in local.allocations for d in each.devices}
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

    def _may_have_data(self, stack: str) -> bool:
        bindings = (entry.record for entry in self._instances[stack].bindings.values())
        return bool(self._table.of(stack)) or any(self._me in (b.node, b.previous) for b in bindings)

    async def _fetch(self, name: str, audience: Audience) -> None:
        """Now, though the container runs: its next start may come with no peer in reach."""
        for tries in range(_FETCH_TRIES):
            with suppress(FogorchError):
                return await self._transfers.fetch(name, audience)
            await sleep(self._timing.retry_s * 2**tries)
        return None
