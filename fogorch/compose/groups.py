"""Decides which services share a node, makes a group of them, and checks that they can share it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import neg
from pathlib import PurePosixPath
from typing import Any, TypeVar

from fogorch.compose.affinity import warn_of_udp, with_affinity, with_links_as_aliases
from fogorch.compose.model import shared_with
from fogorch.compose.node import Node
from fogorch.compose.services import ParsedService
from fogorch.compose.source import Warnings, quote
from fogorch.spec.stack import (
    MAX_REPLICAS,
    Group,
    MountKind,
    OnFailure,
    OnLoss,
    Pace,
    Port,
    Restart,
    anonymous,
    explain_cloning,
)

T = TypeVar("T")

_PACE: dict[str, tuple[str, Callable[[Node], Any], Callable[[Any], float]]] = {
    "parallelism": ("parallelism", lambda node: node.integer(MAX_REPLICAS), lambda count: count or math.inf),
    "delay": ("delay_s", lambda node: float(node.plain()), neg),
    "monitor": ("monitor_s", lambda node: float(node.plain()), neg),
    "failure_action": (
        "on_failure",
        lambda node: OnFailure(node.choice(list(map(str, OnFailure)))),
        list(OnFailure).index,
    ),
    "max_failure_ratio": ("max_failure_ratio", lambda node: node.number(1), float),
    "order": ("starts_first", lambda node: node.value == "start-first", float),
}
"""For each key: its field of `Pace`, how it is read, and how risky a value is."""


def form_groups(members: Sequence[ParsedService], warnings: Warnings) -> tuple[Group, ...]:
    members = list(_with_jobs_run_once(members))
    _warn_of_endless_waits(members, warnings)
    members_of = with_links_as_aliases(_split(members))
    warn_of_udp(members_of, warnings)
    return with_affinity([_group(name, each, warnings) for name, each in members_of.items()], members_of)


def _with_jobs_run_once(members: Sequence[ParsedService]) -> Iterator[ParsedService]:
    """A service whose completion is awaited is a job, unless the file itself says to keep it running."""
    jobs = {d.service for member in members for d in member.service.depends_on if d.completed}
    for member in members:
        is_stated = member.at("restart") or member.at("deploy.restart_policy.condition")
        if member.name in jobs and not is_stated:
            member = replace(member, service=replace(member.service, restart=Restart.ON_FAILURE))
        yield member


def _group(name: str, members: Sequence[ParsedService], warnings: Warnings) -> Group:
    _check_ports(members)
    replicas = _agreed(members, "deploy.replicas", lambda member: member.placement.replicas)
    on_loss = _agreed(members, "x-fogorch.on_loss", lambda member: member.placement.on_loss)
    tied = any(member.node["devices"] or member.service.has_data for member in members)
    group = Group(
        name=name,
        services=tuple(member.service for member in members),
        replicas=1 if replicas is None else replicas,
        everywhere=bool(_agreed(members, "deploy.mode", lambda member: member.placement.everywhere)),
        on_loss=on_loss or (OnLoss.WAIT if tied else OnLoss.REPLACE),
        constraints=tuple(sorted({each for m in members for each in m.placement.constraints}, key=str)),
        max_per_node=min(filter(None, (member.placement.max_per_node for member in members)), default=0),
        volumes=tuple(sorted({each for m in members for each in m.volumes}, key=lambda each: each.key)),
        tolerates=tuple(sorted({name for member in members for name in member.tolerates})),
        near=_agreed(members, "x-fogorch.near", lambda member: member.placement.near),
        spreads=any(member.placement.spreads for member in members),
        outlives_zone=bool(_agreed(members, "x-fogorch.on_zone_loss", lambda m: m.placement.outlives_zone)),
        networks=tuple(sorted({each for m in members for each in m.networks}, key=lambda each: each.key)),
        update=_pace(members, "deploy.update_config", warnings),
        rollback=_pace(members, "deploy.rollback_config", warnings),
    )
    _check_policies(group, members)
    _warn_of_copies(group, members, warnings)
    if group.on_loss is OnLoss.FENCE:
        _warn_of_data_left_behind(members, warnings)
    return group


def _pace(members: Sequence[ParsedService], section: str, warnings: Warnings) -> Pace:
    """A group is updated as one, so the most careful of its services' settings counts."""
    fields = {}
    for key, (field, read, riskiness) in _PACE.items():
        stated = {m.name: node for m in members if (node := m.at(f"{section}.{key}")).value is not None}
        if values := {name: read(node) for name, node in stated.items()}:
            fields[field] = min(values.values(), key=riskiness)
            safest = next(name for name in values if values[name] == fields[field])
            for name in (name for name in values if values[name] != fields[field]):
                text = f"{name!r} shares a node with {safest!r}, whose more careful {key} holds for both"
                warnings.add(stated[name].place, text)
    return Pace(**fields)


