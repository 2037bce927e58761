"""Makes a task's volumes and folders ready, never makes lost data anew, and deletes it when a user says so.

Before it first makes a stack's data, a node stores the request's purge number. So however long it is away, a
higher number tells it that this data is from before `rm --volumes`, even if the stack has since been deployed
again. The files of a stack that has only ever had read-only ones go with its last container here.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fogorch.errors import EngineError, FogorchError
from fogorch.records.bindings import MOVES_PER_PURGE, Binding, Stage, is_bound_to
from fogorch.records.requests import ChangeKind, Request
from fogorch.records.tasks import Slot
from fogorch.security.signing import Verified
from fogorch.spec.stack import ClaimKind, Group, MountKind
from node_agent.clock import Clock
from node_agent.routines import Routines
from node_agent.runtime.engine import Engine
from node_agent.runtime.interface import ComposeContainer, Container, ContainerKey, Launch
from node_agent.runtime.launches import keys_of, volume_names
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.store.records import RecordStore
from node_agent.store.tables import StoredNumber, Table
from node_agent.store.write_buffer import StoredDict, WriteBuffer
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.volumes.checks import VolumeChecks
from node_agent.volumes.storage import Lifetime, image_volumes_in, missing, storage_of, storage_of_slot
from node_agent.volumes.storage_history import StorageHistory

PURGES = Table("purges", StoredNumber)
COPIES = Table("copies", StoredNumber)
"""The stacks that have only read-only files here."""


@dataclass(eq=False, repr=False)
class VolumeManager:
    _me: str
    _clock: Clock
    _routines: Routines
    _buffer: WriteBuffer
    _events: EventLog
    _records: RecordStore
    _instances: Instances
    _engine: Engine
    _table: TaskTable
    _history: StorageHistory
    _checks: VolumeChecks

    def __post_init__(self) -> None:
        self._made_under = StoredDict(self._buffer, PURGES)
        self.copies = self._buffer.load(COPIES)
        self._noted: dict[ContainerKey, tuple[str, int]] = {}
        """The group's revision and the slot's generation for which each container's storage is on record."""
        self._has_forgotten = False
        self._marks_reset_at: dict[str, float] = {}
        self._lock = asyncio.Lock()

    @property
    def to_purge(self) -> list[str]:
        return list(filter(self.awaits_purge, self._made_under))

    def awaits_purge(self, stack: str) -> bool:
        mark = None if self._buffer.has_gaps else self._made_under.get(stack)
        return mark is not None and mark.number < self._instances[stack].request.purge

    async def find(self, slot: Slot, group: Group) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the names of the slot's data that is on this node, and of its data that is missing."""
        if self._engine.failure:
            return (), ()
        runtime = self._engine.runtime
        wanted = storage_of_slot(runtime, slot, group)
        absent = await missing(runtime, slot.stack, slot.replica, wanted)
        uses = {
            runtime.image_volume_name(key, path): f" for {service.name}:{path}"
            for key, service in zip(keys_of(slot, group), group.services, strict=True)
            for path in service.image_volumes
        }
        names = {each: f"{each}{uses.get(each.source, '')}" for each in wanted}
        present = [names[each] for each in wanted if each not in absent]
        present += [f"Compose's {each.service}" for each in self.of_compose(slot.stack, group)]
        return tuple(present), tuple(names[each] for each in absent)

    def of_compose(self, stack: str, group: Group) -> list[ComposeContainer]:
        """Returns the containers of its services with data in a Compose project of the stack's name."""
        with_data = {service.name for service in group.services if service.keeps_data}
        return [c for c in self._engine.survey.of_compose if c.project == stack and c.service in with_data]

    def reset_marks(self, stacks: Sequence[str], *, is_sure: bool) -> None:
        """Whatever data is here counts as wanted. That of `stacks` goes at the next `rm --volumes`.

        Unless this node `is_sure` that it knows of every earlier one, only one that is made later counts.
        """
        self._marks_reset_at = dict.fromkeys(stacks, self._clock.wall())
        self._has_forgotten = True
        self._made_under.clear()
        for stack in stacks if is_sure else ():
            self._made_under[stack] = StoredNumber(self._instances[stack].request.purge)

    def recall_storage(self, local: LocalTask) -> None:
        """After a loss of state, a global service that has run here must still find its data."""
        runtime, group, generation = self._engine.runtime, local.group, self._checks.generation(local)
        for key, status in zip(keys_of(local.task.slot, group), local.task.services, strict=True):
            if group.everywhere and status.has_started:
                for storage in storage_of(runtime, key, group, group.service(key.service).image_volumes):
                    self._history.add(key, replace(storage, generation=generation))

    async def purge(self, stack: str) -> None:
        """Deletes the stack's data. The stack must have no container here."""
        # If this fails, another disk has the request, and this one may be full of the very data.
        await self._buffer.try_flush()
        request, runtime = self._instances[stack].request, self._engine.runtime
        await runtime.remove_data(stack, keep=request.spared)
        for key, storage in self._history.of(stack):
            if storage.lifetime is not Lifetime.ENDLESS and storage.source not in request.spared:
                await runtime.remove_volume(storage.source)
            self._history.add(key, replace(storage, purge=request.purge))
        del self._made_under[stack]
        self._events.record("purged", f"the volumes and files of {stack} are deleted", stack)

    async def remove_copies(self, stack: str) -> None:
        """Deletes the stack's read-only files. The stack must have no container here."""
        async with self._lock:
            if stack in self.copies:
                await self._engine.runtime.remove_data(stack, keep=self._engine.survey.volumes)
                del self.copies[stack]
                self._buffer.put(COPIES, stack, None)

    async def release(self, removed: ContainerKey) -> None:
        """Deletes the disposable volumes of a container that has been removed for good."""
        self._noted.pop(removed, None)
        for key, storage in self._history.of(removed.stack):
            if storage.lifetime is Lifetime.TASK and self._is_disposed_of(key):
                with suppress(EngineError):  # It goes with the last container that borrows it.
                    await self._engine.runtime.remove_volume(storage.source)
                    self._history.forget(key, storage)

    async def prepare(self, local: LocalTask, launch: Launch) -> None:
        """Once this has returned, the zone can learn that the data exists here, before any is written."""
        runtime, slot, group = self._engine.runtime, local.task.slot, local.group
        bindings = self._instances[slot.stack].bindings_for(group, slot.replica)
        records = [entry.record for entry in bindings]
        if not is_bound_to(self._me, group.claims, records):
            raise EngineError(f"its data is not bound to {self._me}")
        container = self._engine.survey.containers.get(launch.key)
        is_made = container is not None and container.revision == launch.revision
        if container and is_made:
            image_volumes = image_volumes_in(runtime, launch.key, container)
        else:
            image_volumes = await runtime.image_volumes(launch)
        mounts = [mount for service in group.services for mount in service.mounts]
        bundles = {mount.source for mount in mounts if mount.kind is MountKind.BUNDLE}
        if bundles or image_volumes or _has_data(group):
            groups = (group, *self._instances[slot.stack].stack.groups)
            await self._mark(slot.stack, is_data=bool(image_volumes) or any(map(_has_data, groups)))
        await self._checks.check(local, launch.key, image_volumes, records)
        if not is_made:
            await self._checks.warn_of_old_data(local, launch.key)
        await self._make_volumes(local, launch.key, image_volumes, is_made=is_made)
        own = {mount.source for mount in launch.service.mounts if mount.kind is MountKind.BUNDLE}
        if own and (left := await runtime.place_files(launch)):
            names = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
            message = f"{slot} has changed {names}, so the deploy left that alone"
            self._events.record("files-kept", message, slot.stack)
        # Another service of the group, or a move, may have got there meanwhile.
        current = self._instances[slot.stack].bindings_for(group, slot.replica)
        unmade = {ClaimKind.FILES.on(source) for source in bundles - own}
        usable = (e for e in bindings if e in current and e.record.usable_by(self._me))
        if fresh := [e for e in usable if e.record.stage is not Stage.HELD and e.record.claim not in unmade]:
            await self._records.promise(entry.record.advance(Stage.HELD, entry.signed) for entry in fresh)

    def record_storage(self, local: LocalTask, key: ContainerKey, container: Container) -> None:
        """Records the storage of a container that has run in its task's current spec."""
        may_have_data = container.volumes or _has_data(local.group)
        if may_have_data and not self._buffer.has_gaps:
            state = (local.group.revision, self._checks.generation(local))
            if self._noted.get(key) != state:
                self._noted[key] = state
                self._routines.spawn(self._record(local, key, container, state[1]))

    def on_request(self, old: Verified[Request] | None, new: Verified[Request]) -> None:
        request, stack = new.record, new.record.stack
        is_purge = ChangeKind.of(request.note) is ChangeKind.PURGE
        is_later_purge = is_purge and request.made_at > self._marks_reset_at.get(stack.name, math.inf)
        if old and is_later_purge and stack.name not in self._made_under:
            self._made_under[stack.name] = StoredNumber(old.record.purge)
        # A version that this node has missed may have taken back that a service's data is disposable.
        for key, storage in self._history.of(stack.name) if old and request.parent != old.digest else ():
            if storage.lifetime is Lifetime.TASK and key.service not in stack.services:
                self._history.add(key, replace(storage, lifetime=Lifetime.STACK))

    def on_binding(self, old: Verified[Binding] | None, new: Verified[Binding]) -> None:
        """Raises the purge number. State restored from a backup would otherwise delete newer data."""
        binding, mark = new.record, self._made_under.get(new.record.stack)
        purge = binding.moves - binding.moves % MOVES_PER_PURGE
        if mark and mark.number < purge and (binding.node, binding.stage) == (self._me, Stage.HELD):
            self._made_under[binding.stack] = StoredNumber(purge)

    async def _record(
        self, local: LocalTask, key: ContainerKey, container: Container, generation: int
    ) -> None:
        runtime = self._engine.runtime
        image_volumes = image_volumes_in(runtime, key, container)
        own = list(storage_of(runtime, key, local.group, image_volumes))
        try:
            absent = await missing(runtime, key.stack, key.replica, own)
            news = [self._history.add(key, replace(s, generation=generation)) for s in own if s not in absent]
            # Release 0.1.0 left no mark for these. After a loss of state, the purge number may be too low.
            if any(news) and not self._has_forgotten:
                await self._mark(key.stack, is_data=True)
        except FogorchError:
            self._noted.pop(key, None)

    async def _make_volumes(
        self, local: LocalTask, key: ContainerKey, image_volumes: Sequence[str], *, is_made: bool
    ) -> None:
        """An existing container keeps its volumes. For a new one, they are checked against the file."""
        present = self._engine.survey.volumes if is_made else ()
        runtime, group = self._engine.runtime, local.group
        names, claims = volume_names(local.task.slot, group), group.claims
        own = {mount.source for mount in group.service(key.service).mounts if mount.kind is MountKind.VOLUME}
        for volume in group.volumes:
            # Without bindings, only the service that had a volume can tell that it is missing.
            if not volume.external and (claims or volume.key in own) and names[volume.key] not in present:
                await runtime.create_volume(names[volume.key], key.stack, volume.options)
        for name in (runtime.image_volume_name(key, path) for path in image_volumes):
            if name not in present:
                await runtime.create_volume(name, key.stack)

    def _is_disposed_of(self, key: ContainerKey) -> bool:
        held = self._table.find(*key)
        service = self._instances[key.stack].stack.services.get(key.service)
        return (not held or held[0].task.stopping) and (not service or service.is_disposable)

    async def _mark(self, stack: str, *, is_data: bool) -> None:
        async with self._lock:
            if is_data and stack in self.copies:
                self._buffer.put(COPIES, stack, None)
                await self._buffer.flush()  # Or after a crash the data would be deleted with the copies.
                del self.copies[stack]
            if stack not in self._made_under and stack not in self.copies:
                mark = StoredNumber(self._instances[stack].request.purge)
                if is_data:
                    self._made_under[stack] = mark
                else:
                    self.copies[stack] = mark
                    self._buffer.put(COPIES, stack, mark)
                await self._buffer.try_flush()


def _has_data(group: Group) -> bool:
    return bool(group.volumes) or group.has_data
