"""Refuses changes that would lose data, clone it or swap it for another copy. Nothing here does I/O."""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from fogorch.client.image_volumes import Declared
from fogorch.errors import InputError
from fogorch.records.bindings import Binding, Stage
from fogorch.records.tasks import State
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.names import overlap
from fogorch.spec.stack import Group, MountKind, Options, Service, Stack, anonymous

_NOT_STARTED = (State.WAITING, State.STARTING, State.RESTARTING)
_USUAL = ('"local"', '"bridge"', "false", "{}")


class _Storage(NamedTuple):
    """What is behind a path in a container. A volume with no `name` is anonymous, or comes `from_image`."""

    kind: MountKind
    name: str = ""
    subpath: str = ""
    from_image: bool = False

    def __str__(self) -> str:
        if self.kind is not MountKind.VOLUME:
            return f"./{self.name}" if self.kind is MountKind.BUNDLE else self.name
        if not self.name:
            return "its image's volume" if self.from_image else "an anonymous volume"
        return f"{self.subpath} in the volume {self.name}" if self.subpath else f"the volume {self.name}"


def check_definitions(
    stack: Stack, last: Stack, bindings: Sequence[Binding], tasks: Sequence[TaskInfo] | None
) -> None:
    """An engine cannot change a volume or a network that exists, and would go on with the old one.

    `tasks` is None if the stack has been removed.
    """
    held = {binding.claim for binding in bindings if binding.stage not in (Stage.OFFERED, Stage.RELEASED)}
    running = {task.group for task in tasks or () if task.state not in _NOT_STARTED}
    volumes = {
        volume.engine_name(stack.name, 0): volume
        for old in last.groups
        for volume in old.volumes
        if (volume.claim in held if old.claims else tasks is None or old.name in running)
    }
    networks = {n.name: n for old in last.groups for n in old.networks if n.name and old.name in running}
    for group in stack.groups:
        for volume in (volume for volume in group.volumes if not volume.external):
            made = volumes.get(volume.engine_name(stack.name, 0))
            if made and not made.external and _essential(made.options) != _essential(volume.options):
                raise InputError(
                    f"the volume {volume.key} exists, so its driver and driver_opts cannot change; give the "
                    "new one another name, and copy the data"
                )
        for network in (network for network in group.networks if not network.external):
            was = networks.get(network.name)
            if was and not was.external and _essential(was.options) != _essential(network.options):
                raise InputError(
                    f"the network {network.name} is in use, so its settings cannot change; give the new one "
                    f"another name, or first run `fogorch rm {stack.name}`"
                )


def unnamed_volumes_left(stack: Stack, last: Stack, declared: Declared) -> Iterator[str]:
    """Finds unnamed volumes that a service would start without. The file has no way to get one back."""
    for old in (service for service in last.services.values() if not service.is_disposable):
        same, before = stack.services.get(old.name), _storage(last, old)
        heirs = [same] if same else [s for name, s in stack.services.items() if name not in last.services]
        for path in sorted(_unnamed(old)):
            for heir in heirs:
                after = _storage(stack, heir)
                fresh = [t for t, source in after.items() if not same or before.get(t) != source]
                if not same and heir.image and heir.image not in declared:
                    fresh.append(path)  # For all that is known, its image has a volume there too.
                is_kept = same and after.get(path) == before[path]
                target = next((target for target in fresh if overlap(path, target)), None)
                if target and not is_kept:
                    yield (
                        f"{old.name} has data at {path} in a volume with no name, and {heir.name} would "
                        f"start without it at {target}"
                    )


def sources_dropped(stack: Stack, last: Stack) -> Iterator[str]:
    """Finds paths that would get a new volume with no name. Compose would go on with what they had."""
    for name in sorted(stack.services.keys() & last.services.keys()):
        old, new = last.services[name], stack.services[name]
        before = _storage(last, old)
        for path in sorted((_unnamed(new) - _unnamed(old)) & before.keys()) if not old.is_disposable else ():
            yield f"{name} has data at {path} in {before[path]}, and would start without it"


def swaps(stack: Stack, last: Stack) -> Iterator[str]:
    """Warnings of paths that get other storage than they had."""
    for name, service in stack.services.items():
        before = _storage(last, last.services[name]) if name in last.services else {}
        after = _storage(stack, service)
        gone, come = sorted(before.items() - after.items()), sorted(after.items() - before.items())
        for (path, old), (target, new) in product(gone, come):
            if old != new and overlap(path, target):
                yield f"{name} gets {new} at {target}, and its data so far stays in {old}"


def check_scale(
    group: Group, before: int, named: Collection[str], bindings: Sequence[Binding]
) -> Iterator[str]:
    """Checks the new size of a group that had `before` replicas, and yields warnings."""
    count, others = group.replicas, [service for service in group.services if service.name not in named]
    asked = ", ".join(service.name for service in group.services if service.name in named)
    bound = {binding.replica for binding in bindings if binding.claim in group.claims}
    keepers = [service.name for service in group.services if service.keeps_data]
    if keepers and not bound.issuperset(range(max(1, before), count)):
        if unnamed := [name for name in keepers if name not in named]:
            raise InputError(
                f"a group is scaled as a whole, so this would start another {' and '.join(keepers)} with "
                f"empty data; give {asked} deploy.replicas in the file, which restarts it in a group of its "
                f"own, or name {' '.join(f'{name}={count}' for name in unnamed)} too"
            )
        yield f"each new replica of {', '.join(keepers)} starts with empty data of its own"
    if others:
        yield f"{', '.join(s.name for s in others)} will have {count} too, as part of the same group"


def _unnamed(service: Service) -> set[str]:
    return {*service.image_volumes, *(mount.target for mount in anonymous(service))}


def _essential(options: Options) -> Options:
    return {key: value for key, value in options.items() if key != "labels" and value not in _USUAL}


def _storage(stack: Stack, service: Service) -> dict[str, _Storage]:
    """The service's storage, by its path in the container."""
    volumes = {volume.key: volume.engine_name(stack.name, 0) for g in stack.groups for volume in g.volumes}
    found = {
        mount.target: _Storage(mount.kind, volumes[mount.source], mount.option("subpath") or "")
        if mount.kind is MountKind.VOLUME
        else _Storage(mount.kind, mount.source)
        for mount in service.mounts
        if mount.is_data
    }
    found |= {mount.target: _Storage(MountKind.VOLUME) for mount in anonymous(service)}
    return found | dict.fromkeys(service.image_volumes, _Storage(MountKind.VOLUME, from_image=True))
