"""The volumes and paths in which a service keeps its data on a node."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from fogorch.records.tasks import Slot
from fogorch.spec.stack import Group, MountKind
from node_agent.runtime.interface import Container, ContainerKey, Runtime
from node_agent.runtime.launches import keys_of

_EMPTIED_AT_BOOT = "/tmp/"


class Lifetime(StrEnum):
    """When fogorch deletes it."""

    TASK = auto()
    STACK = auto()
    """At `rm --volumes`."""
    ENDLESS = auto()


@dataclass(frozen=True, slots=True)
class Storage:
    """`source` is the engine's name for a volume, a path on the node, or a bundle's relative path.

    A node stores one for all that a service has had there, with the `generation` that its slot then had.
    """

    kind: MountKind
    source: str
    lifetime: Lifetime
    generation: int = 0
    purge: int = 0
    """The number of the purge that deleted it. If that loses to another change, it counts as missing."""

    def __str__(self) -> str:
        prefix = {MountKind.VOLUME: "volume ", MountKind.BUNDLE: "./"}.get(self.kind, "")
        return prefix + self.source


def storage_of(
    runtime: Runtime, key: ContainerKey, group: Group, image_volumes: Iterable[str]
) -> Iterator[Storage]:
    volumes = {volume.key: volume for volume in group.volumes}
    service = group.service(key.service)
    for mount in service.mounts:
        is_written = mount.kind is MountKind.BUNDLE and mount.source in group.written_bundles
        if mount.kind is MountKind.VOLUME:
            volume = volumes[mount.source]
            # Others may use one that the file names, so only its label can say that it is the stack's.
            lifetime = Lifetime.ENDLESS if volume.name or volume.external else Lifetime.STACK
            yield Storage(mount.kind, volume.engine_name(key.stack, key.replica), lifetime)
        elif is_written or (mount.is_data and not f"{mount.source}/".startswith(_EMPTIED_AT_BOOT)):
            yield Storage(mount.kind, mount.source, Lifetime.ENDLESS)
    for path in image_volumes:
        lifetime = Lifetime.TASK if service.is_disposable else Lifetime.STACK
        yield Storage(MountKind.VOLUME, runtime.image_volume_name(key, path), lifetime)


def storage_of_slot(runtime: Runtime, slot: Slot, group: Group) -> list[Storage]:
    """Returns the slot's storage, as far as the request knows of it."""
    pairs = zip(keys_of(slot, group), group.services, strict=True)
    found = (each for key, s in pairs for each in storage_of(runtime, key, group, s.image_volumes))
    return list(dict.fromkeys(found))


def image_volumes_in(runtime: Runtime, key: ContainerKey, container: Container) -> list[str]:
    """Returns the paths of the volumes that the container has only because its image declares them."""
    return [path for path, name in container.volumes.items() if name == runtime.image_volume_name(key, path)]


async def missing(runtime: Runtime, stack: str, replica: int, wanted: Iterable[Storage]) -> list[Storage]:
    absent = []
    for storage in wanted:
        if storage.kind is MountKind.VOLUME:
            exists = await runtime.has_volume(storage.source)
        elif storage.kind is MountKind.BUNDLE:
            exists = await runtime.has_files(stack, replica, storage.source)
        else:
            exists = await runtime.has_path(storage.source)
        if not exists:
            absent.append(storage)
    return absent
