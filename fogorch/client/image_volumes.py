"""Volumes that an image declares, as those of databases do, are data like any other. No I/O is done here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fogorch.records.tasks import State
from fogorch.rpc.reports import TaskInfo
from fogorch.spec.stack import Group, MountKind, OnLoss, Service, Stack, Volume, anonymous

Declared = Mapping[str, tuple[str, ...]]
"""The paths of each image's volumes, by the image's name. An image that is left out is not known."""


def with_image_volumes(stack: Stack, declared: Declared, last: Stack) -> Stack:
    """A group with such a volume waits for its node, unless the file says otherwise.

    A service whose image is not known keeps those that it had in `last`.
    """

    def paths_of(service: Service) -> tuple[str, ...]:
        old = last.services.get(service.name)
        return declared.get(service.image, service.image_volumes or (old.image_volumes if old else ()))

    def tied(group: Group) -> Group:
        is_tied = group.is_tied_by_image_volumes and any(service.image_volumes for service in group.services)
        return replace(group, on_loss=OnLoss.WAIT) if is_tied else group

    if not any(service.image_volumes or paths_of(service) for service in stack.services.values()):
        return stack
    completed = stack.with_services(lambda service: _with_paths(service, paths_of(service), stack, declared))
    return replace(stack, groups=tuple(map(tied, completed.groups)))


def with_found_volumes(stack: Stack, declared: Declared, tasks: Sequence[TaskInfo]) -> Stack:
    """Adds the images' volumes that a version had without knowing of them. What its hosts report wins."""
    found = {task.service: task.found_volumes for task in tasks if task.found_volumes}
    seen = {task.service for task in tasks if task.state is State.RUNNING}

    def completed(service: Service) -> Service:
        if service.name in found:
            paths = {*service.image_volumes, *found[service.name]}
            return replace(service, image_volumes=tuple(sorted(paths)))
        if service.image_volumes or service.name in seen:
            return service
        return _with_paths(service, declared.get(service.image, ()), stack, declared)

    return stack.with_services(completed) if found or any(declared.values()) else stack


def with_same_volumes(stack: Stack, declared: Declared, last: Stack) -> Stack:
    """As under Compose, a path keeps its volume when an anonymous one takes over from the image's or back."""

    def kept(service: Service) -> Service:
        old, paths = last.services.get(service.name), declared.get(service.image)
        if not old:
            return service
        dropped = [
            m for m in anonymous(service) if m.target in old.image_volumes and m.target in (paths or ())
        ]
        added = [
            mount
            for mount in anonymous(old)
            if mount.target not in service.targets
            and (paths is None or mount.target in service.image_volumes)
        ]
        if not dropped and not added:
            return service
        mounts = sorted({*service.mounts, *added} - {*dropped}, key=lambda mount: mount.target)
        bare = {*service.image_volumes, *(m.target for m in dropped)} - {m.target for m in added}
        return replace(service, mounts=tuple(mounts), image_volumes=tuple(sorted(bare)))

    def group_kept(group: Group) -> Group:
        services = tuple(map(kept, group.services))
        if services == group.services:
            return group
        known = {volume.key: volume for volume in group.volumes}
        keys = {mount.source for each in services for mount in each.mounts if mount.kind is MountKind.VOLUME}
        volumes = tuple(known.get(key, Volume(key)) for key in sorted(keys))
        on_loss = OnLoss.WAIT if group.is_tied_by_image_volumes else group.on_loss
        return replace(group, services=services, volumes=volumes, on_loss=on_loss)

    return replace(stack, groups=tuple(map(group_kept, stack.groups)))


def notices(stack: Stack, last: Stack) -> Iterator[str]:
    """Warnings about image volumes that are new in this version, and what becomes of their data."""
    for group in stack.groups:
        for service in (s for s in group.services if s.image_volumes and not s.is_disposable):
            old = last.services.get(service.name)
            if not old or old.image_volumes != service.image_volumes:
                outcome = (
                    f"so {service.name} stays with its node; if that data may be lost, state on_loss: replace"
                )
                if group.roams:
                    outcome = f"whose data does not follow {service.name} to another node"
                yield f"{service.image} declares a volume at {', '.join(service.image_volumes)}, {outcome}"


def _with_paths(service: Service, paths: tuple[str, ...], stack: Stack, declared: Declared) -> Service:
    covered = set(_covered(service, stack, declared)) if paths else set()
    return replace(service, image_volumes=tuple(path for path in paths if path not in covered))


def _covered(service: Service, stack: Stack, declared: Declared) -> Iterator[str]:
    yield from service.targets
    for source in service.option("volumes_from", ()):
        if source.startswith("container:"):  # Only its host can see what that lends.
            yield from declared.get(service.image, ())
        elif lender := stack.services.get(source.partition(":")[0]):
            yield from (*declared.get(lender.image, lender.image_volumes), *_covered(lender, stack, declared))
