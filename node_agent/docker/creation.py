"""From a launch to the request that makes its container. Nothing here does I/O."""

import json
import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fogorch.spec.stack import Argv, Mount, MountKind, Service
from node_agent.docker import containers
from node_agent.docker.features import DOCKER_25, Features
from node_agent.docker.gpus import attach_accelerators
from node_agent.docker.hold_folder import with_hold_folder
from node_agent.docker.hosts import wanted_hosts
from node_agent.docker.options import CONFIG, HOST_CONFIG, Json, translate
from node_agent.docker.sharing import volume_lenders
from node_agent.runtime.interface import Launch

MIN_MEMORY_BYTES = 6 * 2**20
_CPU_PERIOD_US = 100_000
_MIN_CPU_QUOTA_US = 1000
_DEFAULT_CPU_SHARES = 1024
_DEFAULT_CPU_WEIGHT = 100
_MAX_CPU_WEIGHT = 10_000
_MAX_CPU_SHARES = 2**18
RECURSION: Mapping[str, Json] = {
    "enabled": {},
    "disabled": {"NonRecursive": True},
    "writable": {"ReadOnlyNonRecursive": True},  # An engine that does not know it does just that.
    "readonly": {"ReadOnlyForceRecursive": True},
}


@dataclass(frozen=True, slots=True)
class CreateContext:
    """What has to be looked up on this engine before a launch's container can be created.

    `lenders` has the inspections of `service:NAME` and `container:NAME`, and `endpoints` the settings for
    each network by its name, the main one first. `mounts` have the node's paths for bundles and secrets.
    """

    image: Json
    lenders: Mapping[str, Json]
    endpoints: Mapping[str, Json]
    links: Sequence[str]
    mounts: Sequence[Mount]
    features: Features = field(default_factory=Features)
    stop_grace_s: int = 0
    """The time to stop that a service gets if it states none."""
    oom_score_adj: int = 0


def create_request(owner: str, launch: Launch, context: CreateContext) -> Json:
    service, features = launch.service, context.features
    host, environment = attach_accelerators(launch, _host_config(owner, launch, context), features)
    config = translate(service.options, CONFIG)
    main = dict(list(context.endpoints.items())[:1])
    for endpoint in main.values():
        # Engines before 25 take it only for the whole container, and the latest only for an endpoint.
        if mac_address := endpoint.get("MacAddress"):
            config["MacAddress"] = mac_address
    variables = [f"{name}={value}" for name, value in (environment | {**service.environment}).items()]
    if features.podman:
        # It would give no time to stop, and fill in a variable without a value from its own environment.
        config = {"StopTimeout": context.stop_grace_s, "UnsetEnv": service.unset} | config
    else:
        variables += service.unset
    entrypoint = service.entrypoint and list(service.entrypoint.words or [""])
    if service.command == Argv() and not entrypoint:
        # The engine reads an empty command as none, and drops the image's only if given an entrypoint.
        entrypoint = context.image.get("Entrypoint") or [""]
    labels = containers.labels_of(owner, launch.key) | {
        containers.REVISION: launch.revision,
        containers.NAME: launch.name,
        containers.IMAGE: service.pinned_image,
        containers.NETWORKS: ",".join(context.endpoints),
        containers.LENDERS: json.dumps(containers.lender_ids(context.lenders)),
        containers.HOSTS: json.dumps(wanted_hosts(launch)),
        containers.DEVICES: json.dumps(launch.device_ids),
    }
    return config | {
        "Image": service.pinned_image,
        "AttachStdout": True,
        "AttachStderr": True,
        "Cmd": service.command and list(service.command.words),
        "Entrypoint": entrypoint,
        "Env": variables,
        "Labels": config.get("Labels", {}) | labels,
        "ExposedPorts": config.get("ExposedPorts", {}) | {port: {} for port in host["PortBindings"]},
        # All at once where it can, since connecting a network later ignores its MAC address.
        "NetworkingConfig": {"EndpointsConfig": context.endpoints if features.api >= DOCKER_25 else main},
        "HostConfig": with_hold_folder(host, service, context.lenders, features),
    }


def declared_volumes(image: Json) -> tuple[str, ...]:
    """Returns the paths that an image's configuration declares as volumes."""
    return tuple(sorted({*map(posixpath.normpath, image.get("Volumes") or ())}))


def image_volumes(service: Service, image: Json, lenders: Mapping[str, Json]) -> list[str]:
    """Returns the image's declared volumes that nothing else is mounted on."""
    borrowed = (
        mount["Destination"] for name, _ in volume_lenders(service) for mount in lenders[name]["Mounts"]
    )
    covered = {*service.targets, *map(posixpath.normpath, borrowed)}
    return [path for path in declared_volumes(image) if path not in covered]


