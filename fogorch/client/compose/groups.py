"""Decides which services share a node, and checks that they can."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from fogorch.client.compose.deploy import Placement
from fogorch.client.compose.keys import EXTENSION
from fogorch.client.compose.services import Member
from fogorch.client.compose.source import Warnings
from fogorch.core.stack import Group, Mount, MountKind, OnLoss, Port, Restart

T = TypeVar("T")

_SYSTEM_PATHS = (
    *("/dev/", "/proc/", "/sys/", "/run/", "/var/run/", "/lib/modules/", "/tmp/.X11-unix/"),
    *("/etc/localtime/", "/etc/timezone/", "/etc/hostname/", "/etc/machine-id/"),
)
_REMOVABLE_DISKS = "/run/media/"


def form_groups(members: Sequence[Member], warnings: Warnings) -> tuple[Group, ...]:
    members = sorted(_with_jobs_run_once(members), key=lambda member: member.name)
    _check_container_names(members)
    cluster_of = _clusters(members)
    names: dict[str, str] = {}
    for member in members:
        if member.placement.on_its_own:
            names.setdefault(cluster_of[member.name], member.name)
    default = "default"
    while any(member.name == default and member.placement.on_its_own for member in members):
        default = f"_{default}"
    group_of = {name: names.get(cluster, default) for name, cluster in cluster_of.items()}
    _warn_of_dependencies(members, group_of, warnings)

    groups = defaultdict(list)
    for member in members:
        groups[group_of[member.name]].append(member)
    formed = {name: _group(name, groups[name]) for name in sorted(groups)}
    for member in (member for member in members if member.placement.near):
        _check_near(member, formed, group_of)
    return tuple(formed.values())


def _check_near(member: Member, groups: dict[str, Group], group_of: dict[str, str]) -> None:
    place, own = member.node[EXTENSION]["near"], groups[group_of[member.name]]
    if own.everywhere:
        raise place.error("global mode runs one copy on each node, so 'near' cannot be set")
    group = own
    for _ in groups:
        if not group.near or not group.near.service:
            return
        group = groups[group_of[group.near.service]]
        if group is own:
            raise place.error(
                f"'near' leads back to {member.name!r} or its group, so nothing could be placed first"
            )


def _with_jobs_run_once(members: Sequence[Member]) -> Iterator[Member]:
    """A service whose completion is awaited is a job, unless the file itself says to keep it running."""
    jobs = {d.service for member in members for d in member.service.depends_on if d.completed}
    for member in members:
        is_stated = member.node["restart"] or member.node["deploy"]["restart_policy"]["condition"]
        if member.name in jobs and not is_stated:
            member = replace(member, service=replace(member.service, restart=Restart.ON_FAILURE))
        yield member


def _clusters(members: Sequence[Member]) -> dict[str, str]:
    """Maps the services that share something, directly or through others, to the same one of them."""
    written = {mount.source for member in members for mount in member.service.mounts if _is_data(mount)}
    parent = {member.name: member.name for member in members}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    def shared(member: Member) -> Iterator[tuple[str, str]]:
        yield "network", member.name
        yield "network", member.network_of or member.name
        for volume in member.volumes:
            # Two keys may name one volume of the engine. The stack's name is the same for all.
            yield "volume", volume.engine_name(stack="", replica=0)
        for mount in member.service.mounts:
            if mount.kind is MountKind.BIND and mount.source in written:
                yield "path", mount.source

    first_user: dict[tuple[str, str], str] = {}
    for member in members:
        for thing in shared(member):
            parent[root(member.name)] = root(first_user.setdefault(thing, member.name))
    return {name: root(name) for name in parent}


def _is_data(mount: Mount) -> bool:
    """Sockets and the system's own paths are on every node, so they tie a service to none."""
    path = f"{mount.source}/"
    system = path.startswith(_SYSTEM_PATHS) and not path.startswith(_REMOVABLE_DISKS)
    socket = mount.source.endswith((".sock", ".socket"))
    return mount.holds_data and not (mount.kind is MountKind.BIND and (system or socket))


def _group(name: str, members: Sequence[Member]) -> Group:
    _check_ports(members)
    everywhere = _agreed(members, "deploy.mode", lambda placement: placement.everywhere)
    replicas = _agreed(members, "deploy.replicas", lambda placement: placement.replicas)
    on_loss = _agreed(members, "x-fogorch.on_loss", lambda placement: placement.on_loss)
    tied = any(member.has_devices or any(map(_is_data, member.service.mounts)) for member in members)
    constraints = {constraint for member in members for constraint in member.placement.constraints}
    volumes = {volume for member in members for volume in member.volumes}
    on_loss = on_loss or (OnLoss.WAIT if tied else OnLoss.REPLACE)
    outlives_zone = _agreed(members, "x-fogorch.on_zone_loss", lambda placement: placement.outlives_zone)
    if outlives_zone and (everywhere or on_loss is not OnLoss.REPLACE):
        stated = next(filter(None, (member.node[EXTENSION]["on_zone_loss"] for member in members)))
        raise stated.error("work that is global, or that waits for its node, never changes zone by itself")
    return Group(
        name=name,
        services=tuple(member.service for member in members),
        replicas=1 if replicas is None else replicas,
        everywhere=bool(everywhere),
        on_loss=on_loss,
        constraints=tuple(sorted(constraints, key=str)),
        max_per_node=min(filter(None, (member.placement.max_per_node for member in members)), default=0),
        volumes=tuple(sorted(volumes, key=lambda volume: volume.key)),
        tolerates=tuple(sorted({name for member in members for name in member.tolerates})),
        near=_agreed(members, "x-fogorch.near", lambda placement: placement.near),
        spreads=any(member.placement.spreads for member in members),
        outlives_zone=bool(outlives_zone),
    )


def _agreed(members: Sequence[Member], path: str, wish: Callable[[Placement], T | None]) -> T | None:
    stating = [member for member in members if wish(member.placement) is not None]
    for member in stating:
        if wish(member.placement) != wish(stating[0].placement):
            section, key = path.split(".")
            cause = f"{stating[0].name!r} and {member.name!r} must share a node, but differ in {path}"
            raise member.node[section][key].error(cause)
    return wish(stating[0].placement) if stating else None


def _check_ports(members: Sequence[Member]) -> None:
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


def _check_container_names(members: Sequence[Member]) -> None:
    owners: dict[str, str] = {}
    for member in members:
        name = member.service.container_name
        if name and owners.setdefault(name, member.name) != member.name:
            cause = f"{owners[name]!r} and {member.name!r} both have the container_name {name!r}"
            raise member.node["container_name"].error(cause)


def _warn_of_dependencies(members: Sequence[Member], group_of: dict[str, str], warnings: Warnings) -> None:
    endless = {member.name for member in members if member.service.restart is Restart.ALWAYS}
    for member in members:
        for dependency in member.service.depends_on:
            name = dependency.service
            place = member.node["depends_on"][name].place
            if group_of[name] != group_of[member.name]:
                warnings.add(place, f"{name!r} is placed apart, so {member.name!r} cannot reach it by name")
            if dependency.completed and name in endless:
                warnings.add(
                    place, f"{name!r} is restarted whenever it ends; give it restart: no to run it once"
                )
