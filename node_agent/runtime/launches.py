"""From a task to the containers that it needs."""

from dataclasses import replace

from fogorch.records.tasks import Slot
from fogorch.spec.stack import Group, MountKind
from node_agent.runtime.interface import ContainerKey, Launch


def keys_of(slot: Slot, group: Group) -> list[ContainerKey]:
    return [ContainerKey(slot.stack, service.name, slot.replica) for service in group.services]


def volume_names(slot: Slot, group: Group) -> dict[str, str]:
    return {volume.key: volume.engine_name(slot.stack, slot.replica) for volume in group.volumes}


def launches_of(node: str, slot: Slot, group: Group) -> list[Launch]:
    """Names carry the node's, so that several agents can share an engine."""
    # Two copies of a group on one node must not answer to each other's names.
    apart = f".{group.name}.{slot.replica}" if slot.replica and len(group.services) > 1 else ""
    scope = f"{slot.stack}{apart}.{node}"
    volumes = volume_names(slot, group)
    launches = []
    for key, service in zip(keys_of(slot, group), group.services, strict=True):
        mounts = (
            replace(m, source=volumes[m.source]) if m.kind is MountKind.VOLUME else m for m in service.mounts
        )
        resolved = replace(service, mounts=tuple(mounts))
        name = service.container_name or f"{key.stack}.{key.service}.{key.replica}.{node}"
        revision = group.container_revision(resolved, scope)
        launches.append(
            Launch(key, name, revision, scope, resolved, group.networks, writable=group.written_bundles)
        )
    return launches
