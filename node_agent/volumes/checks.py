"""Whether a container would start on the data that it should have."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from fogorch.errors import EngineError
from fogorch.records.bindings import Binding, Stage
from fogorch.spec.names import overlap
from fogorch.spec.stack import ClaimKind, MountKind, OnLoss, Service
from node_agent.runtime.interface import ContainerKey, Runtime
from node_agent.runtime.launches import volume_names
from node_agent.store.event_log import EventLog
from node_agent.store.instances import Instances
from node_agent.task_table.table import LocalTask
from node_agent.volumes.storage import Lifetime, Storage, missing, storage_of
from node_agent.volumes.storage_history import StorageHistory


class LostDataError(EngineError):
    """No version of the service would start here."""


@dataclass(eq=False, repr=False)
class VolumeChecks:
    _me: str
    _events: EventLog
    _instances: Instances
    _runtime: Runtime
    _history: StorageHistory

    def generation(self, local: LocalTask) -> int:
        """The number rises when a user moves the slot or accepts a loss, and with each roaming task."""
        instance, group = self._instances[local.task.stack], local.group
        if group.claims:
            return max((e.record.moves for e in instance.bindings_for(group, local.task.replica)), default=0)
        if group.roams:
            return local.task.attempt
        starts = instance.request.fresh_starts
        return max((s.counter for s in starts if (s.group, s.node) == (group.name, self._me)), default=0)

    async def check(
        self, local: LocalTask, key: ContainerKey, image_volumes: Sequence[str], bindings: Sequence[Binding]
    ) -> None:
        """Raises if anything is missing that has been here, or that a move was to find here."""
        group, me = local.group, self._me
        await self._check_image(group.service(key.service), key, image_volumes)
        names = volume_names(local.task.slot, group)
        made = {b.claim for b in bindings if b.stage is Stage.HELD or not b.may_be_empty}
        own = list(storage_of(self._runtime, key, group, image_volumes))
        expected = self._expected(local, key, image_volumes, bindings)
        required = [s for s in own if s.source in expected or ClaimKind.FILES.on(s.source) in made]
        required += [
            Storage(MountKind.VOLUME, names[volume.key], Lifetime.ENDLESS)
            for volume in group.volumes
            if volume.external or volume.claim in made
        ]
        for storage in await missing(self._runtime, key.stack, key.replica, required):
            if any(volume.external and names[volume.key] == storage.source for volume in group.volumes):
                raise EngineError(f"{storage} is missing on {me}; create it")
            replica = f" --replica {key.replica}" if group.replicas > 1 else ""
            accept = f"`fogorch move {key.stack} {key.service}{replica} --to {me} --allow-empty`"
            raise LostDataError(f"{storage} is missing on {me}; restore it, or start afresh with {accept}")

    async def warn_of_old_data(self, local: LocalTask, key: ContainerKey) -> None:
        """Roaming work may return to a node that it has left, and find its old data there."""
        attempt = local.task.attempt
        if local.group.roams and attempt > 1:
            left = [each for k, each in self._history.of(key.stack) if k == key and each.generation < attempt]
            absent = await missing(self._runtime, key.stack, key.replica, left)
            for storage in (each for each in left if each not in absent):
                message = f"{key} finds {storage} as an earlier task left it"
                self._events.record("old-data", message, key.stack)

    async def _check_image(self, service: Service, key: ContainerKey, image_volumes: Sequence[str]) -> None:
        """A deploy that could not see a new image has taken it to have the old one's volumes."""
        assumed, found = {*service.image_volumes}, {*image_volumes}
        for old, new in sorted(product(assumed - found, found - assumed)):
            volume = Storage(MountKind.VOLUME, self._runtime.image_volume_name(key, old), Lifetime.STACK)
            is_swapped = overlap(old, new) and not service.is_disposable
            if is_swapped and not await missing(self._runtime, key.stack, key.replica, [volume]):
                raise EngineError(
                    f"{service.image} declares a volume at {new}, so it would start without its data at "
                    f"{old}; copy that, and deploy again with --allow-empty"
                )

    def _expected(
        self, local: LocalTask, key: ContainerKey, image_volumes: Sequence[str], bindings: Sequence[Binding]
    ) -> set[str]:
        """Returns the sources that the service has had here, and those that a move should have brought."""
        if local.group.roams:
            return set()
        generation, moved = self.generation(local), {b.claim for b in bindings if not b.may_be_empty}
        known = [
            (other, storage.source)
            for other, storage in self._history.of(key.stack)
            if other.replica == key.replica and storage.generation == generation
        ]
        of_image = {self._runtime.image_volume_name(key, path) for path in image_volumes}
        sources = {source for _, source in known} | {*filter(None, map(ClaimKind.PATH.name_in, moved))}
        if ClaimKind.SERVICE.on(key.service) in moved and all(other != key for other, _ in known):
            sources |= of_image
        return sources if local.group.on_loss is OnLoss.WAIT else sources & of_image
