"""Refuses changes that would lose data, clone it or swap it for another copy. Nothing here does I/O."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePosixPath

from fogorch.client.image_volumes import anonymous
from fogorch.core.bindings import Binding
from fogorch.core.errors import InputError
from fogorch.core.reports import TaskInfo
from fogorch.core.stack import Group, MountKind, Options, Service, Stack

ALLOW_EMPTY = "if it may start afresh, or you have copied the data, repeat this with --allow-empty"

_USUAL = ('"local"', '"bridge"', "false", "{}")


def check_definitions(stack: Stack, last: Stack, *, is_running: bool) -> None:
    """An engine cannot change a volume or a network that exists, and would go on with the old one."""
    volumes = {v.engine_name(stack.name, 0): v for group in last.groups for v in group.volumes}
    networks = {n.name: n for group in last.groups for n in group.networks if n.name and is_running}
    for group in stack.groups:
        for volume in (volume for volume in group.volumes if not volume.external):
            old = volumes.get(volume.engine_name(stack.name, 0))
            if old and not old.external and _essential(old.options) != _essential(volume.options):
                raise InputError(
                    f"the volume {volume.key} exists, so its driver and driver_opts cannot change; give the "
                    f"new one another name and copy the data, or run `fogorch rm {stack.name} --volumes`"
                )
        for network in (network for network in group.networks if not network.external):
            was = networks.get(network.name)
            if was and not was.external and _essential(was.options) != _essential(network.options):
                raise InputError(
                    f"the network {network.name} is in use, so its settings cannot change; give the new one "
                    f"another name, or first run `fogorch rm {stack.name}`"
                )


def check_unnamed_volumes(stack: Stack, last: Stack) -> None:
    """The file has no name by which to get one back, once its service or its path has changed."""
    for old in (service for group in last.groups if not group.is_disposable for service in group.services):
        same = stack.services.get(old.name)
        heirs = [same] if same else [s for name, s in stack.services.items() if name not in last.services]
        for path in sorted(_unnamed(old) - (_unnamed(same) if same else set())):
            for heir in heirs:
                known = _storage(old) if same else {}
                fresh = (target for target, source in _storage(heir).items() if known.get(target) != source)
                if target := next((target for target in fresh if overlap(path, target)), None):
                    raise InputError(
                        f"{old.name} has data at {path} in a volume with no name, and {heir.name} would "
                        f"start without it at {target}; {ALLOW_EMPTY}"
                    )


def swaps(stack: Stack, last: Stack) -> Iterator[str]:
    """Warnings of paths that get other storage than they had."""
    for name, service in stack.services.items():
        before = _storage(last.services[name]) if name in last.services else {}
        for target, source in _storage(service).items():
            if before.get(target, source) != source:
                yield f"{name} now has {source} at {target}; its data so far stays in {before[target]}"


def cloning(group: Group, asking: Collection[str]) -> str:
    """Says so if a service with data gets more copies only because those in `asking` ask for more."""
    causes = [service.name for service in group.services if service.name in asking]
    if causes and (group.everywhere or group.replicas > 1) and not group.is_disposable:
        for service in (s for s in group.services if s.has_data and s.name not in asking):
            wish = "mode: global" if group.everywhere else f"replicas: {group.replicas}"
            return (
                f"{service.name} shares a volume, a path or a namespace with {causes[0]}, so it would get "
                f"further copies, each with empty data; if you want that, give it deploy.{wish} too"
            )
    return ""


def check_scale(
    group: Group, count: int, named: Collection[str], bindings: Sequence[Binding], tasks: Sequence[TaskInfo]
) -> Iterator[str]:
    """Yields warnings. `tasks` tell of data that only the hosts know of."""
    first, others = max(1, group.replicas), [s for s in group.services if s.name not in named]
    asked = ", ".join(service.name for service in group.services if service.name in named)
    bound = {binding.replica for binding in bindings if binding.claim in group.claims}
    is_found = any(task.keeps_data and task.group == group.name for task in tasks)
    keepers = [s.name for s in group.services if (s.has_data or is_found) and not group.is_disposable]
    if keepers and not bound.issuperset(range(first, count)):
        for name in (name for name in keepers if name not in named):
            raise InputError(
                f"{asked} shares a node with {name}, so this would also start another {name} with empty "
                f"data; give {asked} deploy.replicas in the file to have it placed on its own, or name "
                f"{name}={count} too"
            )
        yield f"each new replica of {', '.join(keepers)} starts with empty data of its own"
    if others:
        yield f"{', '.join(s.name for s in others)} will have {count} too, as part of the same group"


def overlap(path: str, other: str) -> bool:
    return PurePosixPath(path).is_relative_to(other) or PurePosixPath(other).is_relative_to(path)


def _essential(options: Options) -> Options:
    return {key: value for key, value in options.items() if key != "labels" and value not in _USUAL}


def _unnamed(service: Service) -> set[str]:
    return {*service.image_volumes, *(mount.target for mount in anonymous(service))}


def _storage(service: Service) -> dict[str, str]:
    """In words, by the path in the container."""
    prefixes = {MountKind.VOLUME: "the volume ", MountKind.BUNDLE: "./", MountKind.BIND: ""}
    named = {mount.target: prefixes[mount.kind] + mount.source for mount in service.mounts if mount.is_data}
    return named | dict.fromkeys(_unnamed(service), "a volume with no name")
