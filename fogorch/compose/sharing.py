"""Decides which services share a node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from fogorch.compose.model import shared_with
from fogorch.compose.services import ParsedService
from fogorch.spec.stack import MountKind


def split(members: Sequence[ParsedService]) -> dict[str, list[ParsedService]]:
    """Each group's members, under its name."""
    cluster_of = _clusters(members)
    names: dict[str, str] = {}
    for member in members:
        if member.placement.on_its_own:
            names.setdefault(cluster_of[member.name], member.name)
    default = "default"
    while any(member.name == default and member.placement.on_its_own for member in members):
        default = f"_{default}"
    groups = defaultdict(list)
    for member in members:
        groups[names.get(cluster_of[member.name], default)].append(member)
    return dict(sorted(groups.items()))


def _clusters(members: Sequence[ParsedService]) -> dict[str, str]:
    """Maps the services that share something, directly or through others, to the same one of them."""
    parent = {member.name: member.name for member in members}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for one, other in _ties(members):
        parent[root(one)] = root(other)
    return {name: root(name) for name in parent}


def _ties(members: Sequence[ParsedService]) -> Iterator[tuple[str, str]]:
    owners = {("service", member.name): member.name for member in members}
    paths: dict[tuple[MountKind, str], list[tuple[str, bool]]] = defaultdict(list)
    for member in members:
        for kind, name, _ in shared_with(member.node):
            yield member.name, owners.get((kind, name), member.name)
        for volume in member.volumes:
            # Two keys may name one volume of the engine. The stack's name is the same for all.
            yield member.name, owners.setdefault(("volume", volume.engine_name("", 0)), member.name)
        for mount in member.service.mounts:
            if mount.kind in (MountKind.BIND, MountKind.BUNDLE):
                paths[mount.kind, mount.source].append((member.name, mount.is_data))
    for (kind, source), users in paths.items():
        # Whoever mounts `./a` sees what is written to `./a/b`. A node's paths must be equal, or a monitor
        # that mounts `/` would take everything along.
        around = map(str, PurePosixPath(source).parents) if kind is MountKind.BUNDLE else ()
        for other in (source, *around):
            if (kind, other) in paths:
                together = users + paths[kind, other]
                if any(writes for _, writes in together):
                    yield from ((name, users[0][0]) for name, _ in together)
