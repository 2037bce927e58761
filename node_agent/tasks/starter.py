"""What it takes to bring one container up or down. The supervisor says when."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fogorch.errors import EngineError, FogorchError
from fogorch.records.blobs import Audience
from fogorch.spec.stack import Mount, MountKind, Service
from node_agent.blobs.image_collector import ImageCollector
from node_agent.blobs.key_store import KeyStore
from node_agent.blobs.store import BlobStore
from node_agent.blobs.transfers import BlobTransfers
from node_agent.clock import sleep
from node_agent.leases.holder import TOKEN_VARIABLE, LeaseHolder
from node_agent.runtime.engine import Engine
from node_agent.runtime.image_names import image_name
from node_agent.runtime.interface import Container, ContainerKey, Launch
from node_agent.runtime.launches import launches_of
from node_agent.signals import Signal
from node_agent.store.instances import Instances
from node_agent.store.write_buffer import WriteBuffer
from node_agent.task_table.table import LocalTask, TaskTable
from node_agent.tasks.holds import Holds
from node_agent.volumes.manager import VolumeManager

PROGRESS_EVERY_S = 2.0
_HOLD_RECHECK_S = 1.0


class SupplyStep(NamedTuple):
    step: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.step}: {self.detail}" if self.detail else self.step


@dataclass(eq=False, repr=False)
class Starter:
    """`find_hosts` gives the names of a stack's other groups. `drain` is awaited before a container stops."""

    _me: str
    _zone: str
    _buffer: WriteBuffer
    _instances: Instances
    _engine: Engine
    _table: TaskTable
    _transfers: BlobTransfers
    _blob_store: BlobStore
    _keys: KeyStore
    _volumes: VolumeManager
    _leases: LeaseHolder
    _images: ImageCollector
    _holds: Holds
    _find_hosts: Callable[[Launch], Awaitable[Mapping[str, str]]] | None
    _drain: Callable[[ContainerKey], Awaitable[None]] | None

    def __post_init__(self) -> None:
        self.starting = frozenset[ContainerKey]()
        """These may run already, though `started` has yet to say so."""
        self.started: Signal[[ContainerKey]] = Signal()
        self._checked: dict[str, tuple[str | None, str]] = {}
        """For each image name, the image id and the platform that have been found to match."""

    def launches(self, local: LocalTask) -> list[Launch]:
        """The revision of one that still `was_plain` is provisional, until this node has the key."""
        slot = local.task.slot
        return launches_of(self._me, slot, self._keys.as_run(slot.stack, local.group))

    def is_supplied(self, launch: Launch, *, is_made: bool) -> bool:
        """Whether it can start with no help from a registry or another node."""
        stack, service = launch.key.stack, launch.service
        files = [mount.blob for mount in service.mounts if mount.blob]
        has_files = all(self._blob_store.has(stack, name) and self._keys.has(stack, name) for name in files)
        has_values = not service.sealed or self._keys.has(stack, service.sealed.name)
        return has_files and has_values and (is_made or self._has_image(launch))

    def needs_lease(self, local: LocalTask, key: ContainerKey) -> bool:
        return local.group.is_fenced and not self._leases.is_fresh(key)

    async def acquire_lease(self, key: ContainerKey, tell: Callable[[str], None]) -> None:
        await self._leases.acquire(key, tell)

    async def supply(self, local: LocalTask, launch: Launch, progress: Callable[[SupplyStep], None]) -> None:
        stack, service = launch.key.stack, launch.service
        audience = Audience(stack, self._instances[stack].home, local.group.constraints)
        for name in service.key_names:
            step = "fetching its files" if name in service.blobs else "fetching the key to its environment"
            if name in service.blobs or not self._keys.has(stack, name):
                progress(SupplyStep(step))
                await self._transfers.fetch(name, audience, partial(_tell, progress, step))
        if self._has_image(launch):
            return
        runtime, image, platform = self._engine.runtime, service.pinned_image, self._platform(service)
        is_present = runtime.has_image(self._engine.survey, image)
        if not (is_present and await runtime.has_platform(image, platform)):
            await self._pull(service, stack, progress)
        if platform:
            self._checked[image] = (await runtime.survey()).images.get(image_name(image)), platform

    async def start(self, local: LocalTask, launch: Launch) -> Container | None:
        """Returns None if the task has changed in the meantime, or if its files have to be fetched again."""
        await self._buffer.try_flush()
        key = launch.key
        try:
            launch = await self._completed(local, launch)
            await self._volumes.prepare(local, launch)
        except FogorchError:
            if await self._blob_store.note_damage(key.stack):
                return None
            raise
        now = self._table.get(local.task.slot)
        if not now or now.task.stopping or now.group != local.group:
            return None
        self.starting |= {key}
        try:
            if local.group.is_fenced:
                container = await self._start_fenced(launch)
            else:
                self._leases.release(key)  # Its last spec may have been fenced.
                container = await self._engine.runtime.start(launch)
        finally:
            self.starting -= {key}
        self.started.emit(key)
        return container

    async def stop(self, key: ContainerKey) -> None:
        if self._drain:
            await self._drain(key)
        await self._engine.runtime.stop(key)

    async def remove(self, key: ContainerKey, *, for_update: bool = False) -> None:
        """Leaves one that holds its update. The supervisor then asks again, if it still wants that."""
        is_update = for_update or ((found := self._table.find(*key)) and found[0].task.yields)
        if is_update and await self._holds.spares(key):
            return await sleep(_HOLD_RECHECK_S)
        # Were the reason lost in a crash, the container would come back. A full disk must not keep one
        # that is unwanted, but an update waits, or it would be undone by the next start of the agent.
        await (self._buffer.flush() if for_update else self._buffer.try_flush())
        if self._drain:
            await self._drain(key)
        await self._engine.runtime.remove(key)
        if not for_update:
            self._leases.release(key)
            await self._volumes.release(key)
        return None

    async def _completed(self, local: LocalTask, launch: Launch) -> Launch:
        """Adds what only this node knows, and what only it may read."""
        stack, blob_store = launch.key.stack, self._blob_store
        launch = replace(launch, service=(service := self._keys.unsealed(stack, launch.service)))
        here = {"FOGORCH_NODE": self._me, "FOGORCH_ZONE": self._zone}
        if asked := {name: value for name, value in here.items() if service.environment.get(name) == ""}:
            launch = _with_variables(launch, asked)
        return replace(
            launch,
            devices=local.devices_of(service.name),
            blobs={
                name: await blob_store.read(name, stack) for name in _blobs(service.mounts, MountKind.SECRET)
            },
            bundles={
                name: await blob_store.open(name, stack) for name in _blobs(service.mounts, MountKind.BUNDLE)
            },
            hosts=await self._find_hosts(launch) if self._find_hosts else launch.hosts,
        )

    async def _login(self, service: Service, stack: str) -> bytes:
        try:
            return await self._blob_store.read(service.login, stack) if service.login else b""
        except FogorchError:
            await self._blob_store.note_damage(stack)
            raise

    async def _pull(self, service: Service, stack: str, progress: Callable[[SupplyStep], None]) -> None:
        if service.option("pull_policy") == "never":
            wanted = " for ".join(filter(None, (service.image, service.option("platform"))))
            raise EngineError(f"{self._me} lacks {wanted}, and its pull_policy is never")
        progress(SupplyStep(f"pulling {service.image}"))
        before = (await self._engine.runtime.survey()).images
        await self._engine.runtime.pull(
            service.pinned_image,
            lambda text: progress(SupplyStep(f"pulling {service.image}", text)),
            await self._login(service, stack),
            service.option("platform", ""),
        )
        await self._images.note_pull(service.pinned_image, before)

    async def _start_fenced(self, launch: Launch) -> Container:
        lease = self._leases.use(launch.key)
        try:
            await self._engine.runtime.remove(launch.key)  # It has the last start's token.
            launch = _with_variables(launch, {TOKEN_VARIABLE: str(lease.token)})
            return await self._engine.runtime.start(replace(launch, lease_until=lease.until))
        finally:
            lease.is_starting = False

    def _has_image(self, launch: Launch) -> bool:
        survey, image = self._engine.survey, launch.service.pinned_image
        platform = self._platform(launch.service)
        if platform and self._checked.get(image) != (survey.images.get(image_name(image)), platform):
            return False
        return self._engine.runtime.has_image(survey, image)

    def _platform(self, service: Service) -> str:
        """Returns the platform to check for, or "" if the image's name cannot mean another platform's."""
        has_several = service.pin and len(service.pin.platforms) > 1
        return str(service.option("platform") or (has_several and self._engine.survey.platform) or "")


def _tell(progress: Callable[[SupplyStep], None], step: str, detail: str) -> None:
    progress(SupplyStep(step, detail))


def _blobs(mounts: Iterable[Mount], kind: MountKind) -> list[str]:
    return [mount.blob for mount in mounts if mount.blob and mount.kind is kind]


def _with_variables(launch: Launch, variables: Mapping[str, str]) -> Launch:
    environment = {**launch.service.environment, **variables}
    return replace(launch, service=replace(launch.service, environment=environment))