def _host_config(owner: str, launch: Launch, context: CreateContext) -> Json:
    service, lenders = launch.service, context.lenders
    host: Json = _resources(service, context.features) | {"OomScoreAdj": context.oom_score_adj}
    host |= translate(service.options, HOST_CONFIG)
    host["NetworkMode"] = service.network_mode or next(iter(context.endpoints), "none")
    for mode in ("NetworkMode", "IpcMode", "PidMode"):
        if host.get(mode, "").startswith("service:"):
            host[mode] = f"container:{lenders[host[mode]]['Id']}"
    bindings: dict[str, list[Json]] = {}
    for port in service.ports:
        binding = {"HostIp": port.host_ip, "HostPort": str(port.published or "")}
        bindings.setdefault(f"{port.target}/{port.protocol}", []).append(binding)
    borrowed = [(lenders[name], mode) for name, mode in volume_lenders(service)]
    mounts = [
        *context.mounts,
        *(
            Mount(MountKind.VOLUME, containers.image_volume_name(owner, launch.key, path), path)
            for path in image_volumes(service, context.image, lenders)
        ),
    ]
    return host | {
        "RestartPolicy": {"Name": "no"},
        "PortBindings": bindings,
        "Binds": [_bind(mount) for mount in mounts if _needs_bind(mount)],
        "Mounts": [_mount(mount) for mount in mounts if not _needs_bind(mount)],
        "VolumesFrom": [f"{lender['Id']}:{mode}".rstrip(":") for lender, mode in borrowed],
        "Links": context.links,
        "ExtraHosts": [*host.get("ExtraHosts", ()), *map(":".join, wanted_hosts(launch).items())],
    }


def mount_extras(mount: Mount) -> Json:
    """The options that only `Mounts` can carry."""
    if subpath := mount.option("subpath"):
        return {"Subpath": subpath}
    return RECURSION[mount.option("recursive", "enabled")]


def _creates_source(mount: Mount) -> bool:
    return mount.kind is MountKind.BIND and bool(mount.option("create_host_path", True))


def _needs_bind(mount: Mount) -> bool:
    """Compose uses `Binds` too. Only that creates or relabels a source, but it cannot hold a colon."""
    is_plain_volume = mount.kind is MountKind.VOLUME and not mount.option("nocopy")
    return (
        bool(_creates_source(mount) or is_plain_volume or mount.option("selinux"))
        and ":" not in mount.source + mount.target
        and not mount_extras(mount)
    )


def _bind(mount: Mount) -> str:
    access = "ro" if mount.read_only else "rw"
    flags = (mount.option("selinux"), mount.option("propagation"), mount.option("nocopy") and "nocopy")
    return f"{mount.source}:{mount.target}:{','.join([access, *filter(None, flags)])}"


def _mount(mount: Mount) -> Json:
    common = {"Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only}
    if mount.kind is MountKind.VOLUME:
        options = {"NoCopy": mount.option("nocopy", False), **mount_extras(mount)}
        return common | {"Type": "volume", "VolumeOptions": options}
    if mount.kind is MountKind.TMPFS:
        options = {"SizeBytes": mount.option("size", 0), "Mode": mount.option("mode", 0)}
        return common | {"Type": "tmpfs", "TmpfsOptions": options}
    return common | {
        "Type": "bind",
        "ReadOnly": mount.read_only or mount.kind is MountKind.SECRET,
        "BindOptions": {
            "Propagation": mount.option("propagation", ""),
            **({"CreateMountpoint": True} if _creates_source(mount) else {}),
            **mount_extras(mount),
        },
    }


def _resources(service: Service, features: Features) -> Json:
    limits, reserved = service.limits, service.reservations
    resources = {"Memory": limits.memory_bytes}
    if limits.cpu_millis:
        # Not NanoCpus, which a node with fewer cores than the limit refuses.
        period_us = resources["CpuPeriod"] = service.option("cpu_period") or _CPU_PERIOD_US
        resources["CpuQuota"] = max(limits.cpu_millis * period_us // 1000, _MIN_CPU_QUOTA_US)
    if reserved.cpu_millis:
        resources["CpuShares"] = _cpu_shares(reserved.cpu_millis, features.cgroup_version)
    if reserved.memory_bytes:
        resources["MemoryReservation"] = max(reserved.memory_bytes, MIN_MEMORY_BYTES)
    return resources


def _cpu_shares(reserved_millis: int, cgroup_version: int) -> int:
    """Adds to the default weight, so that reserving a little is never worse than reserving nothing.

    For cgroup v2, runc before 1.3.2 and crun before 1.23 map shares to weights along a line on which the
    default shares get 39, against the default weight of 100. So the shares are found from that line. Later
    ones give more for the same shares, and any service may choose its own runtime.
    """
    if cgroup_version == 1:
        shares = _DEFAULT_CPU_SHARES * (1000 + reserved_millis) // 1000
    else:
        weight = math.ceil(_DEFAULT_CPU_WEIGHT * (1000 + reserved_millis) / 1000)
        shares = 2 + math.ceil((weight - 1) * (_MAX_CPU_SHARES - 2) / (_MAX_CPU_WEIGHT - 1))
    return min(shares, _MAX_CPU_SHARES)