def _warn_of_copies(group: Group, members: Sequence[ParsedService], warnings: Warnings) -> None:
    asking = [m for m in members if m.placement.everywhere or m.placement.replicas is not None]
    if cause := explain_cloning(group, [member.name for member in asking]):
        warnings.add(asking[0].node.place, f"this cannot be deployed: {cause}")
    for member in (member for member in members if member.service.has_data and not group.roams):
        shared = (v.key for v in member.volumes if not v.name and not v.external)
        named = sorted({*shared} - {mount.source for mount in anonymous(member.service)})
        if named and group.replicas > 1:
            text = f"each replica of {member.name!r} gets a volume {named[0]} of its own, and none is shared"
            warnings.add(member.node["volumes"].place, text)


def _first(members: Sequence[ParsedService], path: str) -> Node:
    return next(filter(None, (member.at(path) for member in members)), members[0].at(path))


def _agreed(
    members: Sequence[ParsedService], path: str, setting: Callable[[ParsedService], T | None]
) -> T | None:
    stating = [member for member in members if setting(member) is not None]
    for member in stating:
        if setting(member) != setting(stating[0]):
            cause = f"{stating[0].name!r} and {member.name!r} must share a node, but differ in {path}"
            raise member.at(path).error(cause)
    return setting(stating[0]) if stating else None


def _check_policies(group: Group, members: Sequence[ParsedService]) -> None:
    is_fenced, each_node = group.on_loss is OnLoss.FENCE, "global mode runs one copy on each node, so"
    overlap = "start-first runs two copies for a while, which on_loss: fence forbids; use stop-first"
    for is_wrong, path, cause in (
        (group.everywhere and group.near, "x-fogorch.near", f"{each_node} 'near' cannot be set"),
        (group.everywhere and is_fenced, "x-fogorch.on_loss", f"{each_node} there is nothing to fence"),
        (is_fenced and group.update.starts_first, "deploy.update_config.order", overlap),
        (is_fenced and group.rollback.starts_first, "deploy.rollback_config.order", overlap),
        (
            group.outlives_zone and (group.everywhere or group.on_loss is not OnLoss.REPLACE),
            "x-fogorch.on_zone_loss",
            "work that is global or fenced, or that waits for its node, never changes zone by itself",
        ),
    ):
        if is_wrong:
            raise _first(members, path).error(cause)


def _warn_of_data_left_behind(members: Sequence[ParsedService], warnings: Warnings) -> None:
    for member in members:
        for mount in (mount for mount in member.service.mounts if mount.is_data):
            unless = "its driver shares it" if mount.kind is MountKind.VOLUME else "the nodes share that path"
            text = f"the data in {quote(mount.target)} does not follow {member.name!r} to another node"
            warnings.add(member.node["volumes"].place, f"{text}, unless {unless}")


def _check_ports(members: Sequence[ParsedService]) -> None:
    taken: dict[int, list[tuple[str, Port]]] = defaultdict(list)
    for member in members:
        for port, place in member.ports.items():
            for owner, other in taken[port.published] if port.published else ():
                # One service may name an address of each family, as in 0.0.0.0:80:80 and [::]:80:80.
                dual_stack = (
                    port.host_ip and other.host_ip and (":" in port.host_ip) != (":" in other.host_ip)
                )
                if port.clashes_with(other) and not (dual_stack and owner == member.name):
                    what = f"port {port.published}/{port.protocol}"
                    if owner == member.name:
                        raise place.error(f"{owner!r} publishes {what} twice")
                    raise place.error(f"{owner!r} and {member.name!r} share a node, and both publish {what}")
            taken[port.published].append((member.name, port))


def _warn_of_endless_waits(members: Sequence[ParsedService], warnings: Warnings) -> None:
    endless = {member.name for member in members if member.service.restart is Restart.ALWAYS}
    for member in members:
        for name in (each.service for each in member.service.depends_on if each.completed):
            if name in endless:
                text = f"{name!r} is restarted whenever it ends; give it restart: no to run it once"
                warnings.add(member.node["depends_on"][name].place, text)


def _split(members: Sequence[ParsedService]) -> dict[str, list[ParsedService]]:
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
