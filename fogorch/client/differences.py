"""What differs between two specs of a stack. No value of a secret or of an environment variable is shown."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass

from fogorch.spec.resources import AXES, Resources, format_amount
from fogorch.spec.stack import Dependency, Group, Mount, MountKind, Pace, Service, Stack

_QUIET = ("deploy.", "restart", "depends_on", "x-fogorch.", "registry credentials")
"""A change of these keys restarts no container, unless it is a change of limits."""


class _Secret(str):
    """A value that is compared, but never shown."""


@dataclass(frozen=True, slots=True)
class Change:
    """With no `key`, the whole service comes or goes. None is a value that is not there.

    For a key of the whole stack, `service` is the stack's name.
    """

    service: str
    key: str
    old: str | None
    new: str | None

    @property
    def restarts(self) -> bool:
        return not self.key.startswith(_QUIET) or self.key.startswith("deploy.resources.limits")


def compare(old: Stack, new: Stack) -> tuple[Change, ...]:
    before, after = (
        {s.name: dict(_keys(s, g)) for g in stack.groups for s in g.services} for stack in (old, new)
    )
    windows = [str(each.window) if each.window else None for each in (old, new)]
    changes = [Change(new.name, "x-fogorch.update_window", *windows)] if old.window != new.window else []
    for name in sorted({*before, *after}):
        if name not in before or name not in after:
            images = (side[name].get("image", "") if name in side else None for side in (before, after))
            changes.append(Change(name, "", *images))
            continue
        for key in dict.fromkeys([*after[name], *before[name]]):
            values = before[name].get(key), after[name].get(key)
            if values[0] != values[1]:
                changes.append(
                    Change(name, key, *("(hidden)" if isinstance(v, _Secret) else v for v in values))
                )
    return tuple(changes)


def _keys(service: Service, group: Group) -> Iterator[tuple[str, str]]:
    restart = f"{service.restart}:{service.max_restarts}".removesuffix(":0")
    sealed = service.sealed
    environment, webhook = (
        (sealed.tags, sealed.webhook_tag) if sealed else (service.environment, service.webhook)
    )
    plain: Mapping[str, object] = {
        "image": service.pinned_image,
        "registry credentials": _Secret(service.login),
        "command": service.command and list(service.command.words),
        "entrypoint": service.entrypoint and list(service.entrypoint.words),
        "container_name": service.container_name,
        "ports": _listed(
            f"{p.host_ip}:{p.published}:{p.target}/{p.protocol}".removeprefix(":") for p in service.ports
        ),
        "networks": _listed(" ".join([a.network, *a.aliases, *a.options.values()]) for a in service.networks),
        "network_mode": service.network_mode,
        "accelerators": _listed(f"{demand.count or 'all'} with {demand}" for demand in service.accelerators),
        "restart": "unless-stopped" if service.stays_stopped else restart,
        "depends_on": _listed(map(_dependency, service.depends_on)),
        "deploy.group": group.name,
        "deploy.mode": ("global" if group.everywhere else "replicated") + ("-job" if service.is_job else ""),
        "deploy.replicas": str(group.replicas),
        "deploy.placement.constraints": _listed(map(str, group.constraints)),
        "deploy.placement.max_replicas_per_node": group.max_per_node,
        "deploy.placement.preferences": group.spreads and "spread over zones",
        "deploy.resources.reservations": _amounts(service.reservations),
        "deploy.resources.limits": _amounts(service.limits),
        "deploy.update_config": _pace(group.update),
        "deploy.rollback_config": _pace(group.rollback),
        "x-fogorch.radar": dict(service.radar),
        "x-fogorch.on_loss": f"{group.on_loss} (stated)" if service.is_disposable else group.on_loss,
        "x-fogorch.on_zone_loss": group.outlives_zone and "replace",
        "x-fogorch.near": group.near,
        "x-fogorch.max_latency_ms": group.near and group.near.max_latency_ms,
        "x-fogorch.beside": _listed(group.beside),
        "x-fogorch.apart_from": _listed(group.apart),
        "x-fogorch.tolerate": _listed(group.tolerates),
        "x-fogorch.on_anomaly": _listed(
            f"{each.kind}: {_listed(each.handlers)}" for each in service.on_anomaly
        ),
        "x-fogorch.webhook": _Secret(webhook),
    }
    yield from ((key, v if isinstance(v, _Secret) else str(v)) for key, v in plain.items() if v)
    yield from service.options.items()
    yield from ((f"environment.{name}", _Secret(value)) for name, value in environment.items())
    yield from ((f"environment.{name}", _Secret()) for name in service.unset)
    joined = {attachment.network for attachment in service.networks}
    for network in (network for network in group.networks if network.key in joined):
        traits = [network.name, "external" if network.external else "", *network.options.values()]
        yield f"networks.{network.key}", _listed(traits)
    for mount in service.mounts:
        yield f"mount at {mount.target}", _mount(mount, group)
        if mount.blob:
            yield f"content of {mount.target}", _Secret(mount.blob)


def _dependency(dependency: Dependency) -> str:
    traits = (f" ({trait})" for trait, is_so in asdict(dependency).items() if is_so is True)
    return dependency.service + "".join(traits).replace("is_", "")


def _mount(mount: Mount, group: Group) -> str:
    names = (
        _listed([volume.name, *volume.options.values()])
        for volume in group.volumes
        if mount.kind is MountKind.VOLUME and volume.key == mount.source
    )
    source = f"./{mount.source}" if mount.kind is MountKind.BUNDLE else f"{mount.kind} {mount.source}"
    options = (f"{key}={value}" for key, value in mount.options.items())
    return _listed([source, *names, "read only" if mount.read_only else "", *options])


def _amounts(resources: Resources) -> str:
    amounts = zip(AXES, resources, strict=True)
    return _listed(f"{axis} {format_amount(axis, amount)}" for axis, amount in amounts if amount)


def _pace(pace: Pace) -> str:
    return _listed(f"{name} {value}" for name, value in asdict(pace).items())


def _listed(items: Iterable[str]) -> str:
    return ", ".join(filter(None, items))
