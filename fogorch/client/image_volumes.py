"""Volumes that an image declares, as those of databases do, are data like any other. No I/O is done here."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from fogorch.core.stack import Group, Mount, MountKind, OnLoss, Service, Stack, Volume, anonymous_key

Declared = Mapping[str, tuple[str, ...]]
"""The paths of each image's volumes, by the image's name. An image that is left out is not known."""


def with_image_volumes(stack: Stack, declared: Declared, last: Stack, found: Collection[str] = ()) -> Stack:
    """A group with such a volume waits for its node, unless the file says otherwise.

    A service whose image is not known keeps those that it had in `last`. The hosts of the services in `found`
    have come upon one.
    """

    def paths_of(service: Service) -> tuple[str, ...]:
        old = last.services.get(service.name)
        return declared.get(service.image, service.image_volumes or (old.image_volumes if old else ()))

    def tied(group: Group) -> Group:
        has_data = any(
            s.image_volumes or (s.name in found and s.image not in declared) for s in group.services
        )
        return replace(group, on_loss=OnLoss.WAIT) if has_data and group.is_tied_by_image_volumes else group

    if not found and not any(s.image_volumes or paths_of(s) for s in stack.services.values()):
        return stack
    completed = stack.with_services(lambda service: _with_paths(service, paths_of(service), stack, declared))
    return replace(stack, groups=tuple(map(tied, completed.groups)))


def in_hindsight(stack: Stack, declared: Declared) -> Stack:
    """A version that did not know of its images' volumes has had them all the same."""

    def completed(service: Service) -> Service:
        return (
            service
            if service.image_volumes
            else _with_paths(service, declared.get(service.image, ()), stack, declared)
        )

    return stack.with_services(completed) if any(declared.values()) else stack


def with_same_volumes(stack: Stack, declared: Declared, last: Stack) -> Stack:
    """As under Compose, a path keeps its volume when an anonymous one takes over from the image's or back."""

    def kept(service: Service) -> Service:
        old = last.services.get(service.name)
        if not old or not (paths := declared.get(service.image)):
            return service
        dropped = [m for m in anonymous(service) if m.target in old.image_volumes and m.target in paths]
        added = [mount for mount in anonymous(old) if mount.target in service.image_volumes]
        mounts = sorted({*service.mounts, *added} - {*dropped}, key=lambda mount: mount.target)
        bare = {*service.image_volumes, *(m.target for m in dropped)} - {m.target for m in added}
        return replace(service, mounts=tuple(mounts), image_volumes=tuple(sorted(bare)))

    def group_kept(group: Group) -> Group:
        services, known = tuple(map(kept, group.services)), {volume.key: volume for volume in group.volumes}
        keys = {mount.source for each in services for mount in each.mounts if mount.kind is MountKind.VOLUME}
        volumes = tuple(known.get(key, Volume(key)) for key in sorted(keys))
        return group if services == group.services else replace(group, services=services, volumes=volumes)

    return replace(stack, groups=tuple(map(group_kept, stack.groups))) if any(declared.values()) else stack


def anonymous(service: Service) -> list[Mount]:
    volumes = (mount for mount in service.mounts if mount.kind is MountKind.VOLUME)
    return [mount for mount in volumes if mount.source == anonymous_key(service.name, mount.target)]


def notices(stack: Stack, last: Stack) -> Iterator[str]:
    """Of those that newly tie a service to its node."""
    for group in (group for group in stack.groups if group.on_loss is OnLoss.WAIT):
        for service in (service for service in group.services if service.image_volumes):
            old = last.services.get(service.name)
            if not old or old.image_volumes != service.image_volumes:
                yield (
                    f"{service.image} declares a volume at {', '.join(service.image_volumes)}, so "
                    f"{service.name} stays with its node; if that data may be lost, state on_loss: replace"
                )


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
